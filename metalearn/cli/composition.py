"""From a command line to one resolved configuration, through Hydra."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from metalearn.core.errors import InputError, first_line, suggestion

Config: TypeAlias = dict[str, Any]

_PACKAGE = Path(__file__).resolve().parents[1]
#: Inside the package when it was installed from a wheel, and beside it in a clone.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_TEXT_KEYS: tuple[str, ...] = ("run_dir", "init_from", "data.root", "data.sheet", "model.name")
_TEXT_KEYS += ("data.task_column", "data.target_column", "data.order_column", "model.weights")
_NAME_LISTS = ("data.features", "data.categorical")
HEADER_MISSING = "A recipe's very first line must be '# @package _global_'. Put it there."
GROUPS = sorted(path.name for path in CONFIGS.iterdir() if path.is_dir())


def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise InputError(
            f"Cannot read {text!r}. Write KEY=VALUE, with no spaces around the equals sign, and "
            "put a value with unusual marks in quotes that reach the program: \"KEY='VALUE'\"."
        ) from error


def for_hydra(text: str) -> str:
    """Let any key through without a plus sign: the checks that follow know the valid ones."""
    key, equals, value = text.partition("=")
    # Hydra's grammar refuses accents and brackets, and reads 001 as a number.
    if key.lstrip("+") in _TEXT_KEYS and value not in ("", "null") and _is_bare(value):
        text = f"{key}{equals}{_quoted(value)}"
    elif key.lstrip("+") in _NAME_LISTS and (inside := re.fullmatch(r"\[([^][]+)\]", value)):
        names = [name.strip() for name in inside[1].split(",")]
        if all(map(_is_bare, names)):
            text = f"{key}{equals}[{','.join(map(_quoted, names))}]"
    text = "data.decimal=','" if text == "data.decimal=," else text
    override = parse_override(text)
    key = override.key_or_group
    if key.startswith("hydra") or "/" in key or override.is_delete():
        return text
    return text.lstrip("+") if key in GROUPS else f"++{text.lstrip('+')}"


def _is_bare(value: str) -> bool:
    """Neither a sweep nor quoted by the user."""
    return "," not in value and not value.startswith(("'", '"'))


def _quoted(value: str) -> str:
    # Backslashes are escapes only where they stand before a quote.
    escaped = re.sub(r"(\\+)(?='|$)", r"\1\1", value).replace("'", "\\'")
    return f"'{escaped}'"


def resolved(config: DictConfig) -> Config:
    with hydra_errors_explained():
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        values: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    return dict(values)


@contextmanager
def hydra_errors_explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            raise InputError(first_line(error)) from error
        hint = suggestion(option, error.options)
        raise InputError(f"There is no {group} named {option!r}. {hint}") from error
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set. Add {error.full_key}=...") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if "@experiment." in str(error):
            raise InputError(HEADER_MISSING) from error
        details = [str(cause).strip() for cause in (error, error.__cause__) if cause is not None]
        raise InputError("\n".join("\n".join(details).splitlines()[:5])) from error
