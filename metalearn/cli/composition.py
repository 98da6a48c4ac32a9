"""From a command line to one resolved configuration, through Hydra.

``hydra.main`` reads ``sys.argv``, exits on an error, and does not start on Python 3.14, so this
module uses Hydra's private application object instead.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import hydra
import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from metalearn.core.errors import InputError, first_line, quoted, suggestion

Config: TypeAlias = dict[str, Any]

_PACKAGE = Path(__file__).resolve().parents[1]
#: Inside the package when it was installed from a wheel, and beside it in a clone.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_TEXT_KEYS = re.compile(
    r"run_dir|init_from|model\.(name|weights)"
    r"|data\.(root|sheet|decimal|label_separator|(task|target|order)_column)"
)
_NAME_LISTS = ("data.features", "data.categorical")
HEADER_MISSING = "A recipe's very first line must be '# @package _global_'. Put it there."
GROUPS = sorted(path.name for path in CONFIGS.iterdir() if path.is_dir())


@contextmanager
def hydra_app(config_dir: str | None) -> Iterator[Hydra]:
    hydra.version.setbase("1.3")
    search = create_config_search_path(str(CONFIGS))
    if config_dir is not None:
        if not (folder := Path(config_dir).absolute()).is_dir():
            raise InputError(f"--config-dir {folder} is not a folder. Name that of your recipes.")
        search.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    try:
        with hydra_errors_explained():
            yield Hydra.create_main_hydra2("train", search)
    finally:
        GlobalHydra.instance().clear()


def compose(overrides: list[str], config_dir: str | None) -> DictConfig:
    """One job's configuration. ``HydraConfig.get()`` then describes the job, as in a sweep."""
    with hydra_app(config_dir) as app:
        composed = app.compose_config("config", [*overrides, "hydra.mode=RUN"], RunMode.RUN)
    HydraConfig.instance().set_config(composed)
    return composed


def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise InputError(
            f"Cannot read {quoted(text)}. Write KEY=VALUE, with no spaces around the equals "
            "sign, and put a value with unusual marks in quotes that reach the program: "
            "\"KEY='VALUE'\"."
        ) from error


def for_hydra(text: str) -> str:
    """Prefix an override with ``++``, so that any key passes. ``validation`` checks keys later."""
    key, equals, value = text.partition("=")
    # Hydra's grammar refuses accents and brackets, and reads 001 as a number.
    if _TEXT_KEYS.fullmatch(key.lstrip("+")) and value not in ("", "null") and _is_bare(value):
        text = f"{key}{equals}{_in_quotes(value)}"
    elif key.lstrip("+") in _NAME_LISTS and (inside := re.fullmatch(r"\[([^][]+)\]", value)):
        names = [name.strip() for name in inside[1].split(",")]
        if all(map(_is_bare, names)):
            text = f"{key}{equals}[{','.join(map(_in_quotes, names))}]"
    override = parse_override(text)
    key = override.key_or_group
    if key.startswith("hydra") or "/" in key or override.is_delete():
        return text
    return text.lstrip("+") if key in GROUPS else f"++{text.lstrip('+')}"


def _is_bare(value: str) -> bool:
    """Whether the value is neither a sweep nor quoted by the user."""
    return value == "," or ("," not in value and not value.startswith(("'", '"')))


def _in_quotes(value: str) -> str:
    # Backslashes are escapes only where they stand before a quote.
    escaped = re.sub(r"(\\+)(?='|$)", r"\1\1", value).replace("'", "\\'")
    return f"'{escaped}'"


def folder_override(folder: Path) -> str:
    """``run_dir=FOLDER``, written so that ``for_hydra`` and Hydra read the same folder."""
    text = _escaped(str(folder))
    return f"run_dir={text if _is_bare(text) else _in_quotes(text)}"


def typed_values(overrides: Iterable[str]) -> dict[str, object]:
    """The value of each key or group that is typed. ``execution=NAME`` counts as a key."""
    found = {each.key_or_group: each for each in map(parse_override, map(for_hydra, overrides))}
    for key in (key for key, each in found.items() if each.is_sweep_override()):
        raise InputError(f"{key} takes one value here. Put a value with commas in quotes.")
    values = {key: each.value() for key, each in found.items() if not each.is_delete()}
    return {"execution.name" if key == "execution" else key: v for key, v in values.items()}


def typed_for_job() -> dict[str, object]:
    # Iterating over Hydra's own list would resolve the interpolations in it.
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return typed_values(overrides)


def plain(config: DictConfig, *, resolve: bool = False, is_whole: bool = False) -> Config:
    """A configuration as dicts, without Hydra's section. ``is_whole`` refuses missing values."""
    with hydra_errors_explained():
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        values: Any = OmegaConf.to_container(own, resolve=resolve, throw_on_missing=is_whole)
    return dict(values)


def with_values(stored: Config, values: Config, suggested: object = None) -> Config:
    """A stored configuration with new values for dotted keys or for whole sections.

    Only the new values may be interpolations. A ``${...}`` in the stored ones is text.
    """
    with hydra_errors_explained():
        config = OmegaConf.create({**_escaped(stored), "suggested": suggested})
        for key, value in values.items():
            OmegaConf.update(config, key, value, merge=key not in GROUPS)
    return {k: v for k, v in plain(config, resolve=True, is_whole=True).items() if k != "suggested"}


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def hydra_errors_explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            raise InputError(first_line(error)) from error
        hint = suggestion(option, error.options)
        raise InputError(f"There is no {group} named {quoted(option)}. {hint}") from error
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set. Add {error.full_key}=...") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if "@experiment." in str(error):
            raise InputError(HEADER_MISSING) from error
        details = [str(cause).strip() for cause in (error, error.__cause__) if cause is not None]
        raise InputError("\n".join("\n".join(details).splitlines()[:5])) from error
