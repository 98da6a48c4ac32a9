"""``metalearn evaluate``."""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from metalearn.cli.building import autocast_of, build_algorithm, build_tasks_and_algorithm
from metalearn.cli.other_data import (
    data_section,
    saved_tasks,
    table_encoding,
    tasks_to_test,
    without_data_group,
)
from metalearn.cli.resuming import stored_config
from metalearn.cli.validation import check_config
from metalearn.core.errors import InputError
from metalearn.core.targets import stored_target
from metalearn.core.task import listed
from metalearn.embedding.source import compute_ahead, embedded
from metalearn.evaluation.estimates import GROUP, Scores
from metalearn.evaluation.evaluator import Evaluator, batches_of
from metalearn.learner.normalization import BY_STORED_STATISTICS
from metalearn.storage.checkpoints import read_checkpoint
from metalearn.storage.inputs import stored_inputs
from metalearn.storage.loading import restore
from metalearn.storage.outputs import OutputKind, checked_output, csv_output, write_csv
from metalearn.storage.run_folder import RunFolder, as_json
from metalearn.tasks import Fixed, TaskSource
from metalearn.tasks.source import InteractiveSource
from metalearn.training.callbacks.progress import Progress

log = logging.getLogger(__name__)

_PER_TASK = csv_output("a table of scores", lambda header: {"task", "loss_step_0"} <= set(header))
_TASKS = OutputKind("a file of tasks", (".pt",), lambda path: bool(Fixed.load(path)))


def evaluate_command(options: argparse.Namespace) -> int:
    folder, per_task = RunFolder(options.run), None
    if options.per_task is not None:
        per_task = checked_output(options.per_task, _PER_TASK, flag="--per-task")
    saved = options.save_tasks
    if saved is not None:
        saved = checked_output(saved, _TASKS, flag="--save-tasks")
    other_data, overrides = without_data_group(options.overrides)
    config = stored_config(folder, overrides)
    if other_data is not None:
        config["data"] = data_section(other_data, folder, config["data"], overrides)
    check_config(config)
    norm, trained = (each["model"].get("norm") for each in (config, stored_config(folder)))
    if norm in BY_STORED_STATISTICS and trained not in BY_STORED_STATISTICS:
        raise InputError(
            f"model.norm={norm} needs running statistics, which a run with {trained} never "
            "updated. Use model.norm=support to test it without transduction."
        )
    checkpoint = read_checkpoint(folder.best_checkpoint())
    count, seed = config["trainer"]["test_tasks"], config["data"]["eval_seed"]
    if options.tasks is None:
        tasks = tasks_to_test(folder, config["data"], is_named=other_data is not None)
        tasks, algorithm = build_tasks_and_algorithm(config, tasks, is_stored=True)
    else:
        tasks = saved_tasks(options.tasks, folder, options.overrides)
        algorithm = build_algorithm(config, stored_target(stored_inputs(folder)))
        count = tasks.count_tasks("test", sys.maxsize)
    restore(algorithm, folder, checkpoint)
    if saved is not None:
        fixed = _test_tasks(tasks, count, seed)
        fixed.table_encoding = table_encoding(folder)
        fixed.save(saved)
    evaluator = Evaluator(
        algorithm,
        steps=None,
        execution="loop" if config["execution"]["name"] == "loop" else "auto",
        chunk_size=config["execution"]["chunk_size"],
        expected_tasks=count,
        autocast=autocast_of(config),
    )
    progress, tasks = Progress(), algorithm.bind_tasks(tasks)
    if config["trainer"].get("embed", True):
        tasks = embedded(tasks, algorithm)
        compute_ahead(
            tasks, [("test", count, seed)], partial(progress.on_progress, None, "embedding")
        )
    report = partial(progress.on_progress, None, "test")
    scores = evaluator.scores_over_ranks(tasks, "test", count, seed, report)
    evaluation = evaluator.summary(scores, "test")
    log.info("Test, with the weights of step %d: %s", checkpoint["step"], evaluation)
    if per_task is not None:
        write_csv(per_task, _per_task_rows(scores))
    print(as_json({"best_step": checkpoint["step"], "test": evaluation.as_dict()}))
    return 0


def _test_tasks(tasks: TaskSource, count: int, seed: int) -> Fixed:
    if isinstance(tasks, InteractiveSource):
        raise InputError(
            "Environments cannot be saved. The same data.eval_seed gives the same ones."
        )
    batches = batches_of(tasks, "test", range(tasks.count_tasks("test", count)), seed)
    return Fixed(test=(task for batch in batches for task in listed(batch)))


def _per_task_rows(scores: Scores) -> Iterator[Sequence[object]]:
    """A header, and a row for each task: each metric at the end, and then after each step."""
    metrics = {name: rows for name, rows in scores.items() if name != GROUP}
    columns: dict[str, Any] = {"task": range(len(scores["loss"]))}
    if GROUP in scores:
        columns["group"] = scores[GROUP].long().tolist()
    columns |= {name: rows[:, -1].tolist() for name, rows in metrics.items()}
    for name, rows in metrics.items():
        columns |= {f"{name}_step_{step}": values for step, values in enumerate(rows.T.tolist())}
    yield list(columns)
    yield from zip(*columns.values(), strict=True)
