"""The ``pruning`` and ``balancing`` sections, as ``Trainer``'s arguments."""

import torch

from metalearn.cli.composition import Config
from metalearn.cli.recipes import built_in_values
from metalearn.control.pruning import Pruner, gradual_sparsity
from metalearn.core.errors import InputError
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import placed_task
from metalearn.storage.targets import arguments_in, blaming, locate
from metalearn.tasks import TaskSource


def pruning_arguments(
    config: Config, algorithm: Algorithm, optimizer: torch.optim.Optimizer
) -> Config:
    if config["pruning"]["sparsity"] is None:
        return {}
    section = config["pruning"] = built_in_values("pruning", "magnitude") | config["pruning"]
    steps = config["trainer"]["steps"]
    with blaming("pruning", section):
        if section["start"] is None:
            section["start"] = min(steps // 5, steps if section["end"] is None else section["end"])
        if section["end"] is None:
            section["end"] = max(3 * steps // 5, section["start"])
        schedule = {key: section[key] for key in ("sparsity", "start", "end", "rounds")}
        return {
            "prune_at": gradual_sparsity(**schedule),
            "pruner": Pruner(algorithm, optimizer, **arguments_in(section, *schedule)),
        }


def balancing_arguments(section: Config, algorithm: Algorithm, tasks: TaskSource) -> Config:
    if section["_target_"] is None:
        return {}
    count = len(algorithm.objective(placed_task(algorithm, tasks.task("train", 0))).losses)
    if count < 2:
        raise InputError(
            "There is only one loss to balance. Name an algorithm.objective that returns a dict "
            "of losses, or use balancing=none. Reptile and iMAML always have only one."
        )
    target = locate("balancing._target_", section["_target_"])
    with blaming("balancing", section):
        balance = target(count, **arguments_in(section, "shared"))
    return {"balance": balance.to(next(algorithm.parameters())), "shared": section.get("shared")}
