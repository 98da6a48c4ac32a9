"""Testing a run on other data than its own."""

import logging
from collections.abc import Sequence
from typing import Any

from metalearn.cli.building import build_tasks, for_test_only
from metalearn.cli.composition import CONFIGS, Config, parse_override
from metalearn.cli.recipes import built_in_values
from metalearn.core.errors import InputError, listing, require_choice
from metalearn.storage.inputs import input_format_from
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.targets import locate, parameters_of
from metalearn.tasks import Fixed, TaskSource
from metalearn.tasks.mixed import require_same_encoding

log = logging.getLogger(__name__)

#: The keys that other data takes over from the run's.
_KEPT = ("ways", "shots", "queries", "variable", "max_ways", "horizon", "split_seed", "eval_seed")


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
    inputs = inputs if inputs.get("kind") != "table" else {}  # its keys mean something else
    kept = {key: value for key, value in stored.items() if key in _KEPT} | inputs
    section |= {key: value for key, value in kept.items() if key in takes and key != "kind"}
    typed = [parse_override(text.partition("=")[0] + "=0").key_or_group for text in overrides]
    section |= {k: v for k, v in stored.items() if f"data.{k}" in typed}
    if missing := [key for key, value in section.items() if value == "???"]:
        raise InputError(f"data.{missing[0]} must be set. Add data.{missing[0]}=...")
    if "root" in built_in_values("data", name) and "root" not in section:
        raise InputError("data.root must be set. Add data.root=...")
    return for_test_only(section)


def tasks_to_test(folder: RunFolder, section: Config, *, is_named: bool) -> TaskSource:
    """Data that was not named as other data must be the run's own, or share no class with it."""
    trained = _classes(folder.read_json("split.json") or {}, "train")
    try:
        tasks = build_tasks(section)
        if not is_named:
            folder.require_split(tasks.describe())
            return tasks
    except InputError:
        is_moved = section.get("root") != folder.read_config()["data"].get("root")
        if is_named or not (trained and is_moved):
            raise
        tasks = build_tasks(for_test_only(section))
        if not trained.isdisjoint(_classes(tasks.describe(), "train", "val", "test")):
            raise
    if stored := table_encoding(folder):
        own = input_format_from(stored, folder.path, trust_code=False)
        require_same_encoding(own, tasks.make_input_format(), "this test")
    if seen := sorted(trained & _classes(tasks.describe(), "test")):
        log.warning("Warning: the run trained on classes named %s too.", listing(seen, 3))
    log.info("Testing on other data than the run's.")
    return tasks


def table_encoding(folder: RunFolder) -> dict[str, Any] | None:
    inputs = (folder.read_json("inputs.json") or {}).get("inputs", {})
    return inputs if inputs.get("kind") == "table" else None


def saved_tasks(path: str, folder: RunFolder, overrides: Sequence[str]) -> Fixed:
    if typed := [text for text in overrides if text.lstrip("+").startswith(("data.", "data="))]:
        raise InputError(f"{typed[0]} cannot change saved tasks. Leave it out.")
    tasks = Fixed.load(path)
    if tasks.table_encoding not in (None, table_encoding(folder)):
        raise InputError(
            f"The tasks in {path} are from another table, which was scaled and coded by its own "
            "rows. Save them from a run on this run's table and split."
        )
    return tasks


def _classes(description: dict[str, Any], *splits: str) -> set[str]:
    own = description.get("classes", {})
    found = (
        {name for split in splits for name in own.get(split, ())}
        if isinstance(own, dict)
        else set()
    )
    return found.union(*(_classes(each, *splits) for each in description.get("sources", ())))
