"""The module that a predictor runs and exports."""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.targets import stored_target
from metalearn.core.trees import map_tensors
from metalearn.core.wording import worded
from metalearn.deploy.ridge_head import RidgeHead
from metalearn.evaluation.intervals import error_quantile, spread_of
from metalearn.learner.losses import scores_in
from metalearn.nn.module import call_model
from metalearn.tasks import InputFormat

#: An answer puts a task's weights and a hook into the model, which another thread must not see.
_ONE_AT_A_TIME = threading.RLock()


class Network(torch.nn.Module):
    """From raw inputs to probabilities, or to values in the user's units."""

    def __init__(self, inputs: InputFormat, model: torch.nn.Module, stored: dict[str, Any]) -> None:
        super().__init__()
        self.inputs, self.model = inputs, model
        self._target = stored_target(stored)
        self._temperature = stored.get("temperature", 1.0)
        ridge = stored.get("ridge_head") or {}
        self.ridge_head = RidgeHead(**ridge.get("state", {}))
        self._head_layer, self._ridge_head_answers = ridge.get("layer"), ridge.get("answers", False)
        self._stored = stored

    def forward(self, x: Any) -> Tensor:
        if self._ridge_head_answers:
            return self._decoded(x, *self._run_with_features(x))
        return self._decoded(x, self._run(x))

    def answer(
        self, x: Any, task: int | None, *, novelty: bool = False, level: float | None = None
    ) -> dict[str, Tensor]:
        """``outputs``, and on request ``novelty``, or an interval's half-width as ``margin``.

        Args:
            task: The number of one of the predictor's tasks, or ``None`` for the prior.
        """
        tasks = self._stored.get("tasks") or {}
        own = {} if task is None else {n: w[task] for n, w in tasks.get("weights", {}).items()}
        if novelty:
            with _holding(self.model, own):
                outputs, features = self._run_with_features(x)
            found = self._decoded(x, outputs, features)
            return {"outputs": found, "novelty": self.ridge_head.novelty(features)}
        with _holding(self.model, own):
            if level is None:
                return {"outputs": self(x)}
            if task is None or (own and tasks["names"][task] in tasks["unadapted"]):
                errors, state = self._stored["intervals"]["prior"], None
            else:
                errors, state = (
                    self._stored["intervals"]["adapted"],
                    self._stored["posteriors"][task],
                )
            margin = error_quantile(errors, level)
            if state is None:
                outputs = self._run(x)
            else:
                outputs, features = self._run_with_features(x, self._stored["intervals"]["layer"])
                margin = margin * spread_of(state, features)
        middle = self.inputs.decode(outputs.double())
        upper = self.inputs.decode(outputs + margin.expand(len(outputs), -1).reshape(outputs.shape))
        return {"outputs": middle, "margin": (upper - middle).abs()}

    def _decoded(self, x: object, outputs: Tensor, features: Tensor | None = None) -> Tensor:
        def to_units(values: Tensor) -> Tensor:
            # Raw inputs in float64 get answers in float64, which a large mean needs.
            if isinstance(x, Tensor) and x.is_floating_point():
                values = values.to(x.dtype)
            return self.inputs.decode(values)

        scores = self.ridge_head(features) if self._ridge_head_answers else outputs
        return self._target.decode(scores, self._temperature, to_units)

    def _run(self, x: Any) -> Tensor:
        like = next(p for p in self.model.parameters() if p.is_floating_point())
        prepared = map_tensors(
            lambda t: t.to(like.dtype) if t.is_floating_point() else t, self.inputs.encode(x)
        )
        if like.is_cpu:  # an export must not name a device
            return scores_in(call_model(self.model, prepared))
        prepared = map_tensors(lambda tensor: tensor.to(like.device), prepared)
        return scores_in(call_model(self.model, prepared)).cpu()

    def _run_with_features(self, x: Any, path: str | None = None) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        layer = self.model.get_submodule(path or str(self._head_layer))
        with layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
            outputs = self._run(x)
        return outputs, seen[0] if seen[0].is_cpu else seen[0].cpu()


class TaskNetwork(torch.nn.Module):
    """For an export: a network that takes each row's task number. Other numbers get the prior."""

    def __init__(self, network: Network, by_task: dict[str, Tensor]) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)
        self._count = len(next(iter(by_task.values())))
        self._layers = torch.nn.ModuleList()
        for path in sorted({name.rpartition(".")[0] for name in by_task}):
            layer = self.network.model.get_submodule(path)
            if not isinstance(layer, torch.nn.Linear) or layer.bias is None or not path:
                raise InputError(
                    f"Its tasks differ in {path!r}, which is not a Linear layer with a bias, so "
                    "they cannot share an export. Export one at a time, with "
                    f"{worded(python='for_task(name)', command='--task NAME')}."
                )
            own = (by_task.get(f"{path}.{name}") for name in ("weight", "bias"))
            self._layers.append(_LinearByTask(layer, *own, count=self._count))
            self.network.model.set_submodule(path, self._layers[-1])

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        places = [torch.where((task >= 0) & (task < self._count), task, self._count)]
        with ExitStack() as hooks:
            for layer in self._layers:
                hook = layer.register_forward_pre_hook(lambda _, given: (*given, *places))
                hooks.enter_context(hook)
            return self.network(x)


class _LinearByTask(torch.nn.Module):
    def __init__(self, prior: torch.nn.Linear, *own: Tensor | None, count: int) -> None:
        super().__init__()
        self.weight, self.bias = (
            torch.nn.Parameter(
                torch.cat(
                    [usual.expand(count, *usual.shape) if mine is None else mine, usual[None]]
                ),
                requires_grad=False,
            )
            for usual, mine in zip((prior.weight, prior.bias), own, strict=True)
        )

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        return (self.weight[task] * x.unsqueeze(1)).sum(2) + self.bias[task]


@contextmanager
def _holding(model: torch.nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    with _ONE_AT_A_TIME:
        own = model.state_dict(keep_vars=True) if weights else {}
        before = {name: own[name].data for name in weights}
        try:
            for name, weight in weights.items():
                own[name].data = weight.to(own[name].device)
            yield
        finally:
            for name, weight in before.items():
                own[name].data = weight
