"""``Problem``: a model with its loss, its normalisation and its head, to run on given weights."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import GradientError, InputError
from metalearn.core.modes import NOTHING, without_function_modes
from metalearn.core.reach import Reach
from metalearn.core.scope import Scoring, current_scope
from metalearn.core.targets import Classes, Target, target_of
from metalearn.core.task import PaddedTask, Task
from metalearn.core.trees import Batch, Weights, layout_of, tensors_in
from metalearn.core.wording import setting
from metalearn.learner.losses import (
    Loss,
    LossCalls,
    Objective,
    Outcome,
    named_losses,
    scores_in,
    total,
)
from metalearn.learner.normalization import apply_norm, uses_batch_statistics
from metalearn.nn.audit import Watcher, ambiguous_weights, reaches_any
from metalearn.nn.binding import HOOK_TABLES, bind
from metalearn.nn.head import Head
from metalearn.nn.module import arguments_for, call_model
from metalearn.nn.trunk import Embedded
from metalearn.nn.wrappers import Wrapper, unwrapped

Binding: TypeAlias = bind[torch.nn.Module]


class Problem(NamedTuple):
    """What an algorithm adapts. Exactly one of ``loss`` and ``objective`` is set.

    Attributes:
        head: The model's head, once the algorithm has asked for it.
        identity: Stands for the algorithm, in the audit's count of calls.
    """

    model: torch.nn.Module
    norm: str
    loss: Loss | None
    objective: Objective | None
    head: Head | None
    identity: Hashable

    def binding(self, weights: Mapping[str, Tensor]) -> Binding:
        """The model with these weights, and with its batch norm as ``norm`` says."""
        binding = bind(self.model, weights)
        apply_norm(binding, self.norm, weights)
        return binding

    def predict(self, weights: Mapping[str, Tensor], x: Batch) -> object:
        if isinstance(x, Embedded):
            with x.trunk.skipped(self.model, x.features) as placeholder:
                return self.predict(weights, placeholder)
        with (binding := self.binding(weights)) as bound:
            is_audited = binding.audit.is_due(kind := ("predict", len(binding.displaced())))
            with Watcher(binding.audit, binding.displaced()) if is_audited else NOTHING:
                output = call_model(bound, x)
        if is_audited:
            binding.audit.passed(kind)
        self._note_writes(binding, lambda _, model: call_model(model, x))
        return binding.result(output)

    def score(
        self, weights: Mapping[str, Tensor], x: Batch, y: Batch, *, with_metrics: bool = True
    ) -> Outcome:
        """Call the loss or the objective, and report the target's metrics."""
        if isinstance(x, Embedded):
            with x.trunk.skipped(self.model, x.features) as placeholder:
                return self.score(weights, placeholder, y, with_metrics=with_metrics)
        task, binding = current_scope().task, self.binding(weights)
        is_real = task.real_rows_of(y) if isinstance(task, PaddedTask) else None
        with without_function_modes():
            target = target_of(y, None if task is None else task.ways)
            kind, is_audited = self._count_call(binding, y)
        reads_model = self._reads_model(binding)
        calls = LossCalls()
        with self._watchers(binding, y) if is_audited else NOTHING:
            if self.loss is not None:
                with binding as bound:
                    args, kwargs = arguments_for(bound, x)
                    output = binding.result(bound(*args, **kwargs))
                if reads_model:  # forward may have left it a penalty in an attribute
                    binding.copy_back(bound)
                if isinstance(scores := scores_in(output), Tensor):
                    target.check_outputs(scores)
                    calls.cut(scores, y, self._scored_outputs(target, scores, y, weights))
                with calls.around(self.loss, is_real):
                    result = self.loss(output, y)
            else:
                assert self.objective is not None
                binding.stand_ins = calls.stand_ins()

                def on_prediction(scores: Tensor) -> None:
                    calls.cut(scores, y, self._scored_outputs(target, scores, y, weights))
                    if reads_model:
                        binding.copy_back(bound)

                with binding as bound, BoundModel(binding, bound, self, x, on_prediction) as model:
                    result = binding.result(self.objective(model, x, y, _extras_of(task)))
                scores = scores_in(model.prediction)
        if is_audited:
            binding.audit.passed(kind)
        self._note_writes(binding, partial(self._repeat, x, y, task))
        with without_function_modes():
            losses = named_losses(result)
        if not with_metrics:
            return Outcome(losses=losses, metrics={})
        metrics = {f"loss/{name}": value for name, value in losses.items() if len(losses) > 1}
        metrics["loss"] = total(losses)
        with without_function_modes():
            metrics |= target.metrics(calls.scored_part(scores), y, calls.seen, is_real)
            return Outcome(losses=losses, metrics={n: m.detach() for n, m in metrics.items()})

    def _reads_model(self, binding: Binding) -> bool:
        """Whether the loss or the objective refers to the original model, as through a closure."""
        function = self.loss or self.objective
        reads_model = binding.audit.finding(
            ("reach", self.identity, id(function)),
            lambda: reaches_any(Reach(others=[function]), binding.modules),
        )
        if reads_model and self.objective is not None:
            if binding.in_place:
                raise ambiguous_weights("can read")
            for path, part in binding.modules.items():  # it may add hooks there, as capture does
                binding.changes.setdefault(path, {}).update({n: vars(part)[n] for n in HOOK_TABLES})
        return reads_model

    def _count_call(self, binding: Binding, y: Batch) -> tuple[Hashable, bool]:
        """The kind of call that this is, and whether it is audited."""
        form = (y.shape[1:], y.numel() > 1) if isinstance(y, Tensor) else layout_of(y, skip=1)
        fast = len(_displaced_with_graph(binding))
        kind = (
            self.identity,
            id(self.loss or self.objective),
            self.model.training,
            fast,
            self.head is None,
            form,
        )
        return kind, binding.audit.is_due(kind)

    @contextmanager
    def _watchers(self, binding: Binding, y: Batch) -> Iterator[None]:
        watcher = Watcher(binding.audit, _displaced_with_graph(binding), y)
        with NOTHING if self.head is None else self.head.confirming(self.model), watcher:
            yield

    def _scored_outputs(
        self, target: Target, scores: Tensor, y: Batch, weights: Mapping[str, Tensor]
    ) -> int | None:
        """The number of outputs that count, if the model's own head has more than the task."""
        if (count := target.count_scored_outputs(scores, y)) is None:
            return None
        if any(weights[name].shape != own.shape for name, own in self.model.named_parameters()):
            return None  # the algorithm has made a head for a purpose of its own
        scope = current_scope()
        known = (y, *(() if scope.task is None else (scope.task.support_y, scope.task.query_y)))
        labels = torch.cat([each for each in known if Classes.has_one_label_each(each)])
        # Labels beyond the ways number the classes of a whole data set. A trace fails on those.
        return count if scope.driver.is_traced or labels.max() < count else None

    def _repeat(
        self, x: Batch, y: Batch, task: Task | None, binding: Binding, model: torch.nn.Module
    ) -> None:
        if self.objective is None:
            call_model(model, x)
        else:
            with BoundModel(binding, model, self, x, None) as bound:
                self.objective(bound, x, y, _extras_of(task))

    def _note_writes(
        self, binding: Binding, call: Callable[[Binding, torch.nn.Module], object]
    ) -> None:
        """A bound model writes only to copies of its buffers, as spectral norm does at each pass.

        So that they advance once for each outer step, the running objective repeats the first call
        that wrote to each, at the meta-parameters.
        """

        def repeat() -> Weights:
            with (own := self.binding(dict(self.model.named_parameters()))) as model:
                call(own, model)
            return own.written_buffers()

        for name in binding.written_buffers():
            for running in current_scope().running:
                if isinstance(running, Scoring):
                    running.writes.setdefault((self.model, name), repeat)


