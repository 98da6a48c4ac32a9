"""``metalearn evaluate``: testing a stored run again, on its own data or on other data."""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from metalearn.cli.building import (
    autocast_of,
    build_algorithm,
    build_tasks,
    for_test_only,
)
from metalearn.cli.composition import CONFIGS, GROUPS, typed_values, with_values
from metalearn.cli.recipes import built_in_values
from metalearn.cli.resuming import require_trusted
from metalearn.cli.validation import check_config
from metalearn.core.errors import InputError, listing, require_choice
from metalearn.core.task import listed
from metalearn.embedding.source import compute_ahead, embedded
from metalearn.evaluation.backtest import with_mase
from metalearn.evaluation.estimates import GROUP, Scores
from metalearn.evaluation.evaluator import Evaluator, HeldOutTasks, batches_of
from metalearn.learner.normalization import BY_STORED_STATISTICS
from metalearn.storage.checkpoints import read_checkpoint
from metalearn.storage.loading import input_format_from, restore, stored_inputs
from metalearn.storage.outputs import OutputKind, csv_output, require_writable, write_csv
from metalearn.storage.run_folder import RunFolder, as_json
from metalearn.storage.specs import Stored, is_built_in, parameters_of, target_in, without
from metalearn.tasks import Fixed, TaskSource
from metalearn.tasks.copies import without_trained
from metalearn.tasks.mixed import require_same_encoding
from metalearn.tasks.source import InteractiveSource
from metalearn.training.callbacks.progress import Progress

log = logging.getLogger(__name__)

#: The keys that other data takes over from the run's.
_SEEDS = ("split_seed", "eval_seed")
_PROTOCOL = ("ways", "shots", "queries", "variable", "max_ways", "horizon", "tokenizer", "length")
_PER_TASK = csv_output("a table of scores", lambda header: {"task", "loss_step_0"} <= set(header))
_TASKS = OutputKind("a file of tasks", (".pt",), lambda path: bool(Fixed.load(path)))


def evaluate_command(options: argparse.Namespace) -> None:
    require_writable("--per-task", options.per_task, _PER_TASK)
    require_writable("--save-tasks", options.save_tasks, _TASKS)
    folder, typed = RunFolder(options.run), typed_values(options.overrides)
    config = _config_to_test(folder, typed, options.trust_code)
    checkpoint, seed = read_checkpoint(folder, "best"), config["data"]["eval_seed"]
    if options.tasks is None:
        tasks, seen = _tasks_to_test(folder, config["data"], "data" in typed)
    else:
        tasks, seen = _saved_tasks(options.tasks, folder, typed), []
    restore(algorithm := build_algorithm(config, tasks, folder), folder, checkpoint)
    count = config["trainer"]["test_tasks"] if options.tasks is None else sys.maxsize
    count = tasks.count_tasks("test", count)
    if options.save_tasks is not None:
        _save_tasks(tasks, count, seed, folder, options.save_tasks)
    evaluator = Evaluator(
        algorithm,
        execution="loop" if config["execution"]["name"] == "loop" else "auto",
        chunk_size=config["execution"]["chunk_size"],
        expected_tasks=count,
        autocast=autocast_of(config),
    )
    progress, tasks = Progress(), algorithm.bind_tasks(tasks)
    if config["trainer"].get("embed", True):
        tasks = embedded(tasks, algorithm)
        report = partial(progress.on_progress, None, "embedding")
        compute_ahead(tasks, [("test", count, seed)], report)
    report = partial(progress.on_progress, None, "test")
    scores = HeldOutTasks(tasks, "test", count, seed, report).scores(evaluator.scores)
    evaluation = with_mase(evaluator.summary(scores, "test"), algorithm, tasks)
    log.info("Test, with the weights of step %d: %s", checkpoint["step"], evaluation)
    if options.per_task is not None:
        write_csv(options.per_task, _per_task_rows(scores))
    results = {"best_step": checkpoint["step"], "test": evaluation.as_dict()}
    print(as_json(results | ({"class_names_seen_in_training": seen} if seen else {})))


def _config_to_test(folder: RunFolder, typed: Stored, trust_code: bool) -> Stored:
    for key in typed.keys() & set(GROUPS) - {"data"}:
        raise InputError(f"A stored run takes single values, such as data.shots=5, and not {key}.")
    stored, values = folder.read_config(), without(typed, "data")
    config = with_values(stored, values | {"trainer.callbacks": None, "trainer.test_on": None})
    if "data" in typed:
        config["data"] = _other_data(folder, config["data"], typed)
    own = with_values({}, {k: v for k, v in values.items() if "${" not in str(v)})
    require_trusted(config, own, folder, trust_code)
    check_config(config)
    norm, trained = (each["model"].get("norm") for each in (config, stored))
    if norm in BY_STORED_STATISTICS and trained not in BY_STORED_STATISTICS:
        raise InputError(
            f"model.norm={norm} needs running statistics, which a run with {trained} never "
            "updated. Use model.norm=support to test it without transduction."
        )
    return config


