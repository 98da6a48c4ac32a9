"""Means over tasks, and their intervals."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError

#: By metric, a row for each task and a column for each step; ``GROUP`` has no columns.
Scores: TypeAlias = dict[str, Tensor]
GROUP = "(group)"
_OTHER_KEYS = ("tasks", "groups", "transductive", "named_losses")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A mean over tasks.

    Attributes:
        mean: After the last inner step.
        ci95: The half-width of its 95% interval; ``None`` for a single task.
        by_step: The mean after 0, 1, 2, ... inner steps.
    """

    mean: float
    ci95: float | None
    by_step: list[float]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What ``evaluate`` and ``Trainer.fit`` return: the scores on the tasks' query sets.

    Attributes:
        tasks: How many tasks were scored.
        groups: For a table, how many of its held-out groups these were drawn from. Means and
            intervals are then over those.
        transductive: Whether a task's queries were normalised together.
        loss: The same as ``metrics["loss"]``.
        accuracy: The same as ``metrics["accuracy"]``, or ``None`` without classes.
        named_losses: Each loss by name, if the objective names several.
        metrics: Every metric of the algorithm, by name.
        per_task: For each metric, a tensor of shape (tasks, inner steps + 1).
    """

    tasks: int
    groups: int | None = None
    transductive: bool
    loss: Estimate
    accuracy: Estimate | None = None
    named_losses: dict[str, Estimate] | None = None
    metrics: dict[str, Estimate] = field(default_factory=dict)
    per_task: dict[str, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, as ``results.json`` holds them. Each metric is under its own name."""
        fields = asdict(replace(self, metrics={}, per_task={}))
        others = {name: asdict(estimate) for name, estimate in self._other_metrics().items()}
        return {name: value for name, value in fields.items() if value not in (None, {})} | others

    def _other_metrics(self) -> dict[str, Estimate]:
        names = [n for n in self.metrics if n != "accuracy" and n.partition("/")[0] != "loss"]
        return {name: self.metrics[name] for name in names}

    def __str__(self) -> str:
        def phrase(name: str, estimate: Estimate, form: str) -> str:
            interval = "" if estimate.ci95 is None else f" +/- {estimate.ci95:{form}}"
            before = f" ({estimate.by_step[0]:{form}} at inner step 0)"
            return f"{name} {estimate.mean:{form}}{interval}{before * (len(estimate.by_step) > 1)}"

        parts = [phrase("accuracy", self.accuracy, ".2%")] if self.accuracy else []
        if "return" not in self.metrics:  # the loss is then minus the return
            parts.append(phrase("loss", self.loss, ".3f"))
        parts += [phrase(name, found, ".4g") for name, found in self._other_metrics().items()]
        parts.append(f"{self.tasks} tasks" + f" from {self.groups} groups" * bool(self.groups))
        return ", ".join([*parts, "transductive"] if self.transductive else parts)


def joined(parts: list[Scores]) -> Scores:
    """The rows of all parts. A metric that only some tasks report is left out."""
    names = [name for name in parts[0] if all(name in part for part in parts)] if parts else []
    return {name: torch.cat([part[name] for part in parts]) for name in names}


def summarised(scores: Scores, *, transductive: bool) -> Evaluation:
    groups, per_task = scores.get(GROUP), {n: rows for n, rows in scores.items() if n != GROUP}
    if taken := [name for name in _OTHER_KEYS if name in per_task]:
        raise InputError(f"results.json has a key {taken[0]!r} of its own. Rename that metric.")
    estimates = {name: estimate(rows, groups) for name, rows in per_task.items()}
    named = {n.removeprefix("loss/"): e for n, e in estimates.items() if n.startswith("loss/")}
    return Evaluation(
        tasks=len(scores["loss"]),
        groups=None if groups is None else len(groups.unique()),
        transductive=transductive,
        loss=estimates["loss"],
        accuracy=estimates.get("accuracy"),
        named_losses=named or None,
        metrics=estimates,
        per_task=per_task,
    )


def estimate(rows: Tensor, groups: Tensor | None) -> Estimate:
    """Tasks from one group are not independent, so the mean and the interval are over groups."""
    if groups is not None:
        _, places, sizes = groups.unique(return_inverse=True, return_counts=True)
        rows = rows.new_zeros(len(sizes), rows.shape[1]).index_add(0, places, rows) / sizes[:, None]
    by_step, count = rows.mean(0).tolist(), len(rows)
    if count < 2:
        return Estimate(mean=by_step[-1], ci95=None, by_step=by_step)
    factor = 1.96 if groups is None else student_t(count - 1)
    ci95 = factor * rows[:, -1].std().item() / math.sqrt(count)
    return Estimate(mean=by_step[-1], ci95=ci95, by_step=by_step)


def student_t(freedom: int) -> float:
    """The 97.5% quantile. For t = sqrt(freedom) tan(a), a's density is cos(a)^(freedom - 1)."""
    edges = torch.linspace(0, math.pi / 2, 100_001, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(edges.cos() ** (freedom - 1), edges)
    return math.sqrt(freedom) * math.tan(edges[torch.searchsorted(mass, 0.95 * mass[-1]) + 1])
