"""MAML++ (Antoniou, Edwards and Storkey, 2019; arXiv:1810.09502).

Its fifth part, the cosine schedule, belongs to the outer optimizer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from metalearn import GradientBased, Outcome, SupportSet, Task
from metalearn.inner import UpdateRule

Weights: TypeAlias = dict[str, Tensor]

_LEAST_EARLY_SHARE = 0.03


class MAMLPlusPlus(GradientBased):
    """MAML with a loss after every step, and learnt rates and batch norm for each step.

    Steps beyond the trained number reuse the rates and the batch norm of the last one. Each phase
    of the run is compiled separately.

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
    unsupported_arguments: ClassVar[Mapping[str, str]] = {
        "first_order": "first_order_until decides that"
    }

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
        self.require_arguments("positive count", steps=steps)
        self.require_arguments(
            "share", multi_step_until=multi_step_until, first_order_until=first_order_until
        )
        self.require_arguments("flag", rates_by_step=rates_by_step, norm_by_step=norm_by_step)
        self._norm_by_step = norm_by_step
        super().__init__(model, steps=steps, **options)
        self._rows, self._until = steps, (multi_step_until, first_order_until)
        self._is_multi_step, self._early_weight = multi_step_until > 0, 1 / steps
        adapting = self.adapting_parameters() if rates_by_step else {}
        self.rate_offsets = self.make_weight_table(
            {name: weight.real.new_zeros(steps) for name, weight in adapting.items()}
        )
        by_step, parameters = self._kept_by_step(), dict(model.named_parameters())
        affine = {n: p for n, p in parameters.items() if n in by_step and p.requires_grad}
        self.norm_offsets = self.make_weight_table(
            {name: weight.new_zeros(steps + 1, len(weight)) for name, weight in affine.items()}
        )
        buffers = dict(model.named_buffers()) if self.norm in ("running", "tracked") else {}
        running = {n: b for n, b in buffers.items() if n in by_step and b.is_floating_point()}
        self.statistics = self.make_weight_table(
            {name: torch.stack([buffer] * steps) for name, buffer in running.items()}, learnt=False
        )

    def set_progress(self, step: int, total: int) -> None:
        multi_step_end, first_order_end = (share * total for share in self._until)
        self.first_order, self._is_multi_step = step < first_order_end, step < multi_step_end
        if self._is_multi_step:
            self._early_weight = max(1 - step / multi_step_end, _LEAST_EARLY_SHARE) / self._rows

    def rates(self) -> dict[str, float | Tensor]:
        """With ``rates_by_step``, each holds a rate for every step."""
        rates = super().rates()
        return rates | {n: rates[n] + offset for n, offset in self.rate_offsets.tensors().items()}

    def choose_adapting(self, names: list[str]) -> list[str]:
        by_step = self._kept_by_step()
        return [name for name in names if name not in by_step]

    def starting_weights(self, support: SupportSet) -> Weights:
        return super().starting_weights(support) | self._norms_by_step()[0]

    def make_update_rule(self) -> UpdateRule:
        rates = self.rates()
        learnt = {name: torch.as_tensor(rates[name]) for name in self.rate_offsets.tensors()}
        rules = [self.rule_with_rates(rates | row) for row in _rows_of(learnt, self._rows)]
        return _ByStep(rules, self._norms_by_step()[1:])

    def training_objective(self, task: Task) -> Outcome:
        is_multi_step, tables = self._is_multi_step and self.training, self.statistics.tensors()
        if not (is_multi_step or tables):
            return super().training_objective(task)
        *path, final = self.weights_by_step(task)
        outcome = self.score_queries(final, task)
        seen = [self.updated_statistics(each, task) for each in path[: self._rows] if tables]
        for name, table in tables.items():
            rows = [*(buffers[f"model.{name}"] for buffers in seen), *table[len(seen) :]]
            outcome.buffers[f"statistics.{name.replace('.', '/')}"] = torch.stack(rows)
        if not is_multi_step or len(path) < 2:
            return outcome
        last_weight = 1 - (len(path) - 1) * self._early_weight
        losses = {name: last_weight * loss for name, loss in outcome.losses.items()}
        for weights in path[1:]:
            for name, loss in self.score_queries(weights, task, update=False).losses.items():
                losses[name] = losses[name] + self._early_weight * loss
        return replace(outcome, losses=losses)

    def _kept_by_step(self) -> Weights:
        return self.batch_norm_tensors() if self._norm_by_step else {}

    def _norms_by_step(self) -> list[Weights]:
        """Batch norm's weights and statistics before each step, and after the last."""
        own = self.batch_norm_tensors()
        tables = {name: own[name] + rows for name, rows in self.norm_offsets.tensors().items()}
        for name, rows in self.statistics.tensors().items():  # the last row is the model's own
            tables[name] = torch.cat([rows, own[name].unsqueeze(0)])
        return _rows_of(tables, self._rows + 1)


def _rows_of(tables: Weights, count: int) -> list[Weights]:
    # Copies, since a view would carry its row's number into each step's compiled code.
    rows = {name: [row.clone() for row in table.unbind()] for name, table in tables.items()}
    return [{name: rows[name][place] for name in rows} for place in range(count)]


@dataclass(frozen=True)
class _ByStep:
    """Takes each step by its own rule, and puts the next step's batch norm in place."""

    rules: list[UpdateRule]
    norms: list[Weights]

    def init(self, weights: Weights) -> object:
        return self.rules[0].init(weights)

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        row = min(step, len(self.rules) - 1)
        moved = self.rules[row].update(weights, gradients, state, step)
        return moved | {"weights": moved["weights"] | self.norms[row]}
