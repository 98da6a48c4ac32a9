"""``metalearn check``."""

import argparse

from metalearn.cli.building import build_tasks_and_algorithm
from metalearn.cli.composition import for_hydra
from metalearn.cli.validation import compose_checked
from metalearn.evaluation.gradient_check.checking import check


def check_command(options: argparse.Namespace) -> int:
    config = compose_checked([for_hydra(text) for text in options.overrides], options.config_dir)
    tasks, algorithm = build_tasks_and_algorithm(config)
    asked, tasks = config["execution"]["name"], algorithm.bind_tasks(tasks)
    report = check(
        algorithm,
        [tasks.task("train", number, seed=config["seed"]) for number in range(2)],
        executions=[name for name in ("batched", "compiled") if asked in ("auto", name)],
    )
    print(report)
    return 0 if report.ok else 1
