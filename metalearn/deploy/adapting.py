"""From a run's files to its algorithm, and from a support set to final weights."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from metalearn.core.errors import InputError, listing
from metalearn.core.task import Task
from metalearn.core.trees import tensors_in
from metalearn.core.weights import Weights
from metalearn.evaluation.evaluator import evaluating, placed_task
from metalearn.learner.algorithm import Algorithm, inside
from metalearn.learner.losses import scores_in
from metalearn.storage.checkpoints import load_weights, read_checkpoint
from metalearn.storage.rebuilding import algorithm_from, import_paths, model_from
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.targets import targets_in
from metalearn.storage.trust import require_trust
from metalearn.tasks import InputFormat
from metalearn.tasks.names import label_key, label_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapted:
    weights: Weights
    classes: list[str] | None


def opened_run(path: str | Path, trust_code: bool) -> tuple[Algorithm, dict[str, Any]]:
    """The algorithm with the run's best weights, and what the run stored about its inputs."""
    folder = RunFolder(path)
    config, stored = folder.read_config(), folder.read_json("inputs.json")
    if stored is None or not {"model", "algorithm"} <= config.keys():
        raise InputError(
            f"{folder.path} was not made by the train command, or lacks inputs.json. In Python, "
            "use Predictor.from_algorithm."
        )
    stored["model"], section = stored["model"] or config["model"], config["algorithm"]
    named = *targets_in([stored["model"], section]), *import_paths(section).values()
    require_trust(named, folder.config, trust_code)
    checkpoint = read_checkpoint(folder.best_checkpoint())
    model, norm = model_from(stored["model"]), config["model"].get("norm")
    algorithm = algorithm_from(section, model, norm, has_classes=stored["has_classes"])
    algorithm.to(torch.float64 if config["trainer"]["dtype"] == "float64" else torch.float32)
    load_weights(algorithm, checkpoint, model_only=False)
    return algorithm, stored


def adapted(
    algorithm: Algorithm,
    inputs: InputFormat,
    raw: Any,
    y: Any,
    has_classes: bool,
    steps: int | None,
) -> Adapted:
    classes = None
    if has_classes:
        names = _as_trained(label_names(y), inputs.classes)
        classes = [*inputs.classes, *sorted(set(names) - set(inputs.classes))]
        if len(classes) < 2:
            raise InputError(
                f"The support set has only the class {classes[0]!r}. Give two or more."
            )
        y = torch.tensor([classes.index(name) for name in names])
        log.info("Support set: %s", listing((f"{c}: {n}" for c, n in Counter(names).items()), 20))
    else:
        y = inputs.encode_targets(torch.as_tensor(y, dtype=torch.float64))
    x = inputs.encode(raw)
    if (count := len(next(tensors_in(x)))) != len(y):
        raise InputError(f"The support set has {count} inputs and {len(y)} targets.")
    task = placed_task(algorithm, Task(x, y, x, y, ways=len(classes) if classes else None, key=0))
    norm = algorithm.norm
    if algorithm.transductive:
        log.warning(
            "Warning: this run is transductive: its test normalised each task's queries together. "
            "A predictor answers for one input alone, by the support set's statistics, which "
            "usually costs accuracy, most with few shots. Measure it with 'metalearn evaluate RUN "
            "model.norm=support', or train with model.norm=support."
        )
        algorithm.norm = "support"
    try:
        with evaluating(algorithm):
            return Adapted(_final_weights(algorithm, task, classes, steps), classes)
    finally:
        algorithm.norm = norm


def _as_trained(labels: list[str], classes: Sequence[str]) -> list[str]:
    """A label in another form, such as 1.0 for 1, is its trained class and not a new one."""
    given, renamed = set(labels), {}
    for label in sorted(given - set(classes)):
        alike = [name for name in classes if label_key(name) == label_key(label)]
        if len(alike) == 1 and alike[0] not in given:
            log.warning("The label %r is taken for the trained class %r.", label, alike[0])
            renamed[label] = alike[0]
        elif classes:
            log.warning("%r is a new class, beside the trained %s.", label, listing(classes))
    return [renamed.get(label, label) for label in labels]


def _final_weights(
    algorithm: Algorithm, task: Task, classes: list[str] | None, steps: int | None
) -> Weights:
    # Without ways, so that a head of the wrong size is met here and not in the loss.
    with inside(Task(task.support_x, task.support_y, None, None, key=0)):
        if classes is not None:
            _require_row_for_each_class(algorithm, task, classes)
        weights = algorithm.adapt(task.support_x, task.support_y, ways=task.ways, steps=steps)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(
            "Adapting gave weights that are not finite. Look for extreme values in the support "
            "set, take fewer steps, or train with a lower algorithm.lr."
        )
    return weights


def _require_row_for_each_class(algorithm: Algorithm, task: Task, classes: list[str]) -> None:
    # Support statistics would compute the loss, which fails on a label without a row.
    norm, algorithm.norm = (
        algorithm.norm,
        "transductive" if algorithm.norm == "support" else algorithm.norm,
    )
    try:
        start = algorithm.adapt(task.support_x, task.support_y, ways=task.ways, steps=0)
        rows = scores_in(algorithm.predict(task.support_x, start)).shape[1]
    finally:
        algorithm.norm = norm
    if rows != len(classes):
        raise InputError(
            f"{type(algorithm).__name__} learnt a head for {rows} classes, but there are "
            f"{len(classes)}: {listing(classes)}. Give it {rows}, or train with "
            "algorithm=protomaml, protonet or r2d2, whose heads take any number."
        )
