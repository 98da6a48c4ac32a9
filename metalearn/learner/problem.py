"""``Problem``: a model with its loss, its normalisation and its head, to run on given weights."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import Explained
from metalearn.core.modes import NOTHING, Args, without_function_modes
from metalearn.core.reach import Reach
from metalearn.core.scope import current_scope
from metalearn.core.targets import Classes, Target, target_of
from metalearn.core.task import PaddedTask, Task
from metalearn.core.trees import Batch, Weights, layout_of
from metalearn.learner.bound_model import BoundModel
from metalearn.learner.losses import (
    Loss,
    LossCalls,
    Objective,
    Outcome,
    named_losses,
    scores_in,
    total,
)
from metalearn.learner.normalization import bind_with_norm
from metalearn.nn.audit import Calls, Watcher, ambiguous_weights, refers_to_model
from metalearn.nn.binding import FORWARD_HOOKS, bind
from metalearn.nn.head import Head
from metalearn.nn.module import call_model
from metalearn.nn.trunk import Embedded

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

    def predict(self, weights: Mapping[str, Tensor], x: Batch) -> object:
        if isinstance(x, Embedded):
            with x.trunk.skipped(self.model, x.features) as placeholder:
                return self.predict(weights, placeholder)
        binding = bind_with_norm(self.model, weights, self.norm)
        output = binding.call(lambda model: call_model(model, x))
        _note_writes(binding)
        return output

    def score(
        self, weights: Mapping[str, Tensor], x: Batch, y: Any, *, with_metrics: bool = True
    ) -> Outcome:
        """Call the loss or the objective, and report the target's metrics."""
        if isinstance(x, Embedded):
            with x.trunk.skipped(self.model, x.features) as placeholder:
                return self.score(weights, placeholder, y, with_metrics=with_metrics)
        binding, calls = bind_with_norm(self.model, weights, self.norm), LossCalls()
        function: Any = self.objective if self.loss is None else self.loss
        task, scores = current_scope().task, None
        is_real = task.real_rows_of(y) if isinstance(task, PaddedTask) else None
        with without_function_modes():
            target = target_of(y, None if task is None else task.ways)
            audited = self._audited_calls(binding, function, y)
        if is_audited := audited.is_due():
            audited.finding = refers_to_model(Reach(others=[function]), binding.modules)
        reads_model = audited.finding  # the loss refers to the original, as through a closure

        def after_call(args: Args, output: object) -> None:
            nonlocal scores
            if reads_model:  # forward may have left a penalty in an attribute, for the loss
                binding.copy_back(bound)
            if args and args[0] is x:
                scores = scores_in(output)
                with without_function_modes():
                    if count := self._scored_outputs(target, scores, y, binding.weights):
                        calls.columns[scores.shape, y.shape] = count
                        scores = scores[:, :count]

        with self._watcher(binding, y) if is_audited else NOTHING as watcher:
            if self.loss is not None:
                with binding as bound:
                    output = binding.result(call_model(bound, x))
                after_call((x,), output)
                if isinstance(scores, Tensor):
                    target.check_outputs(scores)
                if watcher:
                    watcher.targets = y
                with calls.around(function, is_real):
                    result = function(output, y)
            else:
                if reads_model:
                    _share_hooks(binding)
                binding.stand_ins = calls.stand_ins()
                with binding as bound:
                    model = BoundModel(binding, bound, self.norm, after_call)
                    result = binding.result(function(model, x, y, _extras_of(task)))
        audited.count += 1
        _note_writes(binding)
        with without_function_modes():
            losses = named_losses(result)
            if not with_metrics:
                return Outcome(losses=losses, metrics={})
            metrics = {f"loss/{name}": value for name, value in losses.items() if len(losses) > 1}
            metrics |= {"loss": total(losses), **target.metrics(scores, y, calls.seen, is_real)}
            return Outcome(losses=losses, metrics={n: m.detach() for n, m in metrics.items()})

    def _audited_calls(self, binding: Binding, function: object, y: Batch) -> Calls:
        """The count of the calls that are like this one in all that the audit looks at."""
        form = (y.shape[1:], y.numel() > 1) if isinstance(y, Tensor) else layout_of(y, skip=1)
        fast = sum([w.requires_grad and type(w) is Tensor for w in binding.weights.values()])
        kind = id(function), self.model.training, fast, self.head is None, form
        return binding.audit.calls(self.identity, *kind)

    @contextmanager
    def _watcher(self, binding: Binding, y: Batch) -> Iterator[Watcher]:
        # A detached fast weight may be the starting weight itself, which the loss is free to read.
        fast = {i: n for i, n in binding.displaced().items() if binding.weights[n].requires_grad}
        watcher = Watcher(fast, binding.audit.held_tensors, None if self.objective is None else y)
        with NOTHING if self.head is None else self.head.confirming(self.model), watcher:
            yield watcher

    def _scored_outputs(self, target: Target, scores: Any, y: Batch, weights: Weights) -> int:
        """The number of outputs that count, if the model's own head has more, or else 0."""
        if not (isinstance(scores, Tensor) and (count := target.count_scored_outputs(scores, y))):
            return 0
        if any(weights[name].shape != own.shape for name, own in self.model.named_parameters()):
            return 0  # the algorithm has made a head for a purpose of its own
        scope = current_scope()
        known = (y, *(() if scope.task is None else (scope.task.support_y, scope.task.query_y)))
        labels = torch.cat([each for each in known if Classes.has_one_label_each(each)])
        # Labels of ``ways`` or more are the ids of a whole data set, so every output counts.
        # A trace cannot read the labels. With such ids its loss fails, and the loop takes over.
        return count if scope.driver.is_traced or labels.max() < count else 0


def _extras_of(task: Task | None) -> object:
    if task is not None and (not isinstance(task.extras, dict) or task.extras):
        return task.extras
    return Explained(
        "The objective reads extras[{!r}], but no extras were given. Put them in the Task, or pass "
        "extras= to adapt, loss, score or Predictor.from_run."
    )


def _share_hooks(binding: Binding) -> None:
    """An objective that refers to the original model may add hooks to it, as ``capture`` does."""
    if binding.in_place:
        raise ambiguous_weights("can read")
    for path, part in binding.modules.items():
        binding.changes[path] |= {name: vars(part)[name] for name in FORWARD_HOOKS}


def _note_writes(binding: Binding) -> None:
    """A bound model writes only to copies of its buffers, as spectral norm does at each pass.

    So that they advance once for each outer step, the running objective keeps the first new value
    of each, which is that of the pass at the starting weights.
    """
    if (writes := current_scope().writes) is not None:
        for buffer, new in binding.written.items():
            writes.setdefault(buffer, new.detach())
