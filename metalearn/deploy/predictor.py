"""``Predictor``: an adapted model that takes a user's files and answers in their terms."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from metalearn.core.devices import device_named
from metalearn.core.errors import InputError, listing
from metalearn.core.files import write_tensors
from metalearn.core.introspection import repr_of
from metalearn.core.targets import Categories
from metalearn.core.wording import worded
from metalearn.deploy.calibration import novelty_threshold
from metalearn.deploy.exporting import EXPORT_FORMAT, ByTask, export_network
from metalearn.deploy.making import (
    Content,
    adapted_algorithm,
    adapted_backbone,
    adapted_run,
    checked_options,
    maker,
    read_predictor,
)
from metalearn.deploy.series import AdaptedSeries
from metalearn.deploy.support import Options, Request
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import is_on, real_parameter
from metalearn.models.pretrained import Pretrained
from metalearn.tasks import TaskSource

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """What ``Predictor.predict`` returns. A field that does not apply is ``None``.

    Attributes:
        labels: The likeliest class of each input. With several labels, a list of those whose
            probability reaches their threshold.
        probabilities: A tensor of shape (inputs, classes).
        values: In regression, a tensor of shape (inputs, targets), in the user's units.
        novelty: For each input, a score that is higher if it is like no class.
        unknown: Whether that score is above the threshold.
        lower: The lower end of each value's interval.
        upper: The upper end.
    """

    labels: list[str] | list[list[str]] | None = None
    probabilities: Tensor | None = None
    values: Tensor | None = None
    novelty: Tensor | None = None
    unknown: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None


class Predictor:
    """A model that is adapted to one support set, with its preprocessing and class names.

    Make one with ``from_backbone``, ``from_run``, ``from_algorithm`` or ``load``. Its answer for an
    input does not depend on the other inputs, and threads may share it.

    Args:
        content: What the predictor knows. The class methods supply it.

    Attributes:
        classes: The names of the probabilities' columns; ``None`` in regression.
        tasks: The names of a table's tasks that it was adapted to, if there were several, or
            of the series that it forecasts.
        input_format: The ``InputFormat`` that reads its inputs.

    Examples:
        >>> import metalearn as ml
        >>> maml = ml.MAML(ml.models.MLP(1, 1), loss=torch.nn.functional.mse_loss)
        >>> sinusoids, x = ml.tasks.Sinusoids(), torch.linspace(-5, 5, 10).unsqueeze(1)
        >>> predictor = Predictor.from_algorithm(maml, sinusoids, (x, x.sin()))
        >>> predictor.predict(x[:3]).values.shape
        torch.Size([3, 1])
    """

    def __init__(self, content: Content) -> None:
        self._content, self.input_format, self.tasks = content, content.inputs, content.tasks
        self.target, self.classes = content.target, content.target.names

    def __repr__(self) -> str:
        model = self._content.model
        name = model.name if isinstance(model, Pretrained) else type(model).__name__
        return repr_of(
            self, model=name, classes=self.classes, tasks=self.tasks, input_format=self.input_format
        )

    @classmethod
    def from_backbone(
        cls,
        name: str | Path,
        support: object,
        *,
        length: int | None = None,
        device: str = "cpu",
        **table_options: str | None,
    ) -> Self:
        """Fit a ridge head on a pretrained model's features, with no training run.

        Args:
            name: A model of images, sounds or texts, as for ``models.Pretrained``.
            support: A folder of class folders, a table of texts, or a dict from class to images,
                sounds or texts.
            length: Longer texts are truncated to this many tokens. By default, to the
                model's own length.
            device: Where the model runs, now and in the predictor.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read a table, if its
                file leaves that unclear. ``text_column`` and ``label_column`` name the columns of
                texts. ``label_separator`` joins several labels in a cell.
        """
        return cls(adapted_backbone(str(name), Request(support, table_options), length, device))

    @classmethod
    def from_run(
        cls,
        run: str | Path,
        support: object,
        *,
        steps: int | None = None,
        trust_code: bool = False,
        extras: object = None,
        calibrate: bool | None = None,
        device: str = "cpu",
        **table_options: str | None,
    ) -> Self:
        """Adapt a run's final fit, or else its best checkpoint.

        Args:
            run: The folder of a run of the train command or of ``Trainer``.
            support: A folder of class folders, or a dict from class to images, sounds or texts; a
                table's file; for tables and texts, a DataFrame; or a tuple of inputs and targets.
            steps: Inner steps. Defaults to those of the run's test.
            trust_code: Allow the run to import a user's own model, algorithm, loss or format.
            extras: For an objective that reads a task's ``extras``.
            calibrate: Fit a temperature by cross-validation on the support set. That is the default
                for images, sounds, texts and several labels. If only the head of a pretrained
                model adapts, it is then fitted as in ``from_backbone``. ``True`` also does that
                for ProtoNet and R2D2 on any frozen features. ``False`` gives the algorithm's own
                answers, and no novelty threshold.
            device: Where the model runs, now and in the predictor.
            table_options: As for ``from_backbone``.
        """
        how = Request(support, table_options, steps, extras, calibrate)
        return cls(adapted_run(run, how, trust_code, device)).to(device)

    @classmethod
    def from_algorithm(
        cls,
        algorithm: Algorithm,
        tasks: TaskSource,
        support: object,
        *,
        steps: int | None = None,
        extras: object = None,
        calibrate: bool | None = None,
        **table_options: str | None,
    ) -> Self:
        """Adapt an algorithm that is already in memory. It has no errors to make intervals from.

        Args:
            algorithm: The trained algorithm.
            tasks: The source that it was trained on, which says how inputs are prepared.
            support: A folder of class folders, or a dict from class to images, sounds or texts; a
                table's file; for tables and texts, a DataFrame; or a tuple of inputs and targets.
            steps: Inner steps. Defaults to those of eval mode.
            extras: For an objective that reads a task's ``extras``.
            calibrate: As for ``from_run``, but by default only for several labels.
            table_options: As for ``from_backbone``.
        """
        how = Request(support, table_options, steps, extras, calibrate)
        return cls(adapted_algorithm(algorithm, tasks, how))

    @classmethod
    def load(
        cls, path: str | Path, *, trust_code: bool = False, model: torch.nn.Module | None = None
    ) -> Self:
        """Open a saved predictor.

        Args:
            path: A file from ``save`` or from ``metalearn adapt``.
            trust_code: Allow the file to import a user's own model or input format.
            model: A model to use in place of building the one that the file describes. A
                predictor that was made from a module in Python needs it.
        """
        return cls(read_predictor(path, trust_code, model))

    def with_examples(self, support: object, **table_options: str | None) -> Self:
        """A new predictor that also knows these examples, of new classes or of its own.

        An input that it already has takes its new label. It needs a ridge head, and fits that again
        on the stored features and the new ones. A predictor of series takes new or corrected rows.
        This predictor stays as it is, and the two share their model.

        Args:
            support: A folder of class folders, or a dict from class to images, sounds or texts; a
                table's file; for tables and texts, a DataFrame; or a tuple of inputs and targets.
            table_options: As for ``from_backbone``.
        """
        return type(self)(self._content.with_examples(support, self._checked(table_options)))

    def without(
        self, inputs: object = None, *, classes: Iterable[object] = (), **table_options: str | None
    ) -> Self:
        """A new predictor that never had these examples or classes. See ``with_examples``.

        Args:
            inputs: Examples that it has, as for ``predict``. A class goes with its last example.
            classes: The names of classes to remove, with their examples. With several labels, the
                examples stay and lose these labels.
            table_options: As for ``from_backbone``.
        """
        classes = [classes] if isinstance(classes, str | int) else classes
        return type(self)(self._content.without(inputs, classes, self._checked(table_options)))

    def predict(
        self,
        inputs: object,
        *,
        interval: float | None = None,
        novelty: bool = False,
        false_alarm_rate: float = 0.05,
        **table_options: str | None,
    ) -> Predictions:
        """Answer for each input, in order.

        Args:
            inputs: Images or sounds, a list of their files, or a folder of them; strings; a table's
                file or a DataFrame; or tensors.
            interval: In regression, also give intervals of this level, such as 0.9.
            novelty: Also say which inputs are like none of the classes.
            false_alarm_rate: The share of inputs like the support set's that count as ``unknown``.
            table_options: As for ``from_backbone``.
        """
        threshold = self._threshold(false_alarm_rate) if novelty else None
        found = self._content.predict(inputs, self._checked(table_options), interval, threshold)
        if not isinstance(self.target, Categories):
            return Predictions(values=found.outputs, lower=found.lower, upper=found.upper)
        labels, shares = self.target.chosen_labels(found.outputs), found.outputs
        return Predictions(
            labels=labels, probabilities=shares, novelty=found.novelty, unknown=found.unknown
        )

    def forecast(
        self, *, interval: float | None = None, future: object = None, **table_options: str | None
    ) -> "pd.DataFrame":
        """Continue each series by the horizon. It needs a run of ``experiment=forecast``.

        The frame has the table's own task and order columns, and ``prediction``.

        Args:
            interval: Also give ``lower`` and ``upper`` for intervals of this level, such as 0.9.
            future: A table's file or a DataFrame, with the features that are known ahead.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read that table.
        """
        if not isinstance(self._content, AdaptedSeries):
            raise InputError(
                "This predictor does not come from a run of experiment=forecast. Train one, or "
                "give the rows to answer to predict."
            )
        return self._content.forecast(future, self._checked(table_options), interval)

    def to(self, device: str | torch.device) -> Self:
        """Run the model on this device from now on. Inputs and answers stay on the CPU.

        Args:
            device: Such as ``"cpu"``, ``"cuda"`` or ``"auto"``.
        """
        if not is_on(self._content.model, device := device_named(device)):
            self._content = self._content.copied_to(device)  # other predictors may share the model
        return self

    def for_task(self, name: str) -> Self:
        """The predictor of one of its ``tasks``.

        Args:
            name: A value of the table's task column.
        """
        if not self.tasks or (part := self._content.only(str(name))) is None:
            raise InputError(
                f"{name!r} is none of the predictor's groups: {listing(self.tasks or ())}."
            )
        return type(self)(part).to(real_parameter(self._content.model).device)

    def score(
        self,
        labelled: object,
        *,
        novelty: bool = False,
        false_alarm_rate: float = 0.05,
        **table_options: str | None,
    ) -> dict[str, object]:
        """Measure the predictor, and return what ``metalearn score`` prints.

        The result has ``count``, and further keys by the kind of prediction:

        - Classes: ``accuracy``; ``ece``, the mean gap between confidence and accuracy over ten
          ranges of confidence; ``per_class``; and ``confusion``, with a row for each true class
          and a column for each of the predictor's, or ``None`` above 4 million cells.
        - Several labels: ``micro_f1``; ``macro_f1``, over the labels that occur or are predicted;
          ``map``, over those that occur; and ``per_class``.
        - Values: ``mse`` and ``mae`` in the user's units, and the ``coverage`` of 90% intervals.
          Forecasts also have each of them ``_by_step``, and those of ``Series`` have ``mase``.
        - With ``novelty``: ``false_alarm_rate`` and ``detection_rate``, the shares of known and of
          other labels that are ``unknown``, and ``novelty_auroc``.

        A label that the predictor lacks counts as an error, with a warning.

        Args:
            labelled: Examples with their answers, in any form that a support set can have.
            novelty: Also measure how well labels of other classes are detected.
            false_alarm_rate: The share of inputs like the support set's that count as ``unknown``.
            table_options: As for ``from_backbone``.
        """
        threshold = self._threshold(false_alarm_rate) if novelty else None
        return self._content.score(labelled, self._checked(table_options), threshold)

    def save(self, path: str | Path) -> None:
        """Write tensors and plain values, which ``load`` opens without the run or the data.

        The file is a dict with these keys. An entry that does not apply is ``None`` or absent.

        - ``format`` and ``kind``: 3 and ``"predictor"``.
        - ``model`` and ``wrapper``: the public path and the arguments of the model, and of any
          module that the algorithm put around it.
        - ``weights``: the adapted parameters and buffers, or with several groups the prior's.
        - ``inputs``: the preprocessing, such as an image's size or a table's columns and scaling.
        - ``classes`` and ``temperature``: the names of the scores, and their divisor.
        - ``label_separator`` and ``calibration``: with several labels, each one's ``slopes``,
          ``offsets`` and ``thresholds``.
        - ``ridge_head`` and ``support``: that head, and the ``features`` and labels ``y`` to which
          it was fitted.
        - ``tasks``: the groups' ``names``, the ``weights`` in which they differ from the prior, and
          with lags each one's ``history`` and ``scales``.
        - ``intervals`` and ``posteriors``: the held-out errors, and ALPaCA's posterior by group.
        - ``algorithm`` and ``series``: for a forecast, the algorithm and the series' rows.

        Args:
            path: The file to write, or to replace.
        """
        write_tensors(Path(path), self._content.to_file())

    def export(self, path: str | Path) -> None:
        """Write a ``.pt2`` or an ``.onnx`` file that runs without this package.

        Its metadata has ``format`` (1), ``classes``, ``inputs`` and, where they apply, ``tasks``
        and ``thresholds``. They are JSON, under those keys in ONNX's metadata, or together in the
        extra file ``metalearn.json`` of a ``.pt2``. Groups can share an export only if they differ
        in nothing but ``Linear`` layers. Otherwise export each one's ``for_task``.

        Args:
            path: The file to write. Its ending chooses the format.
        """
        network, inputs = self._content.exported(), self.input_format
        metadata = {"format": EXPORT_FORMAT, **self.target.to_export(), "inputs": inputs.describe()}
        metadata |= {"tasks": self.tasks} if isinstance(network, ByTask) else {}
        export_network(network, inputs, metadata, Path(path))

    def _checked(self, options: Options) -> Options:
        return checked_options(self.input_format, options)

    def _threshold(self, false_alarm_rate: float) -> float:
        content = self._content
        if isinstance(content, AdaptedSeries) or not self.target.has_probabilities or self.tasks:
            raise InputError("Novelty is for classes, and for a predictor that serves one group.")
        if not (ridge := content.adapted.ridge):
            raise InputError(
                "This predictor has nothing to measure novelty with. Make it again with "
                f"{maker()}, without "
                f"{worded(python='calibrate=False', command='--no-calibrate')}. The model's head "
                "must be a Linear layer."
            )
        return novelty_threshold(ridge.held_out_novelty, false_alarm_rate, ridge.fits_tail)
