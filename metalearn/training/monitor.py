"""The validation metric that chooses the best checkpoint."""

import re
from dataclasses import dataclass

from metalearn.core.errors import InputError, require_choice
from metalearn.evaluation.estimates import Evaluation

_WORDS = {
    "max": "accuracy acc auc auprc auroc f1 precision recall r2 return reward iou dice psnr ssim",
    "min": "loss error err mae mse rmse mape smape nll ece brier perplexity distance l1 l2",
}


@dataclass(frozen=True)
class Monitor:
    """A metric's name, and whether its ``"min"`` or its ``"max"`` is best."""

    name: str
    mode: str

    @staticmethod
    def choose(name: str | None, mode: str | None, example: Evaluation) -> "Monitor":
        """Fill in what the user left open. ``example`` shows which metrics there are."""
        if name is None:
            name = "accuracy" if "accuracy" in example.metrics else "loss"
        require_choice("monitor", name, example.metrics)
        words = {"loss"} if name.startswith("loss/") else set(re.split(r"[^a-z0-9]", name.lower()))
        modes = [mode] if mode else [m for m, known in _WORDS.items() if words & set(known.split())]
        if len(modes) != 1 or (not mode and words & {"neg", "negative"}):
            raise InputError(
                f"monitor_mode must be 'min' or 'max', because the name {name!r} does not say "
                "whether lower or higher is better.",
                argument="monitor_mode",
            )
        return Monitor(name, modes[0])

    def score(self, evaluation: Evaluation) -> float:
        """The metric, with its sign turned so that higher is better."""
        require_choice("monitor", self.name, evaluation.metrics)
        return self.signed(evaluation.metrics[self.name].mean)

    def signed(self, value: float) -> float:
        """Turn a value of the metric into a score, or a score back into that value."""
        return value if self.mode == "max" else -value