class BoundModel:
    """The model that an objective is given. Its layers and parameters have the fast weights.

    Attributes:
        weights: The current weights by name, for a penalty on them.
        prediction: What the model last returned for the input ``x``.
    """

    def __init__(
        self,
        binding: Binding,
        bound: torch.nn.Module,
        problem: Problem,
        x: Batch,
        on_prediction: Callable[[Tensor], None] | None,
    ) -> None:
        self._binding, self._bound, self._x, self._on_prediction = binding, bound, x, on_prediction
        self._network: Any = unwrapped(bound)
        self._by_batch = uses_batch_statistics(bound, problem.norm, binding.weights)
        self._contexts = ExitStack()
        self.weights = binding.weights
        self.prediction: object = None

    def __enter__(self) -> "BoundModel":
        if isinstance(self._bound, Wrapper):
            self._contexts.enter_context(self._bound.applied())
        for layer in self._network.modules():
            _refresh_derived_weights(layer)
            if self._by_batch:  # an input that is not a leaf may be the output of the layer before
                hook = layer.register_forward_pre_hook(lambda _, args: self._guard(args, True))
                self._contexts.enter_context(hook)
        return self

    def __exit__(self, *error: object) -> None:
        self._contexts.close()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For ``isinstance(model, MyModel)``."""
        return type(self._network)

    @property
    def start_weights(self) -> Weights:
        """The meta-parameters, as aliases that the audit does not take for a mistake."""
        with without_function_modes():
            return {name: own.view_as(own) for name, own in self._binding.parameters.items()}

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._guard((args, kwargs), False)
        is_one_input = len(args) == 1 and not kwargs
        output = (
            call_model(self._network, args[0]) if is_one_input else self._network(*args, **kwargs)
        )
        if args and args[0] is self._x:
            self.prediction = output
            if self._on_prediction and isinstance(scores := scores_in(output), Tensor):
                self._on_prediction(scores)
        return output

    def __getattr__(self, name: str) -> object:
        return getattr(self._network, name)

    def __getitem__(self, key: object) -> object:
        return self._network[key]

    def __iter__(self) -> Iterator[object]:
        return iter(self._network)

    def __len__(self) -> int:
        return len(self._network)

    def __bool__(self) -> bool:
        return True

    def _guard(self, inputs: object, only_leaves: bool) -> None:
        for tensor in tensors_in(inputs) if self._by_batch else ():
            if tensor.requires_grad and (tensor.is_leaf or not only_leaves):
                self._contexts.enter_context(tensor.register_hook(_refuse_input_gradient))


def _displaced_with_graph(binding: Binding) -> dict[int, str]:
    """A detached fast weight may be the start weight itself, which the loss is free to read."""
    return {
        i: name for i, name in binding.displaced().items() if binding.weights[name].requires_grad
    }


def _refresh_derived_weights(layer: torch.nn.Module) -> None:
    """Weight norm, spectral norm and torch's pruning compute their weight in a hook."""
    for hook in layer._forward_pre_hooks.values():
        if type(hook).__module__.startswith("torch.nn.utils"):
            was_training, layer.training = layer.training, False  # for no power iteration
            hook(layer, ())
            layer.training = was_training


def _refuse_input_gradient(gradient: Tensor) -> NoReturn:
    raise GradientError(
        "The objective differentiates the model by its input, but batch statistics couple the "
        "points, so the result is not each point's own derivative. Use a layer norm, no norm, or "
        f"{setting('model.norm', 'frozen')}."
    )


class MissingExtra(InputError, KeyError):
    """An objective reads ``extras``, and none were given."""

    __str__ = BaseException.__str__  # KeyError's own would put the message in quotes


class _NoExtras(dict[str, object]):
    def __missing__(self, name: str) -> NoReturn:
        raise MissingExtra(
            f"The objective reads extras[{name!r}], but no extras were given. Put them in the "
            "Task, or pass extras= to adapt, loss, score or Predictor.from_run."
        )


def _extras_of(task: Task | None) -> object:
    is_empty = task is None or (isinstance(task.extras, dict) and not task.extras)
    return _NoExtras() if task is None or is_empty else task.extras
