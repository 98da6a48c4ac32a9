"""Pruning and loss balancing, as a training run schedules, logs and stores them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from metalearn.control.gradnorm import GradNorm
from metalearn.control.pruning import Pruner
from metalearn.core.errors import InputError, require_count, require_share


@dataclass
class Controls:
    pruner: Pruner | None
    prune_at: Mapping[int, float]
    balance: GradNorm | None
    steps: int
    loss_names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.prune_at and self.pruner is None:
            raise InputError("prune_at needs a pruner. Pass pruner=Pruner(algorithm, optimizer).")
        for step, sparsity in self.prune_at.items():
            require_count("A step of prune_at", step, minimum=0)
            require_share("A sparsity of prune_at", sparsity)
            if step > self.steps:
                raise InputError(
                    f"Pruning is planned for step {step}, but the run has {self.steps} steps. End "
                    "the pruning sooner, or train for longer."
                )
        planned = [self.prune_at[step] for step in sorted(self.prune_at)]
        if planned != sorted(planned):
            raise InputError(f"Pruned entries stay pruned, so sparsity cannot fall: {planned}.")

    def prune_after(self, step: int) -> bool:
        """Return whether anything was due."""
        if self.pruner is None or step not in self.prune_at:
            return False
        self.pruner.prune(self.prune_at[step])
        return True

    def scalars(self) -> dict[str, float]:
        scalars = {} if self.pruner is None else {"pruning/sparsity": self.pruner.sparsity}
        if self.balance is not None:
            weights = zip(self.loss_names, self.balance.weights.tolist(), strict=True)
            scalars |= {f"loss_weight/{name}": weight for name, weight in weights}
        return scalars

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != self._parts().keys():
            raise InputError(
                f"The run was started with {' and '.join(state) or 'no pruner and no balance'}. Go "
                "on with the same, or start a new run from its weights."
            )
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Pruner | GradNorm]:
        parts = {"pruner": self.pruner, "balance": self.balance}
        return {name: part for name, part in parts.items() if part is not None}
