"""``metalearn check``."""

import argparse

from metalearn.cli.building import build_tasks_and_algorithm
from metalearn.cli.composition import for_hydra
from metalearn.cli.validation import compose_checked
from metalearn.evaluation.gradient_check.checking import check


def check_command(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="metalearn check",
        description="Verify a configuration's meta-gradient. A fault gives the exit status 1.",
    )
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        help="as for train; execution=batched or execution=loop saves the time of compiling",
    )
    parser.add_argument("--config-dir", "-cd", help="a folder with your own recipes")
    options = parser.parse_intermixed_args(arguments)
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
