"""The YAML files behind a configuration: which keys each sets, and whose file it is."""

import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from hydra.core.hydra_config import HydraConfig

from metalearn.cli.composition import CONFIGS, GROUPS
from metalearn.core.trees import dotted
from metalearn.storage.specs import Stored

log = logging.getLogger(__name__)

#: In a clone, users add their own recipes to the package's folder. Only these names are ours.
_OUR_RECIPES = re.compile(
    r"audio|bandit|cheetah_direction|forecast|fsmol|gymnasium|images|navigation|oscillator"
    r"|photos|table|text"
    r"|(cifarfs|miniimagenet)_5w[15]s|omniglot_((5|20)w[15]s|fc|fc_paper|protonet|quick)"
    r"|sinusoid(_maml|_metacurvature|_metasgd)?"
)


class GroupFile(NamedTuple):
    """One file of a group. ``sections`` holds its values from the top of the configuration."""

    is_built_in: bool
    sections: Stored
    defaults: list[object]


def built_in_values(group: str, option: str) -> Stored:
    """The keys of its own section that one of the package's group files sets or inherits."""
    files = _with_parents(group, option, [CONFIGS])
    return {key: value for file in files for key, value in file.sections.get(group, {}).items()}


def root_config() -> Stored:
    return yaml.safe_load((CONFIGS / "config.yaml").read_text(encoding="utf-8"))


def chosen_files() -> list[GroupFile]:
    """The files of the job's options, each after those that it inherits from."""
    job = HydraConfig.get().runtime
    folders = [Path(source.path) for source in job.config_sources if source.schema == "file"]
    groups = sorted(GROUPS, key=lambda group: (group == "experiment", group == "algorithm"))
    return [f for group in groups for f in _with_parents(group, job.choices.get(group), folders)]


def composed_from(files: list[GroupFile]) -> Stored:
    """What a run records, so that resuming can tell the user's changes from a new release's."""
    own = [file for file in files if not file.is_built_in]
    recipe = {key: value for file in own for key, value in dotted(file.sections).items()}
    return {
        "groups": {group: HydraConfig.get().runtime.choices.get(group) for group in GROUPS},
        "recipe": recipe | ({"defaults": [file.defaults for file in own]} if own else {}),
    }


def inherited_keys(name: str, target: object, files: list[GroupFile]) -> set[str]:
    """The keys of a section that were last set by our own files, or for another target."""
    is_inherited: dict[str, bool] = {}
    for file in files:
        if isinstance(values := file.sections.get(name), dict):
            is_for_another = values.get("_target_", target) != target
            is_inherited |= dict.fromkeys(values, file.is_built_in or is_for_another)
    return {key for key in is_inherited if is_inherited[key]}


def readers_of(suggestion: str, raw: Stored, among: Collection[str]) -> list[str]:
    """Those of the dotted keys whose ``raw`` values follow a ``suggested`` key. Warns if none."""
    if not (readers := [key for key in _followers(suggestion, raw) if key in among]):
        fix = "Set the key that you mean, in algorithm, model, optimizer or trainer"
        log.warning("Warning: %s has no effect, because nothing reads it. %s.", suggestion, fix)
    return readers


def _followers(followed: str, raw: Stored) -> list[str]:
    keys = [key for key, value in raw.items() if f"{{{followed}}}" in str(value)]
    return keys + [k for key in keys if key.startswith("suggested.") for k in _followers(key, raw)]


def _with_parents(group: str, option: object, folders: list[Path]) -> Iterator[GroupFile]:
    paths = [folder / group / f"{str(option).removesuffix('.yaml')}.yaml" for folder in folders]
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return
    text = path.read_text(encoding="utf-8-sig")
    values = yaml.safe_load(text) or {}
    for entry in (defaults := values.pop("defaults", None) or []):
        if isinstance(entry, str) and entry != "_self_":
            yield from _with_parents(group, entry.removeprefix(f"/{group}/"), folders)
    is_global = re.search(r"^#\s*@package\s+_global_", text, re.MULTILINE)
    is_ours = group != "experiment" or bool(_OUR_RECIPES.fullmatch(path.stem))
    sections = values if is_global else {group: values}
    yield GroupFile(is_ours and path.is_relative_to(CONFIGS), sections, defaults)
