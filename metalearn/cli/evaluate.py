"""``metalearn evaluate``."""

import argparse
import logging

from metalearn.cli.building import autocast_of, build_tasks_and_algorithm
from metalearn.cli.composition import stored_config
from metalearn.cli.validation import check_config
from metalearn.core.errors import InputError
from metalearn.evaluation.evaluator import autocasting, evaluate
from metalearn.learner.normalization import BY_STORED_STATISTICS
from metalearn.storage.checkpoints import load_weights, read_checkpoint
from metalearn.storage.run_folder import RunFolder, as_json

log = logging.getLogger(__name__)


def evaluate_command(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="metalearn evaluate",
        description="Test a run's best checkpoint again, and print the results as JSON. "
        "The run's folder is left as it is.",
    )
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        help="such as data.shots=5, algorithm.eval_steps=10 or trainer.test_tasks=5000",
    )
    options = parser.parse_args(arguments)
    folder = RunFolder(options.run)
    config = stored_config(folder, options.overrides)
    check_config(config)
    norm, trained = (each["model"].get("norm") for each in (config, stored_config(folder)))
    if norm in BY_STORED_STATISTICS and trained not in BY_STORED_STATISTICS:
        raise InputError(
            f"model.norm={norm} needs running statistics, which a run with {trained} never "
            "updated. Use model.norm=support to test it without transduction."
        )
    checkpoint = read_checkpoint(folder.best_checkpoint())
    tasks, algorithm = build_tasks_and_algorithm(config)
    folder.require_split(tasks.describe())
    load_weights(algorithm, checkpoint, model_only=False)
    with autocasting(algorithm, autocast_of(config)):
        scores = evaluate(
            algorithm,
            tasks,
            count=config["trainer"]["test_tasks"],
            seed=config["data"]["eval_seed"],
            execution="loop" if config["execution"]["name"] == "loop" else "auto",
        )
    log.info("Test, with the weights of step %d: %s", checkpoint["step"], scores)
    print(as_json({"best_step": checkpoint["step"], "test": scores.as_dict()}))
    return 0