def _save_tasks(tasks: TaskSource, count: int, seed: int, folder: RunFolder, path: str) -> None:
    if isinstance(tasks, InteractiveSource):
        raise InputError("Environments cannot be saved. The same data.eval_seed repeats them.")
    batches = batches_of(tasks, "test", range(count), seed)
    fixed = Fixed(test=(task for batch in batches for task in listed(batch)))
    fixed.table_encoding = _table_encoding(folder)
    fixed.save(path)


def _per_task_rows(scores: Scores) -> Iterator[Sequence[object]]:
    """A header, and a row for each task: each metric at the end, and then after each step."""
    metrics = {name: rows for name, rows in scores.items() if name != GROUP}
    columns: dict[str, Sequence[object]] = {"task": range(len(scores["loss"]))}
    if GROUP in scores:
        columns["group"] = scores[GROUP].long().tolist()
    columns |= {name: rows[:, -1].tolist() for name, rows in metrics.items()}
    for name, rows in metrics.items():
        columns |= {f"{name}_step_{step}": values for step, values in enumerate(rows.T.tolist())}
    yield list(columns)
    yield from zip(*columns.values(), strict=True)


# Testing on other data than the run's own.


def _other_data(folder: RunFolder, stored: Stored, typed: Stored) -> Stored:
    """The typed option of ``data``, with the run's protocol and the run's form of the inputs."""
    require_choice("data", typed["data"], [path.stem for path in CONFIGS.glob("data/*.yaml")])
    defaults = built_in_values("data", typed["data"])
    section = {key: value for key, value in defaults.items() if "${" not in str(value)}
    takes = [*parameters_of(target_in("data", section)), *_SEEDS]
    kept = {key: value for key, value in stored.items() if key in (*_PROTOCOL, *_SEEDS)}
    kept |= form if (form := stored_inputs(folder)["inputs"])["kind"] == "images" else {}
    section |= {key: value for key, value in kept.items() if key in takes and key != "kind"}
    section |= {key: value for key, value in stored.items() if f"data.{key}" in typed}
    for key in defaults:
        if section.get(key) == "???" or (key == "root" and key not in section):
            raise InputError(f"data.{key} must be set. Add data.{key}=...")
    return for_test_only(section)


def _tasks_to_test(folder: RunFolder, data: Stored, is_named: bool) -> tuple[TaskSource, list[str]]:
    """The source, and the names of its test classes that the run also trained on.

    Data that was not named as other data must be the run's own, or share no class with it.
    """
    own, split = folder.read_config()["data"], folder.read_json("split.json") or {}
    trained = _classes(split, "train")
    try:
        tasks = build_tasks(data)
        if not is_named:
            folder.require_split(tasks.describe())
            return tasks, []
    except InputError:
        if is_named or not trained or data.get("root") == own.get("root"):
            raise
        tasks = build_tasks(for_test_only(data))
        if not trained.isdisjoint(_classes(tasks.describe(), "train", "val", "test")):
            raise
    if stored := _table_encoding(folder):
        form = input_format_from(stored, folder.path)
        require_same_encoding(form, tasks.make_input_format(), "this test")
    if seen := sorted(trained & _classes(described := tasks.describe(), "test")):
        if "content" in split and split["content"] == described.get("content"):
            raise InputError(
                f"This is the run's own data, and it trained on {listing(seen, 3)}. Leave data= "
                "out to test on its held-out classes."
            )
        log.warning("Warning: the run trained on classes named %s too.", listing(seen, 3))
    log.info("Testing on other data than the run's.")
    # Copies of training examples can be recognised as long as the run's data is where it was.
    if is_built_in(own) and isinstance(own.get("root"), str) and Path(own["root"]).exists():
        tasks = without_trained(tasks, build_tasks(own), "This data")
    return tasks, seen


def _table_encoding(folder: RunFolder) -> Stored | None:
    inputs = (folder.read_json("inputs.json") or {}).get("inputs", {})
    return without(inputs, "legacy") if inputs.get("kind") == "table" else None


def _saved_tasks(path: str, folder: RunFolder, typed: Stored) -> Fixed:
    for key in (key for key in typed if key.partition(".")[0] == "data"):
        raise InputError(f"{key} cannot change saved tasks. Leave it out.")
    tasks = Fixed.load(path)
    if tasks.table_encoding not in (None, _table_encoding(folder)):
        raise InputError(
            f"The tasks in {path} are from another table, which was scaled and coded by its own "
            "rows. Save them from a run on this run's table and split."
        )
    return tasks


def _classes(description: Stored, *splits: str) -> set[str]:
    own = description.get("classes", {})
    found = {name for split in splits if isinstance(own, dict) for name in own.get(split, ())}
    return found.union(*(_classes(each, *splits) for each in description.get("sources", ())))
