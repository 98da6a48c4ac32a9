"""From an algorithm and a batch of tasks to gradients."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from metalearn.control.gradnorm import GradNorm, shared_gradients
from metalearn.core.errors import GradientError, InputError, require_choice, require_flag
from metalearn.core.gradients import grad
from metalearn.core.masks import masked, masks_of
from metalearn.core.task import Task, Tasks
from metalearn.execution.graph.tracing import Results
from metalearn.execution.runner import Runner
from metalearn.inner.context import requesting
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import total

#: Sums over tasks, by kind and name.
Totals: TypeAlias = dict[tuple[str, str], Tensor]
TASKS = ("count", "tasks")


class MetaGradient:
    """Adds the gradient of the mean objective over tasks to each parameter's ``.grad``.

    Args:
        execution: ``"loop"``, ``"batched"``, ``"compiled"`` or ``"auto"``. They give the same
            answer. One that is named runs or raises; only ``"auto"`` chooses.
        chunk_size: The most tasks that run together. By default it follows from a task's size.
        recompute: Keep no inner step's activations, and compute them again on the way back.
        expected_calls: How many calls will come, which tells ``"auto"`` whether compiling pays.
            Without it, ``"auto"`` moves up once the calls so far would have paid for it.
        balance: Weighs the objective's named losses, and takes a step at each call. Its norms are
            those of each loss's gradient averaged over all the tasks.
        shared: The model's parameter at which they are taken. By default the last trainable
            matrix but one, which is the one before the head.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        execution: str = "auto",
        chunk_size: int | None = None,
        recompute: bool = False,
        expected_calls: int | None = None,
        balance: GradNorm | None = None,
        shared: str | None = None,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise InputError(
                f"MetaGradient takes an Algorithm, not a {type(algorithm).__name__}. "
                "Wrap a model first: MetaGradient(MAML(model, loss=...))."
            )
        require_flag("recompute", recompute)
        self.algorithm, self._recompute = algorithm, recompute
        self._balance = balance
        self._shared = "" if balance is None else _shared_name(algorithm.model, shared)
        self._runner = Runner(
            self._one_task,
            algorithm if balance is None else torch.nn.ModuleList([algorithm, balance]),
            execution=execution,
            chunk_size=chunk_size,
            expected_calls=expected_calls,
        )

    @property
    def execution(self) -> str:
        """The execution in use; ``"auto"`` until that has chosen."""
        return self._runner.execution

    @property
    def reason(self) -> str:
        """Why that execution is in use."""
        return self._runner.reason

    def __call__(self, tasks: Tasks) -> dict[str, Tensor]:
        """Take a ``Task`` with a leading task axis, or a list. Return the mean of each metric."""
        return self._apply(self._totals(tasks))

    def _totals(self, tasks: Tasks) -> Totals:
        with torch.enable_grad():
            results = self._runner(tasks)
        count = len(results.listed["loss"])
        totals = {("metric", name): rows.sum(0) for name, rows in results.listed.items()}
        for (kind, name), summed in results.summed.items():
            # A counter's change stays exact in the floating-point sum over ranks.
            is_counter = kind == "buffer" and not summed.is_floating_point()
            totals[kind, name] = (
                summed - count * self.algorithm.get_buffer(name) if is_counter else summed
            )
        return totals | {TASKS: torch.tensor(count)}

    def _every_total(self, task: Task) -> Totals:
        """A tensor like each total that a rank may have, found in the same way on every rank."""
        outcome = self.algorithm.objective(task)
        kinds: dict[str, Mapping[str, Tensor]] = {
            "gradient": {n: p for n, p in self.algorithm.named_parameters() if p.requires_grad},
            "metric": {name: _as_float(value) for name, value in outcome.metrics.items()},
            "buffer": outcome.buffers,
        }
        if self._balance is not None:
            shared = self.algorithm.model.get_parameter(self._shared)
            kinds |= {"loss": outcome.losses, "shared": dict.fromkeys(outcome.losses, shared)}
        like = {(kind, n): v.detach() for kind, named in kinds.items() for n, v in named.items()}
        return like | {TASKS: torch.tensor(0)}

    @torch.no_grad()
    def _apply(self, totals: Totals) -> dict[str, Tensor]:
        count = int(totals[TASKS])
        sums: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for (kind, name), summed in totals.items():
            sums[kind][name] = summed
        parameters = dict(self.algorithm.named_parameters())
        for name, summed in masked(sums["gradient"], masks_of(self.algorithm)).items():
            _accumulate(parameters[name], summed, count)
        state = [*sums["buffer"].values(), *sums["loss"].values(), *sums["shared"].values()]
        if self.algorithm.training and all(summed.isfinite().all() for summed in state):
            if self._balance is not None:
                losses = {name: summed / count for name, summed in sums["loss"].items()}
                norms = {name: summed.norm() / count for name, summed in sums["shared"].items()}
                self._balance.update(losses, norms)
            for name, summed in sums["buffer"].items():
                buffer = self.algorithm.get_buffer(name)
                buffer.copy_(
                    summed / count if buffer.is_floating_point() else buffer + summed // count
                )
        return {name: summed / count for name, summed in sums["metric"].items()}

    def _one_task(self, task: Task) -> Results:
        trainable = {name: p for name, p in self.algorithm.named_parameters() if p.requires_grad}
        if not trainable:
            raise GradientError("Every parameter is frozen. Unfreeze at least one.")
        with requesting(recompute=self._recompute):
            outcome = self.algorithm.objective(task)
        kinds = {"buffer": outcome.buffers}
        if self._balance is None:
            objective = total(outcome.losses)
        else:
            objective = self._balance._weighted(outcome.losses)
            kinds |= {"loss": outcome.losses, "shared": self._shared_gradients(outcome.losses)}
        found = grad(objective, trainable, unused="none")
        kinds["gradient"] = {name: g.to_dense() for name, g in found.items() if g is not None}
        return Results(
            summed={
                (kind, n): v.detach() for kind, named in kinds.items() for n, v in named.items()
            },
            listed={name: _as_float(value) for name, value in outcome.metrics.items()},
        )

    def _shared_gradients(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        model, shared = self.algorithm.model, self._shared
        found = {
            n: shared_gradients(n, loss, [model.get_parameter(shared)])[0]
            for n, loss in losses.items()
        }
        return {name: masked({shared: g}, masks_of(model))[shared] for name, g in found.items()}


def _shared_name(model: torch.nn.Module, name: str | None) -> str:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [name for name, parameter in trainable.items() if parameter.ndim >= 2]
    name = next(iter(matrices[-2:]), None) if name is None else name
    require_choice("shared", name, trainable)
    return str(name)


def _as_float(metric: Tensor | float) -> Tensor:
    metric = torch.as_tensor(metric).detach()
    return metric.to(torch.promote_types(metric.dtype, torch.float32))


def _accumulate(parameter: Tensor, summed: Tensor, count: int) -> None:
    if parameter.grad is None:
        # With the parameter's own strides, which fused optimizers need.
        parameter.grad = torch.div(summed, count, out=torch.empty_like(parameter))
    else:
        parameter.grad.add_(summed, alpha=1 / count)
