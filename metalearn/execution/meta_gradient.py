"""From an algorithm and a batch of tasks to gradients."""

import torch
from torch import Tensor

from metalearn.algorithms.base import Algorithm
from metalearn.algorithms.losses import total
from metalearn.core.errors import GradientError, InputError, require_flag
from metalearn.core.gradients import grad
from metalearn.core.task import Task, Tasks
from metalearn.execution.graphs.tracing import Results
from metalearn.execution.runner import Runner
from metalearn.inner.context import requesting


class MetaGradient:
    """Adds the gradient of the mean objective over tasks to each parameter's ``.grad``.

    Args:
        execution: ``"loop"``, ``"batched"``, ``"compiled"`` or ``"auto"``. They give the same
            answer. One that is named runs or raises; only ``"auto"`` chooses.
        chunk_size: The most tasks that run together. By default it follows from a task's size.
        recompute: Keep no inner step's activations, and compute them again on the way back.
        expected_calls: How many calls will come, which tells ``"auto"`` whether compiling pays.
            Without it, ``"auto"`` moves up once the calls so far would have paid for it.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        execution: str = "auto",
        chunk_size: int | None = None,
        recompute: bool = False,
        expected_calls: int | None = None,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise InputError(
                f"MetaGradient takes an Algorithm, not a {type(algorithm).__name__}. "
                "Wrap a model first: MetaGradient(MAML(model, loss=...))."
            )
        require_flag("recompute", recompute)
        self.algorithm, self._recompute = algorithm, recompute
        self._runner = Runner(
            self._one_task,
            algorithm,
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
        with torch.enable_grad():
            results = self._runner(tasks)
        count = len(results.listed["loss"])
        parameters = dict(self.algorithm.named_parameters())
        with torch.no_grad():
            for (kind, name), summed in results.summed.items():
                if kind == "gradient":
                    _accumulate(parameters[name], summed, count)
                elif self.algorithm.training:
                    buffer = self.algorithm.get_buffer(name)
                    buffer.copy_(summed / count if buffer.is_floating_point() else summed // count)
        return {name: values.mean(0) for name, values in results.listed.items()}

    def _one_task(self, task: Task) -> Results:
        trainable = {name: p for name, p in self.algorithm.named_parameters() if p.requires_grad}
        if not trainable:
            raise GradientError("Every parameter is frozen. Unfreeze at least one.")
        with requesting(recompute=self._recompute):
            outcome = self.algorithm.objective(task)
        gradients = grad(total(outcome.losses), trainable, unused="none")
        summed = {("gradient", n): g.to_dense() for n, g in gradients.items() if g is not None}
        summed |= {("buffer", name): value.detach() for name, value in outcome.buffers.items()}
        listed = {name: _as_float(value) for name, value in outcome.metrics.items()}
        return Results(summed=summed, listed=listed)


def _as_float(metric: Tensor | float) -> Tensor:
    metric = torch.as_tensor(metric).detach()
    return metric.to(torch.promote_types(metric.dtype, torch.float32))


def _accumulate(parameter: Tensor, summed: Tensor, count: int) -> None:
    if parameter.grad is None:
        # With the parameter's own strides, which fused optimizers need.
        parameter.grad = torch.div(summed, count, out=torch.empty_like(parameter))
    else:
        parameter.grad.add_(summed, alpha=1 / count)
