"""Testing a run on other data than its own."""

import logging
from collections.abc import Sequence
from typing import Any

from metalearn.cli.composition import CONFIGS, Config, parse_override
from metalearn.cli.recipes import built_in_values
from metalearn.core.errors import InputError, listing, require_choice
from metalearn.storage.inputs import input_format_from
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.targets import locate, parameters_of
from metalearn.tasks import TaskSource
from metalearn.tasks.mixed import require_same_encoding

log = logging.getLogger(__name__)

#: The keys that other data takes over from the run's.
_KEPT = ("ways", "shots", "queries", "variable", "max_ways", "split_seed", "eval_seed")


def without_data_group(overrides: Sequence[str]) -> tuple[str | None, list[str]]:
    """Take ``data=NAME`` out of the overrides."""
    names = [text.partition("=")[2] for text in overrides if text.partition("=")[0] == "data"]
    return next(iter(names), None), [text for text in overrides if not text.startswith("data=")]


def data_section(name: str, folder: RunFolder, stored: Config, overrides: Sequence[str]) -> Config:
    """That option of ``data``, with the run's protocol and the run's form of the inputs."""
    require_choice("data", name, [path.stem for path in CONFIGS.glob("data/*.yaml")])
    section = {k: v for k, v in built_in_values("data", name).items() if "${" not in str(v)}
    takes = [*parameters_of(locate("data._target_", section["_target_"])), *_KEPT[-2:]]
    inputs = (folder.read_json("inputs.json") or {}).get("inputs", {})
    kept = {key: value for key, value in stored.items() if key in _KEPT} | inputs
    section |= {key: value for key, value in kept.items() if key in takes and key != "kind"}
    typed = [parse_override(text.partition("=")[0] + "=0").key_or_group for text in overrides]
    section |= {k: v for k, v in stored.items() if f"data.{k}" in typed}
    if missing := [key for key, value in section.items() if value == "???"]:
        raise InputError(f"data.{missing[0]} must be set. Add data.{missing[0]}=...")
    if "root" in built_in_values("data", name) and "root" not in section:
        raise InputError("data.root must be set. Add data.root=...")
    return section


def check_other_data(folder: RunFolder, tasks: TaskSource, *, is_named: bool) -> None:
    """Data that was not named as other data must be the run's own, or share no class with it."""
    then, now = folder.read_json("split.json") or {}, tasks.describe()
    trained, known = _classes(then, "train"), _classes(now, "train", "val", "test")
    if not is_named and not (trained and known and known.isdisjoint(trained)):
        folder.require_split(now)
        return
    stored = (folder.read_json("inputs.json") or {}).get("inputs", {})
    if stored.get("kind") == "table":
        own = input_format_from(stored, folder.path, trust_code=False)
        require_same_encoding(own, tasks.make_input_format(), "this test")
    if seen := sorted(trained & _classes(now, "test")):
        log.warning("Warning: the run trained on classes named %s too.", listing(seen, 3))
    log.info("Testing on the test split of other data than the run's.")


def _classes(description: dict[str, Any], *splits: str) -> set[str]:
    own = description.get("classes", {})
    found = (
        {name for split in splits for name in own.get(split, ())}
        if isinstance(own, dict)
        else set()
    )
    return found.union(*(_classes(each, *splits) for each in description.get("sources", ())))
