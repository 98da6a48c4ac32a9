"""Models and algorithms from the plain descriptions that configurations and predictors hold."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, first_line
from metalearn.core.targets import Target
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.normalization import BATCH_NORM_MODES, check_norm
from metalearn.storage.describing import first_difference, structure_of
from metalearn.storage.targets import (
    arguments_in,
    blaming,
    built,
    is_built_in,
    locate,
    parameters_of,
)

FUNCTION_KEYS = ("loss", "objective", "support_loss", "support_objective")


def model_from(section: Mapping[str, Any]) -> torch.nn.Module:
    if "_object_" in section:
        return _described_model(section)
    target = locate("model._target_", section["_target_"])
    arguments, norm = (
        arguments_in(section, "norm", "head_name"),
        section.get("norm", "transductive"),
    )
    if is_built_in(section) and "norm" in parameters_of(target):
        if "norm" in section:
            arguments["norm"] = "batch" if norm in BATCH_NORM_MODES else norm
    elif norm in ("layer", "group"):
        raise InputError(
            f"model.norm={norm} is for the built-in models. Put those layers in your own model, "
            "and leave model.norm out."
        )
    with blaming("model", section):
        model = target(**arguments)
    if section.get("head_name") is not None:
        model.head_name = section["head_name"]
    return model


def _described_model(section: Mapping[str, Any]) -> torch.nn.Module:
    """Build a model that was made in Python, and confirm that it is the same network."""
    try:
        model = built("model", section["_object_"])
        if section["head_name"] is not None:
            model.head_name = section["head_name"]
        difference = first_difference(section["structure"], structure_of(model))
        problem = difference and f"{difference} would differ"
    except InputError as error:
        problem = first_line(error).rstrip(".")
    if problem:
        raise InputError(
            f"This model was made in Python, and cannot be built again from what was stored: "
            f"{problem}. Build one as for training, and pass it as model= to ml.load or "
            "Predictor.load. For the commands, keep each argument of its constructor in an "
            "attribute of the same name, in a module that they can import."
        )
    return model


def dtype_named(name: str) -> torch.dtype:
    """The type of the weights for a value of ``trainer.dtype``."""
    return torch.float64 if name == "float64" else torch.float32


def algorithm_from(
    section: Mapping[str, Any], model: torch.nn.Module, norm: str | None, predicted: Target
) -> Algorithm:
    arguments = {k: v for k, v in arguments_in(section).items() if v is not None}
    for key, path in import_paths(section).items():
        found = locate(f"algorithm.{key}", path)
        arguments[key] = found() if inspect.isclass(found) and key != "rule" else found
    target = locate("algorithm._target_", section["_target_"])
    refused = {
        name
        for base in getattr(target, "__mro__", ())
        for name in vars(base).get("unsupported_arguments", ())
    }
    if "objective" not in arguments and "loss" not in refused:
        arguments.setdefault("loss", partial(_loss_of_scores, predicted.loss))
    if "norm" in parameters_of(target) and "norm" not in refused:
        arguments["norm"] = norm
    with blaming("algorithm", section):
        algorithm = target(model, **arguments)
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"algorithm._target_: {target} is not a subclass of metalearn.Algorithm.")
    algorithm.norm = norm or algorithm.norm
    check_norm(algorithm.model, algorithm.norm)
    return algorithm


def import_paths(section: Mapping[str, Any]) -> dict[str, str]:
    """The keys of an algorithm's section that name a function."""
    return {
        key: value
        for key, value in section.items()
        if isinstance(value, str) and (key in FUNCTION_KEYS or (key == "rule" and "." in value))
    }


def _loss_of_scores(loss: Callable[[Tensor, Tensor], Tensor], output: object, y: Tensor) -> Tensor:
    if not isinstance(scores := scores_in(output), Tensor):
        raise InputError(
            f"The model returns a {type(output).__name__} without logits. Name an algorithm.loss "
            "that takes it."
        )
    return loss(scores, y)
