"""The inputs of a model's head, and a predictor's ridge head on them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.targets import Classes
from metalearn.core.trees import Weights, count_of, rows_of
from metalearn.deploy.calibration import (
    can_be_held_out,
    originals,
    report_held_out,
)
from metalearn.deploy.ridge_head import fit_ridge_head
from metalearn.deploy.support import Support, read_support
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.placement import evaluating, placed_task
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.head import Head
from metalearn.nn.wrappers import unwrapped
from metalearn.tasks import InputFormat
from metalearn.tasks.text.format import TextFormat

log = logging.getLogger(__name__)

_INPUTS_AT_A_TIME = 64


def fit_on_frozen_features(
    model: torch.nn.Module,
    inputs: InputFormat,
    support: Any,
    options: dict[str, Any],
    earlier: dict[str, Any],
) -> dict[str, Any]:
    """The entries of a predictor that answers by a ridge head.

    Args:
        earlier: A predictor's entries, whose ``classes`` and ``support`` are kept.
    """
    algorithm = _Unadapted(
        model, loss=F.cross_entropy, norm="frozen" if batch_norms(model) else None
    )
    read = read_support(
        algorithm, inputs, support, options, target=Classes(), known=earlier.get("classes", ())
    )
    return ridge_entries(algorithm, inputs, read, earlier.get("support"))


def ridge_entries(
    algorithm: Algorithm, inputs: InputFormat, read: Support, kept: dict[str, Tensor] | None = None
) -> dict[str, Any]:
    """Fit a ridge head on the unadapted features of ``read``, and on those that were ``kept``."""
    classes, own, names = read.target.names or [], dict(algorithm.model.named_parameters()), None
    with evaluating(algorithm) as evaluated:
        features, labels = (
            head_inputs(evaluated, own, read.task.support_x),
            read.task.support_y.cpu(),
        )
        if isinstance(inputs, TextFormat):  # a class's name can serve as an example of it
            raw = inputs.read_class_names(classes)
            named = placed_task(algorithm, replace(read.task, support_x=inputs.encode(raw)))
            names = head_inputs(evaluated, own, named.support_x)
    if kept:
        features, labels = torch.cat([kept["features"], features]), torch.cat([kept["y"], labels])
    # A copy would stay in while its original is held out, and make every figure too good.
    is_first = originals(features, labels) == torch.arange(len(labels))
    if copies := int((~is_first).sum()):
        log.info("%d examples repeat others, and count once.", copies)
    features, labels = features[is_first], labels[is_first]
    fit = fit_ridge_head(features, labels, len(classes), names)
    if names is not None:
        log.info(
            "The names of the classes %s.", "are used too" if fit.uses_names else "do not help"
        )
    report_held_out(fit.held_out, labels[can_be_held_out(labels)])
    return {
        "classes": classes,
        "temperature": fit.temperature,
        "support": {"features": features, "y": labels},
        "ridge_head": {
            "layer": head_path(algorithm),
            "state": dict(fit.head.state_dict()),
            "answers": True,
            "held_out_novelty": 1 - fit.held_out.amax(1),
        },
    }


def head_path(algorithm: Algorithm) -> str:
    head = _head(algorithm)
    return next(path for path, layer in algorithm.model.named_modules() if layer is head.layer)


def steps_only_head(algorithm: Algorithm) -> bool:
    """Whether it is known, without adapting, that the rest of the model stays as it is."""
    if not isinstance(algorithm, GradientBased) or algorithm.norm != "frozen":
        return False
    own, head = algorithm.adapting_parameters(), f"{head_path(algorithm)}."
    return bool(own) and all(name.startswith(head) for name in own)


def adapts_only_head(algorithm: Algorithm, weights: Weights) -> bool:
    head, own = f"{head_path(algorithm)}.".lstrip("."), algorithm.model.state_dict()
    others = {name: weight for name, weight in weights.items() if not name.startswith(head)}
    return all(
        name in own and torch.equal(weight, own[name].to(weight.device))
        for name, weight in others.items()
    )


@torch.no_grad()
def head_inputs(algorithm: Algorithm, weights: Mapping[str, Tensor], x: Any) -> Tensor:
    head, groups = _head(algorithm), torch.arange(count_of(x)).split(_INPUTS_AT_A_TIME)
    passes = (partial(algorithm.predict, rows_of(x, rows), weights) for rows in groups)
    features = torch.cat([head.features(model_pass).cpu() for model_pass in passes])
    if len(features) != count_of(x) or not features.isfinite().all():
        raise InputError(
            "The model's head does not get one finite row for each example. Look for extreme "
            "values in the support set."
        )
    return features


def _head(algorithm: Algorithm) -> Head:
    """Not ``find_head``, which binds the algorithm to this guess."""
    return Head(unwrapped(algorithm.model), "A predictor")


class _Unadapted(Algorithm):
    """Lets the embedder treat everything before the head as a frozen trunk."""

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> dict[str, Tensor]:
        head = self.find_head()
        return dict(self.model.named_parameters()) | head.zeros(head.count_classes(y, ways))
