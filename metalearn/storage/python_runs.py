"""``description.json``: what a run that was made in Python has in place of a configuration."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from metalearn.core.errors import InputError, first_line
from metalearn.core.task import task_tensors
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import real_parameter, set_precision
from metalearn.nn.wrappers import unwrapped
from metalearn.storage.describing import (
    NotDescribable,
    describe,
    import_path,
    scalar_attributes,
    structure_of,
)
from metalearn.storage.rebuilding import model_from
from metalearn.storage.targets import built, require_trust, targets_in
from metalearn.tasks import TaskSource

FILE = "description.json"


def describe_model(algorithm: Algorithm) -> dict[str, Any]:
    """The ``model`` entry, or ``None`` there and the reason under ``model_problem``."""
    model = unwrapped(algorithm.model)
    try:
        section = {"_object_": describe(model), "structure": structure_of(model)}
    except NotDescribable as error:
        return {"model": None, "model_problem": str(error)}
    return {"model": section | {"head_name": getattr(model, "head_name", None)}}


def describe_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """The ``algorithm`` entry, or ``None`` there and the reason under ``algorithm_problem``."""
    made, model = vars(algorithm).get("_construction"), unwrapped(algorithm.model)
    try:
        if made is None or made.owner.__init__ is not type(algorithm).__init__:
            raise NotDescribable(f"the arguments of {type(algorithm).__name__} are not known")
        args, kwargs = list(made.args), dict(made.kwargs)
        if (args.pop(0) if args else kwargs.pop("model", None)) is not model:
            raise NotDescribable(f"{type(algorithm).__name__} does not take the model first")
        maker = {"_target_": import_path(type(algorithm)), **describe(kwargs)}
        section = {"maker": maker | {"_partial_": True}, "args": describe(args)}
    except NotDescribable as error:
        return {"algorithm": None, "algorithm_problem": str(error)}
    # Attributes such as lr may have been assigned to since.
    attributes = {n: v for n, v in scalar_attributes(algorithm).items() if v == vars(algorithm)[n]}
    return {
        "algorithm": section | {"attributes": attributes},
        "dtype": str(real_parameter(algorithm).dtype).removeprefix("torch."),
        "frozen": [name for name, p in algorithm.named_parameters() if not p.requires_grad],
    }


def describe_settings(
    algorithm: Algorithm, tasks: TaskSource, optimizer: torch.optim.Optimizer, eval_seed: int
) -> dict[str, Any]:
    """Sections like those of a configuration, by which ``compare`` tells runs apart."""

    def section(owner: object, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            name = import_path(type(owner))
        except NotDescribable:
            name = type(owner).__name__
        return {"_target_": name, **values}

    model, task = unwrapped(algorithm.model), tasks.task("test", 0, seed=eval_seed)
    digest = hashlib.sha256(repr(task_tensors(task)).encode()).hexdigest()[:8]
    defaults = {k: v for k, v in optimizer.defaults.items() if isinstance(v, int | float)}
    own = getattr(model, "description", None)
    return {
        "data": section(tasks, {"eval_seed": eval_seed, "first_test_task": digest}),
        "model": section(model, own if isinstance(own, dict) else {})
        | {"parameters": sum(p.numel() for p in model.parameters())},
        "algorithm": section(algorithm, scalar_attributes(algorithm)),
        "optimizer": section(optimizer, defaults),
    }


def algorithm_of(
    description: Mapping[str, Any], file: object, trust_code: bool, model: torch.nn.Module | None
) -> Algorithm:
    """Build the algorithm that the file describes, around ``model`` if that is given."""
    for part in ("algorithm", "model") if model is None else ("algorithm",):
        if description[part] is None:
            raise InputError(
                f"{file} cannot say how to build its {part}: {description[f'{part}_problem']}. In "
                f"Python, build one as for training, and call ml.load(run, {part}=...). "
                "Predictor.from_algorithm takes the result."
            )
    section = description["algorithm"]
    require_trust(
        targets_in([section, description["model"] if model is None else {}]), file, trust_code
    )
    model = model_from(description["model"]) if model is None else model
    maker, args = built("algorithm", section["maker"]), built("algorithm", section["args"])
    try:
        algorithm = maker(model, *args)
    except TypeError as error:
        raise InputError(
            f"The algorithm of {file} cannot be built ({first_line(error)}). Build one as for "
            "training, and call ml.load(run, algorithm=...)."
        ) from error
    for name, value in section["attributes"].items():
        if not isinstance(getattr(algorithm, name, None), torch.Tensor):
            setattr(algorithm, name, value)
    for name, parameter in algorithm.named_parameters():
        parameter.requires_grad_(name not in description["frozen"])
    set_precision(algorithm, getattr(torch, description["dtype"]))
    return algorithm
