"""MAML++ (Antoniou, Edwards and Storkey, 2019; arXiv:1810.09502).

Its fifth part, the cosine schedule, belongs to the outer optimizer.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from metalearn.core.errors import require_count, require_flag, require_share
from metalearn.core.task import Task
from metalearn.core.weights import Weights
from metalearn.inner import UpdateRule
from metalearn.inner.context import watching_steps
from metalearn.inner.rules import Rate
from metalearn.learner.algorithm import with_statistics
from metalearn.learner.gradient_based import Descent, refuse_options
from metalearn.learner.normalization import UPDATING
from metalearn.learner.outcome import Outcome
from metalearn.learner.weight_tables import ByName
from metalearn.nn.batch_norm import batch_norms

_LEAST_EARLY_SHARE = 0.03


class MAMLPlusPlus(Descent):
    """MAML made stable. Steps beyond the trained ones use the tables' last rows.

    Args:
        multi_step_until: For this share of the run, the query loss after every step counts, with
            weights that move from equal to the last step. 0 turns that off.
        first_order_until: For this share of the run, the meta-gradient is first order. It takes
            effect through ``set_progress``.
        rates_by_step: Learn a rate for each tensor and step.
        norm_by_step: Learn batch norm's scale and shift for each step, and do not adapt them. With
            running statistics, each step has its own of those too.
    """

    scheduled = ("lr", "_early_weight")

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        steps: int = 5,
        multi_step_until: float = 0.1,
        first_order_until: float = 1 / 3,
        rates_by_step: bool = True,
        norm_by_step: bool = True,
        **options: Any,
    ) -> None:
        refuse_options("MAML++", options, "first_order", because="has first_order_until")
        require_count("steps", steps)
        require_share("multi_step_until", multi_step_until)
        require_share("first_order_until", first_order_until)
        require_flag("rates_by_step", rates_by_step)
        require_flag("norm_by_step", norm_by_step)
        self._by_step = tuple(batch_norms(model)) if norm_by_step else ()
        super().__init__(model, steps=steps, **options)
        self._rows, self._until = steps, (multi_step_until, first_order_until)
        self._is_multi_step, self._early_weight = multi_step_until > 0, 1 / steps
        adapting = self._adapting() if rates_by_step else {}
        self.rate_offsets = ByName({name: w.new_zeros(steps) for name, w in adapting.items()})
        affine = self._in_norms({n: p for n, p in model.named_parameters() if p.requires_grad})
        self.norm_offsets = ByName({n: w.new_zeros(steps + 1, len(w)) for n, w in affine.items()})
        running = self._in_norms(dict(model.named_buffers())) if self.norm in UPDATING else {}
        self.statistics = ByName(
            {n: torch.stack([b] * steps) for n, b in running.items() if b.is_floating_point()},
            learnt=False,
        )

    def set_progress(self, step: int, total: int) -> None:
        multi_step_end, first_order_end = (share * total for share in self._until)
        self.first_order, self._is_multi_step = step < first_order_end, step < multi_step_end
        if self._is_multi_step:
            self._early_weight = max(1 - step / multi_step_end, _LEAST_EARLY_SHARE) / self._rows

    def rates(self) -> dict[str, Rate]:
        """With ``rates_by_step``, each holds a rate for every step."""
        rates = super().rates()
        return rates | {n: rates[n] + offset for n, offset in self.rate_offsets.tensors().items()}

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        rates, own = self.rates(), dict(self.model.named_parameters())
        tables = {name: own[name] + rows for name, rows in self.norm_offsets.tensors().items()}
        for name, rows in self.statistics.tensors().items():  # the last row is the model's own
            tables[name] = torch.cat([rows, self.model.get_buffer(name).unsqueeze(0)])
        learnt = {name: torch.as_tensor(rates[name]) for name in self.rate_offsets.tensors()}
        norms = _rows_of(tables, self._rows + 1)
        rules = [self._rule(rates | row) for row in _rows_of(learnt, self._rows)]
        return self._descend(x, y, steps, start=norms[0], rule=_ByStep(rules, norms[1:]))

    def objective(self, task: Task) -> Outcome:
        path: list[Weights] = []
        with watching_steps(path.append):
            outcome = super().objective(task)
        for step, weights in enumerate(path[: self._rows] if self.statistics.tensors() else ()):
            self._update_row(outcome.buffers, step, self._running_statistics(weights, task))
        if not (self._is_multi_step and self.training) or len(path) < 2:
            return outcome
        last_weight = 1 - (len(path) - 1) * self._early_weight
        losses = {name: last_weight * loss for name, loss in outcome.losses.items()}
        for weights in path[1:]:
            weights = with_statistics(self, weights, task.support_x, task.support_y)
            for name, loss in self.score(weights, task.query_x, task.query_y).losses.items():
                losses[name] = losses[name] + self._early_weight * loss
        return replace(outcome, losses=losses)

    def _choose(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not self._in_norm(name)]

    def _in_norm(self, name: str) -> bool:
        return name.removesuffix(name.rpartition(".")[2]) in self._by_step

    def _in_norms(self, tensors: Weights) -> Weights:
        return {name: tensor for name, tensor in tensors.items() if self._in_norm(name)}

    def _update_row(self, buffers: Weights, step: int, updated: Weights) -> None:
        for name, table in self.statistics.tensors().items():
            key = f"statistics.{name.replace('.', '/')}"
            rows = list(buffers.get(key, table))
            rows[step] = updated[f"model.{name}"]
            buffers[key] = torch.stack(rows)


def _rows_of(tables: Weights, count: int) -> list[Weights]:
    # Copies, since a view would carry its row's number into each step's compiled code.
    rows = {name: [row.clone() for row in table.unbind()] for name, table in tables.items()}
    return [{name: rows[name][place] for name in rows} for place in range(count)]


@dataclass(frozen=True)
class _ByStep:
    """Takes each step by its own rule, and puts the next step's batch norm in place."""

    rules: list[UpdateRule]
    norms: list[Weights]

    def init(self, weights: Weights) -> Any:
        return self.rules[0].init(weights)

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        row = min(step, len(self.rules) - 1)
        moved = self.rules[row].update(weights, gradients, state, step)
        return moved | {"weights": moved["weights"] | self.norms[row]}
