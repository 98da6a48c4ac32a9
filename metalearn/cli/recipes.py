"""What the files behind a configuration set, and what follows from that for its keys."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf

from metalearn.cli.composition import CONFIGS, GROUPS, Config
from metalearn.core.trees import dotted
from metalearn.storage.targets import is_built_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupFile:
    """One file of a group. ``sections`` holds its values from the top of the configuration."""

    is_built_in: bool
    sections: Config


def built_in_values(group: str, option: str) -> Config:
    """The keys of its own section that one of the package's group files sets or inherits."""
    values: Config = {}
    for file in _with_parents(group, option, [CONFIGS]):
        values |= file.sections.get(group, {})
    return values


def root_config() -> Config:
    return yaml.safe_load((CONFIGS / "config.yaml").read_text(encoding="utf-8"))


def chosen_files(job: HydraConf) -> list[GroupFile]:
    """The files of the chosen options, each after those that it inherits from."""
    folders = [
        Path(source.path) for source in job.runtime.config_sources if source.schema == "file"
    ]
    groups = sorted(GROUPS, key=lambda group: (group == "experiment", group == "algorithm"))
    options = {group: job.runtime.choices.get(group) for group in groups}
    return [file for group in groups for file in _with_parents(group, options[group], folders)]


def drop_leftovers(
    name: str,
    section: Config,
    files: list[GroupFile],
    typed: Collection[str],
    valid_keys: Callable[[], Collection[str]],
) -> bool:
    """If ``_target_`` was replaced, drop the old target's keys that the new one lacks.

    Returns whether the target is another than the built-in files chose.
    """
    setting = [(f, values) for f in files if isinstance(values := f.sections.get(name), dict)]
    ours = [values["_target_"] for f, values in setting if f.is_built_in and "_target_" in values]
    if ours and section.get("_target_") == ours[-1]:
        return False
    inherited: Config = {}
    for file, values in setting:
        # A user's key is left over only if it came with another target. Otherwise it is a typo.
        is_replaced = values.get("_target_", section.get("_target_")) != section.get("_target_")
        if file.is_built_in or is_replaced:
            inherited |= values
    valid = valid_keys()
    for key, value in inherited.items():
        is_untouched = section.get(key) == value or "${" in str(value)
        if is_untouched and f"{name}.{key}" not in typed and key not in valid:
            section.pop(key, None)
    return True


def warn_of_unread_suggestions(
    composed: DictConfig, config: Config, files: list[GroupFile], typed: Collection[str]
) -> None:
    """Built-in recipes suggest values for every algorithm, so only the user's own keys count."""
    raw: Any = OmegaConf.to_container(OmegaConf.masked_copy(composed, [*config, "suggested"]))
    kept = dotted(config).keys() | dotted({"suggested": raw["suggested"]})
    text = repr([value for key, value in dotted(raw).items() if key in kept])
    read = set(re.findall(r"suggested\.\w+", text))
    if not is_built_in(config["model"]):  # its default norm follows this key
        read.add("suggested.batch_norm")
    written = [key for f in files if not f.is_built_in for key in dotted(f.sections)]
    for key in dict.fromkeys([*written, *typed]):
        if key.startswith("suggested.") and key not in read:
            log.warning(
                "Warning: %s has no effect, because nothing in this configuration reads it. Set "
                "the key that you mean, in algorithm, model, optimizer or trainer.",
                key,
            )


def _with_parents(group: str, option: object, folders: list[Path]) -> Iterator[GroupFile]:
    paths = [folder / group / f"{str(option).removesuffix('.yaml')}.yaml" for folder in folders]
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return
    text = path.read_text(encoding="utf-8-sig")
    content: Mapping[str, Any] = yaml.safe_load(text) or {}
    for entry in content.get("defaults") or ():
        if isinstance(entry, str) and entry != "_self_":
            yield from _with_parents(group, entry.removeprefix(f"/{group}/"), folders)
    values = {key: value for key, value in content.items() if key != "defaults"}
    is_global = re.search(r"^#\s*@package\s+_global_", text, re.MULTILINE)
    yield GroupFile(path.is_relative_to(CONFIGS), values if is_global else {group: values})
