"""From a user's support set to final weights."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from metalearn.core.errors import InputError, listing
from metalearn.core.randomness import in_task
from metalearn.core.task import Task
from metalearn.core.trees import tensors_in
from metalearn.core.weights import Weights
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import TooFewOutputs, scores_in
from metalearn.learner.placement import evaluating, placed_task
from metalearn.tasks import InputFormat
from metalearn.tasks.names import label_key, label_names, warn_of_look_alikes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapted:
    weights: Weights
    classes: list[str] | None


def adapt_to_support(
    algorithm: Algorithm,
    inputs: InputFormat,
    raw: Any,
    y: Any,
    has_classes: bool,
    steps: int | None,
    extras: Any,
) -> Adapted:
    classes = None
    if has_classes:
        names = _matched_to_classes(label_names(y), inputs.classes)
        classes = [*inputs.classes, *sorted(set(names) - set(inputs.classes))]
        if not inputs.classes:  # otherwise a label was joined to the trained class that it spells
            warn_of_look_alikes(classes, "classes")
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
    ways, extras = len(classes) if classes else None, {} if extras is None else extras
    task = placed_task(algorithm, Task(x, y, x, y, ways=ways, key=0, extras=extras))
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
        with evaluating(algorithm), in_task(task):
            return Adapted(_final_weights(algorithm, task, classes, steps), classes)
    finally:
        algorithm.norm = norm


def _matched_to_classes(labels: list[str], classes: Sequence[str]) -> list[str]:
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
    try:
        weights = algorithm.adapt_to(task, steps=steps)
        if classes is not None:
            rows = scores_in(algorithm.predict(task.support_x, weights)).shape[1]
    except TooFewOutputs as error:
        raise _wrong_head(algorithm, error.outputs, classes or []) from None
    if classes is not None and rows != len(classes):
        raise _wrong_head(algorithm, rows, classes)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(
            "Adapting gave weights that are not finite. Look for extreme values in the support "
            "set, take fewer steps, or train with a lower algorithm.lr."
        )
    if algorithm.steps is not None:
        _warn_if_diverged(algorithm, task, weights, steps)
    return weights


def _wrong_head(algorithm: Algorithm, rows: int, classes: list[str]) -> InputError:
    return InputError(
        f"{type(algorithm).__name__} learnt a head for {rows} classes, but there are "
        f"{len(classes)}: {listing(classes)}. Give it {rows}, or train with "
        "algorithm=protomaml, protonet or r2d2, whose heads take any number."
    )


def _warn_if_diverged(algorithm: Algorithm, task: Task, final: Weights, steps: int | None) -> None:
    """Adaptation minimises the support loss, so one that has doubled shows divergence."""

    def support_loss(weights: Weights) -> float:
        with torch.enable_grad():  # an objective may differentiate the model by its input
            return algorithm.loss(weights, task.support_x, task.support_y).item()

    start, end = support_loss(algorithm.adapt_to(task, steps=0)), support_loss(final)
    limit = start + max(abs(start), 1)
    if end <= limit:
        return
    path = map(support_loss, algorithm.weights_by_step(task, steps=steps))
    step = next((step for step, loss in enumerate(path) if not loss <= limit), steps)
    log.warning(
        "Warning: adaptation diverged at inner step %s. The support loss rose from %.3g to %.3g, "
        "so the predictions cannot be trusted. Look for a mistyped or extreme value in the support "
        "set, take fewer steps, or train with a lower algorithm.lr.",
        *(step, start, end),
    )
