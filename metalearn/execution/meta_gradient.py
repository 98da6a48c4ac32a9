"""From an algorithm and a batch of tasks to gradients, or to the mean of another function."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from metalearn.control.gradnorm import GradNorm, shared_gradients
from metalearn.core.errors import GradientError, InputError, require_choice, require_flag
from metalearn.core.gradients import explaining_autograd_errors
from metalearn.core.introspection import repr_of
from metalearn.core.parameters import masked, masks_of, modules_in, parameters_in
from metalearn.core.scope import current_scope, driven_by
from metalearn.core.task import Task, Tasks, batch_size
from metalearn.core.trees import map_tensors
from metalearn.execution.outside import (
    DataGradients,
    OutsideTensors,
    data_gradient_names,
    next_node_number,
)
from metalearn.execution.padding import Padding, with_real_rows
from metalearn.execution.ranks import Reducer, rank_count, require_joined, take_first_ranks
from metalearn.execution.results import Results, WeakTensorKey
from metalearn.execution.runner import Runner
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import as_metric, total
from metalearn.learner.placement import real_parameter
from metalearn.nn.audit import exclusive_use

#: Sums over tasks, by kind and name.
Totals: TypeAlias = dict[Any, Tensor]
_TASKS = ("count", "tasks")


class MetaGradient:
    """Adds the gradient of the mean objective over tasks to each parameter's ``.grad``.

    Any other tensor that requires grad, such as an encoder that made the tasks' inputs, gets the
    gradient that ``backward()`` would give it.

    Args:
        algorithm: The algorithm whose objective is differentiated.
        execution: ``"loop"``, ``"batched"``, ``"compiled"`` or ``"auto"``. They give the same
            answer. One that is named runs or raises; only ``"auto"`` chooses.
        chunk_size: The most tasks that run together. By default it follows from a task's size.
        recompute: Keep no inner step's activations, and compute them again on the way back.
        expected_calls: How many calls will come, which tells ``"auto"`` whether compiling pays.
            Without it, ``"auto"`` moves up once the calls so far would have paid for it.
        balance: Weighs the objective's named losses, and takes a step at each call. Its norms are
            those of each loss's gradient averaged over all the tasks.
        shared: The model's parameter at which they are taken. By default the last trainable matrix
            but one, which is the one before the head.
        distributed: Take the mean over the tasks of all ranks of ``torch.distributed``. Every rank
            must then make each call, with its own tasks or an empty list. The first call copies the
            first rank's parameters and buffers to the others. By default it is on whenever the
            process is in a group of several ranks.

    Examples:
        >>> import torch
        >>> import metalearn as ml
        >>> maml = ml.MAML(ml.models.MLP(1, 1), loss=torch.nn.functional.mse_loss)
        >>> metrics = MetaGradient(maml)(ml.tasks.Sinusoids().sample("train", range(4)))
        >>> list(metrics), maml.model.head.weight.grad.shape
        (['loss'], torch.Size([1, 40]))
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
        distributed: bool | None = None,
    ) -> None:
        _require_plain_algorithm(algorithm)
        require_flag("recompute", recompute)
        require_flag("distributed", distributed is None or distributed)
        self.algorithm, self._recompute, self._distributed = algorithm, recompute, distributed
        self._balance = balance
        self._shared = "" if balance is None else _shared_name(algorithm.model, shared)
        self._reducer: Reducer | None = None
        options: Any = {"execution": execution, "chunk_size": chunk_size}
        options["expected_calls"] = expected_calls
        module = algorithm if balance is None else torch.nn.ModuleList([algorithm, balance])
        self._trainable: Totals = {}
        self._outside = OutsideTensors(module)
        self._runner = Runner(self._one_task, module, **options)
        self._padding = None if execution == "loop" else Padding(self._one_task)
        self._means: dict[str, TaskMean] = defaultdict(partial(TaskMean, algorithm, **options))

    def __repr__(self) -> str:
        name = type(self.algorithm).__name__
        return repr_of(self, algorithm=name, execution=self.execution, recompute=self._recompute)

    @property
    def execution(self) -> str:
        """The execution in use; ``"auto"`` until that has chosen."""
        return self._runner.execution

    @property
    def reason(self) -> str:
        """Why that execution is in use."""
        return self._runner.reason

    def __call__(self, tasks: Tasks, *, also_sum: Tensor | None = None) -> dict[str, Tensor]:
        """Add the gradients, and return the mean of each metric.

        Args:
            tasks: A ``Task`` with a leading task axis, or a list of tasks.
            also_sum: With ``distributed``, a tensor to add up over the ranks, in place and in the
                same all-reduce. A loop can share a request to stop in this way.
        """
        reducer, data = self._reducer_for_job(), DataGradients()
        is_idle = reducer is not None and isinstance(tasks, Sequence) and not tasks
        totals: Totals = {}
        with exclusive_use(self.algorithm.model), torch.enable_grad():
            parameters = parameters_in(modules := modules_in(self.algorithm)).items()
            self._trainable = {("gradient", n): p for n, p in parameters if p.requires_grad}
            if not is_idle:
                self._outside.start_call()
                tasks = tasks if self._padding is None else self._padding(tasks)
                results = self._runner(tasks, after_group=data.take_from)
                totals = {("metric", name): rows.sum(0) for name, rows in results.listed.items()}
                totals |= results.summed | {_TASKS: torch.tensor(len(results.listed["loss"]))}
        outside = {key: totals.pop(key) for key in list(totals) if isinstance(key, WeakTensorKey)}
        if reducer is not None:
            extra = {} if also_sum is None else {"also": also_sum}
            totals = reducer.sum_over_ranks(totals | extra, real_parameter(self.algorithm))
            if also_sum is not None:
                also_sum.copy_(totals.pop("also"))
            if _TASKS not in totals:
                raise InputError("No rank was given a task. Give at least one rank one or more.")
            if outside or data.tensors:
                raise GradientError(
                    "Tensors outside the algorithm require grad, and their gradients cannot be "
                    "averaged over the ranks. Make them part of the algorithm or its model, or "
                    "detach them. Or pass distributed=False, and average every gradient yourself."
                )
        count = int(totals.pop(_TASKS))
        data.backward(count)
        _accumulate(
            [(tensor, g) for key, g in outside.items() if (tensor := key()) is not None], count
        )
        return self._apply(totals, count, masks_of(modules))

    def mean_over_tasks(
        self, method: Callable[..., Mapping[str, Tensor]], tasks: Tasks, *arguments: object
    ) -> dict[str, Tensor]:
        """Average something else than the gradient, with the same execution and the same ranks.

        Args:
            method: A method of the algorithm. ``method(task, *arguments)`` returns tensors by name.
            tasks: As in a call.
            arguments: Tensors, or dicts of them, that are the same for every task.
        """
        if not isinstance(method, MethodType) or method.__self__ is not self.algorithm:
            raise InputError(f"method must be a method of the algorithm, not {method!r}.")
        mean = self._means[method.__qualname__]
        mean.function = method
        return mean(tasks, arguments, over_ranks=self._reducer_for_job() is not None)

    def state_dict(self) -> dict[str, Any]:
        """The choices of ``"auto"``, which a resumed run needs to round as an unbroken one."""
        means = {name: mean.runner.state_dict() for name, mean in self._means.items()}
        padding = self._padding and dict(self._padding.state)
        return self._runner.state_dict() | {"means": means, "padding": padding}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the choices of ``"auto"``.

        Args:
            state: What ``state_dict`` returned.
        """
        self._runner.load_state_dict(state)
        if self._padding is not None:
            self._padding.state |= state.get("padding") or {}
        for name, of_mean in state.get("means", {}).items():
            self._means[name].runner.load_state_dict(of_mean)

    def _reducer_for_job(self) -> Reducer | None:
        if self._distributed:
            require_joined()
        if self._distributed is False or rank_count() == 1:
            return None
        if self._reducer is None:
            take_first_ranks([*self.algorithm.parameters(), *self.algorithm.buffers()])
            self._reducer = Reducer()
        return self._reducer

    @torch.no_grad()
    def _apply(self, totals: Totals, count: int, masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sums: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for (kind, name), summed in totals.items():
            sums[kind][name] = summed
        gradients = masked(sums["gradient"], masks)
        _accumulate([(self._trainable["gradient", n], g) for n, g in gradients.items()], count)
        state = [*sums["buffer"].values(), *sums["loss"].values(), *sums["shared"].values()]
        if self.algorithm.training and state:
            is_finite = torch.stack([summed.isfinite().all() for summed in state]).all()
            if self._balance is not None and is_finite:
                losses = {name: summed / count for name, summed in sums["loss"].items()}
                norms = {name: summed.norm() / count for name, summed in sums["shared"].items()}
                self._balance.update(losses, norms)
            for name, summed in sums["buffer"].items():
                buffer = self.algorithm.get_buffer(name)
                new = buffer + summed // count if _is_counter(buffer) else summed / count
                buffer.copy_(torch.where(is_finite, new, buffer))
        return {name: summed / count for name, summed in sums["metric"].items()}

    def _one_task(self, task: Task) -> Results:
        first_node, data = next_node_number(), data_gradient_names(task)
        driver = current_scope().driver
        with driven_by(replace(driver, recompute=True) if self._recompute else driver):
            outcome = self.algorithm.objective(with_real_rows(task))
        kinds = {"buffer": {n: self._summable(n, new) for n, new in outcome.buffers.items()}}
        if self._balance is None:
            objective = total(outcome.losses)
        else:
            objective = self._balance.weighted_sum(outcome.losses)
            kinds |= {"loss": outcome.losses, "shared": self._shared_gradients(outcome.losses)}
        inputs: Totals = self._trainable | data
        others, is_older = self._outside.find(objective, inputs.values(), task, first_node)
        inputs.update(zip(map(WeakTensorKey, others), others, strict=True))
        if not inputs:
            raise GradientError("Every parameter is frozen. Unfreeze at least one.")
        if not objective.requires_grad:
            raise GradientError(
                "The objective has no graph: it was detached, or computed under no_grad."
            )
        with explaining_autograd_errors():
            found = torch.autograd.grad(
                objective, [*inputs.values()], None, is_older, allow_unused=True
            )
        summed: Totals = {
            (kind, n): value.detach() for kind, named in kinds.items() for n, value in named.items()
        }
        summed |= {
            key: g.to_dense() if g.is_sparse else g
            for key, g in zip(inputs, found, strict=True)
            if g is not None
        }
        listed: Totals = {name: as_metric(value) for name, value in outcome.metrics.items()}
        for name, tensor in data.items():
            listed[name] = summed.pop(name) if name in summed else torch.zeros_like(tensor)
        return Results(summed=summed, listed=listed)

    def _summable(self, name: str, new: Tensor) -> Tensor:
        """A buffer's new value, or a counter's increment, which stays exact in a sum of floats."""
        buffer = self.algorithm.get_buffer(name)
        return new.long() - buffer.long() if _is_counter(buffer) else new

    def _shared_gradients(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        model, shared = self.algorithm.model, self._shared
        found = {
            n: shared_gradients(n, loss, [model.get_parameter(shared)])[0]
            for n, loss in losses.items()
        }
        return {name: masked({shared: g}, masks_of(model))[shared] for name, g in found.items()}


def _require_plain_algorithm(algorithm: object) -> None:
    parts = algorithm.modules() if isinstance(algorithm, torch.nn.Module) else ()
    if any(isinstance(part, DistributedDataParallel) for part in parts):
        raise InputError(
            "DistributedDataParallel would never synchronise these gradients, since they do not "
            "come from backward(). Remove it, and run MetaGradient or "
            "Trainer under torchrun."
        )
    if not isinstance(algorithm, Algorithm):
        raise InputError(
            f"MetaGradient takes an Algorithm, not a {type(algorithm).__name__}. "
            "Wrap a model first: MetaGradient(MAML(model, loss=...))."
        )


def _shared_name(model: torch.nn.Module, name: str | None) -> str:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [name for name, parameter in trainable.items() if parameter.ndim >= 2]
    name = next(iter(matrices[-2:]), None) if name is None else name
    require_choice("shared", name, trainable)
    return str(name)


def _is_counter(buffer: Tensor) -> bool:
    return not (buffer.is_floating_point() or buffer.is_complex())


def _accumulate(sums: Sequence[tuple[Tensor, Tensor]], count: int) -> None:
    """Add each sum's mean to its tensor's gradient."""
    means = torch._foreach_div([summed for _, summed in sums], count) if sums else ()
    for (tensor, _), mean in zip(sums, means, strict=True):
        if tensor.grad is not None:
            tensor.grad.detach().add_(mean)
        elif mean.stride() == tensor.stride():
            tensor.grad = mean
        else:  # fused optimizers need the parameter's own strides
            tensor.grad = torch.empty_like(tensor).copy_(mean)


class TaskMean:
    """Averages a function over tasks and ranks. ``options`` go to ``Runner``.

    Attributes:
        function: ``function(task, *arguments)`` returns tensors by name.
    """

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        self.function: Callable[..., Mapping[str, Tensor]] | None = None
        self.runner = Runner(self._one_task, module, quiet=True, **options)
        self._module, self._reducer = module, Reducer()

    def __call__(self, tasks: Tasks, arguments: object, *, over_ranks: bool) -> dict[str, Tensor]:
        totals: Totals = {}
        if isinstance(tasks, Task) or tasks:
            count = len(tasks) if isinstance(tasks, Sequence) else batch_size(tasks)
            with torch.enable_grad():
                totals = self.runner(_carrying(tasks, arguments, count)).summed
            totals[_TASKS] = torch.tensor(count)
        if over_ranks:
            totals = self._reducer.sum_over_ranks(totals, real_parameter(self._module))
        count = int(totals.pop(_TASKS))
        return {name: summed / count for name, summed in totals.items()}

    def _one_task(self, task: Task) -> Results:
        assert self.function is not None
        extras, arguments = task.extras
        found = self.function(replace(task, extras=extras), *arguments)
        return Results(summed={name: value.detach() for name, value in found.items()}, listed={})


def _carrying(tasks: Tasks, arguments: object, count: int) -> Tasks:
    """The arguments travel in each task, which makes them inputs of a traced graph."""
    if not isinstance(tasks, Task):
        return [replace(task, extras=(task.extras, arguments)) for task in tasks]
    for_each = map_tensors(lambda tensor: tensor.expand(count, *tensor.shape), arguments)
    return replace(tasks, extras=(tasks.extras, for_each))
