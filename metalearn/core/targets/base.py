"""``Target``: everything that depends on the kind of prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class LossCall(NamedTuple):
    """The arguments with which a user's loss called ``cross_entropy`` or ``nll_loss``."""

    scores: Tensor
    labels: Tensor
    ignore_index: int
    is_reduced: bool


@dataclass(frozen=True)
class Target(ABC):
    """What a task asks a model to predict.

    Attributes:
        ways: The number of classes, where there are classes and their number is known.
    """

    ways: int | None = None

    @staticmethod
    @abstractmethod
    def accepts(y: object, ways: int | None) -> bool:
        """Whether ``y`` holds targets of this kind."""

    @abstractmethod
    def count_outputs(self, y: Tensor) -> int:
        """The number of outputs that a head needs for one task's targets."""

    @abstractmethod
    def as_matrix(self, y: Tensor) -> Tensor:
        """The targets with a row for each example and a column for each output."""

    @staticmethod
    @abstractmethod
    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        """The loss that is used if the user names none."""

    def count_scored_outputs(self, outputs: Tensor, y: object) -> int | None:
        """If the model has more outputs than this task uses, the number of those that it uses."""
        return None

    def check_outputs(self, outputs: Tensor) -> None:  # noqa: B027
        """Refuse outputs that cannot predict this target."""

    def metrics(
        self,
        outputs: object,
        y: object,
        loss_calls: Sequence[LossCall] = (),
        is_real: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """What is reported beside the loss.

        Args:
            outputs: The model's outputs, or ``None`` if the objective did not call it on ``x``.
            y: The targets.
            loss_calls: They show which labels the loss ignores, and which axis holds the classes.
            is_real: In a padded task, which rows are examples.
        """
        return {}
