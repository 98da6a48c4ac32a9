"""``Target``: everything that depends on the kind of prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor


class LossCall(NamedTuple):
    """The arguments with which a user's loss called ``cross_entropy`` or ``nll_loss``."""

    scores: Tensor
    labels: Tensor
    ignore_index: int
    is_reduced: bool


#: A user's labels or values, one for each example.
Given: TypeAlias = Iterable[object]
#: An example's class, or else all its labels.
Label: TypeAlias = str | Sequence[str]
#: The content of a stored file, as torch or JSON reads it.
Stored: TypeAlias = Mapping[str, Any]
#: A conversion between the model's units and the user's, or a baseline that has been fitted.
Convert: TypeAlias = Callable[[Tensor], Tensor]


class Answers(NamedTuple):
    """What a predictor computed, with a row for each input.

    Attributes:
        outputs: The result of ``Target.decode``.
        lower, upper: The ends of each output's interval.
        novelty: A score that is higher for an input that is like no support example.
        unknown: Whether that score is above the threshold.
    """

    outputs: Tensor
    lower: Tensor | None = None
    upper: Tensor | None = None
    novelty: Tensor | None = None
    unknown: Tensor | None = None


@dataclass(frozen=True)
class Target(ABC):
    """What a task asks a model to predict.

    Attributes:
        ways: The number of classes, where there are classes and their number is known.
        names: The names of those classes, once a support set has been read.
    """

    #: Whether answers are probabilities, which have a calibration and a novelty threshold.
    has_probabilities: ClassVar[bool] = False
    #: Whether answers are amounts, which have intervals and can be drawn as a curve.
    is_continuous: ClassVar[bool] = False
    #: The name of ``comparison_score`` in a run's results.
    comparison_metric: ClassVar[str]
    #: For each kind of input that a baseline may take, the name of the linear one that suits it.
    linear_baselines: ClassVar[Mapping[str, str]]
    #: The penalties of those, among which validation tasks choose.
    penalties: ClassVar[Sequence[float]]

    ways: int | None = None
    names: list[str] | None = field(default=None, compare=False)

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

    @abstractmethod
    def residuals(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The targets minus what the outputs predict, in the shape of the outputs."""

    def in_shared_head(self, y: Tensor, ids: Tensor) -> tuple[Tensor | slice, Tensor]:
        """For a head with a row for each class of a data set: the rows to score, and the targets.

        ``ids`` has the data set's number for each of the task's classes.
        """
        return slice(None), ids[y]

    def require_known_size(self) -> None:  # noqa: B027
        """Refuse to size a new model's head by one task, if other tasks may need a larger one."""

    def count_scored_outputs(self, outputs: Tensor, y: object) -> int | None:
        """If the model has more outputs than this task uses, the number of those that it uses."""
        return None

    def check_outputs(self, outputs: Tensor) -> None:  # noqa: B027
        """Refuse outputs that cannot predict this target."""

    def metrics(
        self, outputs: object, y: object, calls: Sequence[LossCall], is_real: Tensor | None
    ) -> dict[str, Tensor]:
        """What is reported beside the loss.

        Args:
            outputs: The model's outputs, or ``None`` if the objective did not call it on ``x``.
            y: The targets.
            calls: They show which labels the loss ignores, and which axis holds the classes.
            is_real: In a padded task, which rows are examples.
        """
        return {}

    def ranking_metrics(self, outputs: Tensor, y: Tensor, positive: Tensor) -> dict[str, Tensor]:
        """What is also reported for a task whose ``extras`` name a ``positive_label``."""
        return {}

    # Stored runs and predictors.

    def reported(self) -> "Target":
        """The target in whose terms a stored run answers."""
        return self

    def describe(self) -> dict[str, object]:
        """Its entries in a run's ``inputs.json``. ``stored_target`` reads these and a file's."""
        return {"has_classes": self.has_probabilities}

    def to_file(self) -> dict[str, object]:
        """Its entries in a predictor's file."""
        return {"classes": self.names, "temperature": 1.0}

    def to_export(self) -> dict[str, object]:
        """Its entries in an export's metadata."""
        return {"classes": self.names}

    # Predictors.

    def reading_options(self) -> dict[str, str]:
        """The options with which a predictor reads labelled tables, unless the user gives any."""
        return {}

    @abstractmethod
    def read_support(self, y: Given, known: Sequence[str], encode: Convert) -> "Support":
        """From a user's labels or values to the target that they define, and a task's targets.

        Args:
            y: One label or row of values for each example.
            known: The classes that the model was trained with, which come first.
            encode: From the user's units to the model's.
        """

    @abstractmethod
    def are_given(self, y: np.ndarray) -> np.ndarray:
        """For each row of a table, whether its target cells are filled in."""

    @abstractmethod
    def decode(self, outputs: Tensor, to_units: Convert) -> Tensor:
        """From a model's outputs to answers. An export includes this, so it uses only torch."""

    def as_cell(self, label: Label) -> str:
        """One of a prediction's ``labels``, for the column ``prediction``."""
        return str(label)

    @abstractmethod
    def score_answers(self, answers: Answers, y: Given) -> dict[str, object]:
        """How well the answers agree with a user's labels or values, as plain values."""

    # The comparison with baselines.

    @abstractmethod
    def comparison_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The ``comparison_metric`` of a baseline's outputs for a task's queries."""

    @abstractmethod
    def fit_baseline(self, x: Tensor, y: Tensor, penalty: float | None) -> Convert:
        """Fit a linear model with this L2 penalty, or with ``None`` boosted trees.

        The inputs have a row for each example.
        """

    @abstractmethod
    def fit_offset(self, outputs: Tensor, y: Tensor, shrinkage: float) -> Tensor:
        """What to add to the outputs of a model of all tasks to fit one task's support set.

        ``shrinkage`` is the weight, in rows, of the prior that the offset is 0.
        """


#: The target that a user's support set defines, and the set's targets as a task holds them.
Support: TypeAlias = tuple[Target, Tensor]
