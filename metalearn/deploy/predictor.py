"""``Predictor``: an adapted model that takes a user's files and answers in their terms."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from metalearn.core.devices import device_named, random_state_kept
from metalearn.core.errors import InputError, listing, require_choice
from metalearn.core.files import read_tensors, write_tensors
from metalearn.core.introspection import repr_of
from metalearn.core.targets import stored_target
from metalearn.core.targets.base import (
    Answers,
)
from metalearn.core.trees import concatenated, count_of, map_tensors, rows_of
from metalearn.core.wording import setting, worded
from metalearn.deploy.adapting import adapt_to_support, stored_weights
from metalearn.deploy.calibration import novelty_threshold
from metalearn.deploy.exporting import export_network
from metalearn.deploy.frozen_features import fit_on_frozen_features
from metalearn.deploy.network import Network, TaskNetwork
from metalearn.deploy.routing import routed_answers, task_number
from metalearn.deploy.support import read_labelled, require_equal_counts
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import real_parameter, set_precision
from metalearn.models.backbones import preprocessing_of
from metalearn.models.pretrained import Pretrained, take_preprocessing
from metalearn.nn import materialize
from metalearn.nn.wrappers import Wrapper
from metalearn.storage.describing import inputs_of
from metalearn.storage.loading import input_format_from, load, stored_inputs
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import rebuilt
from metalearn.storage.upgrading import FORMAT, upgraded
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.input_format import BUILT_IN_FORMATS, in_batches
from metalearn.tasks.tables.format import Rows, TableFormat
from metalearn.tasks.tensors import input_format_of
from metalearn.tasks.text.format import TextFormat

log = logging.getLogger(__name__)

#: The version of an export's metadata.
EXPORT_FORMAT = 1
_INPUTS_AT_A_TIME = 64


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """What ``Predictor.predict`` returns. A field that does not apply is ``None``.

    Attributes:
        labels: The likeliest class of each input.
        probabilities: A tensor of shape (inputs, classes).
        values: In regression, a tensor of shape (inputs, targets), in the user's units.
        novelty: For each input, a score that is higher if it is like no class.
        unknown: Whether that score is above the threshold.
        lower: The lower end of each value's interval.
        upper: The upper end.
    """

    labels: list[str] | None = None
    probabilities: Tensor | None = None
    values: Tensor | None = None
    novelty: Tensor | None = None
    unknown: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None


class Predictor:
    """A model that is adapted to one support set, with its preprocessing and class names.

    Make one with ``from_backbone``, ``from_run``, ``from_algorithm`` or ``load``. Its answer for an
    input does not depend on the other inputs.

    Args:
        stored: The contents of a predictor's file. The class methods supply these three.
        model: The network that takes its weights.
        input_format: How inputs are read. By default, as ``stored`` describes.

    Attributes:
        classes: The names of the probabilities' columns; ``None`` in regression.
        tasks: The names of a table's tasks that it was adapted to, if there were several.
        input_format: The ``InputFormat`` that reads its inputs.

    Examples:
        >>> import metalearn as ml
        >>> maml = ml.MAML(ml.models.MLP(1, 1), loss=torch.nn.functional.mse_loss)
        >>> sinusoids, x = ml.tasks.Sinusoids(), torch.linspace(-5, 5, 10).unsqueeze(1)
        >>> predictor = Predictor.from_algorithm(maml, sinusoids, (x, x.sin()))
        >>> predictor.predict(x[:3]).values.shape
        torch.Size([3, 1])
    """

    def __init__(
        self,
        stored: Mapping[str, Any],
        model: torch.nn.Module,
        input_format: InputFormat | None = None,
    ) -> None:
        self.target = stored_target(stored)
        self.classes = self.target.names
        self._stored = dict(stored)
        names = (stored.get("tasks") or {}).get("names", ())
        self.tasks: list[str] | None = names if len(names) > 1 else None
        self.input_format = input_format or input_format_from(
            stored["inputs"], "The predictor", False
        )
        self._dtype = next(w.dtype for w in stored["weights"].values() if w.is_floating_point())
        fixed = materialize(model, stored["weights"]).cpu().requires_grad_(False)
        set_precision(fixed, self._dtype)
        self._network = Network(self.input_format, fixed, self._stored).eval()

    def __repr__(self) -> str:
        model = self._network.model
        name = model.name if isinstance(model, Pretrained) else type(model).__name__
        return repr_of(
            self, model=name, classes=self.classes, tasks=self.tasks, input_format=self.input_format
        )

    @classmethod
    def from_backbone(
        cls,
        name: str | Path,
        support: Any,
        *,
        length: int | None = None,
        device: str = "cpu",
        **table_options: Any,
    ) -> "Predictor":
        """Fit a ridge head on a pretrained model's features, with no training run.

        Args:
            name: A model of images or texts, as for ``models.Pretrained``.
            support: A folder of class folders, a table of texts, or a dict from class to images or
                texts.
            length: Longer texts are truncated to this many tokens; by default 128.
            device: Where the model runs, now and in the predictor.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read a table, if its
                file leaves that unclear. ``text_column`` and ``label_column`` name the columns of
                texts.
        """
        takes_text = "tokenizer" in preprocessing_of(str(name))
        with random_state_kept():
            model = Pretrained(str(name), 1, tune=0, middle=takes_text).to(device_named(device))
        inputs = _input_format_for(model, length)
        inputs = _with_columns(inputs, table_options)
        stored = {
            "format": FORMAT,
            "kind": "predictor",
            "model": model.description,
            "wrapper": None,
            "inputs": inputs.describe(),
            "weights": stored_weights(model, dict(model.named_parameters())),
        }
        entries = fit_on_frozen_features(model, inputs, support, table_options, {})
        return cls(stored | entries, model, inputs).to(device)

    @classmethod
    def from_run(
        cls,
        run: str | Path,
        support: Any,
        *,
        steps: int | None = None,
        trust_code: bool = False,
        extras: Any = None,
        calibrate: bool | None = None,
        device: str = "cpu",
        **table_options: Any,
    ) -> "Predictor":
        """Adapt a run's final fit, or else its best checkpoint.

        Args:
            run: The folder of a run of the train command or of ``Trainer``.
            support: A folder of class folders, or a dict from class to images or texts; a table's
                file; for tables and texts, a DataFrame; or a tuple of inputs and targets.
            steps: Inner steps. Defaults to those of the run's test.
            trust_code: Allow the run to import a user's own model, algorithm, loss or format.
            extras: For an objective that reads a task's ``extras``.
            calibrate: Fit a temperature by cross-validation on the support set. That is the default
                for images and texts, except in runs of format 1. If only the head of a pretrained
                model adapts, it is then fitted as in ``from_backbone``. ``False`` gives the
                algorithm's own answers, and no novelty threshold.
            device: Where the model runs, now and in the predictor.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read a table, if its
                file leaves that unclear. ``text_column`` and ``label_column`` name the columns of
                texts.
        """
        folder = RunFolder(run)
        algorithm = load(run, _deployed_checkpoint(folder), trust_code=trust_code)
        algorithm, stored = algorithm.to(device_named(device)), stored_inputs(folder)
        inputs = input_format_from(stored["inputs"], Path(run) / "inputs.json", trust_code)
        if calibrate is None and stored.get("calibrate"):
            calibrate = True
        stored["intervals"] = folder.read_json("intervals.json")
        how = {"steps": steps, "extras": extras, "calibrate": calibrate}
        return cls._from_support(algorithm, stored, inputs, support, table_options, **how).to(
            device
        )

    @classmethod
    def from_algorithm(
        cls,
        algorithm: Algorithm,
        tasks: TaskSource,
        support: Any,
        *,
        steps: int | None = None,
        extras: Any = None,
        calibrate: bool | None = None,
        **table_options: Any,
    ) -> "Predictor":
        """Adapt an algorithm that is already in memory.

        Args:
            algorithm: The trained algorithm.
            tasks: The source that it was trained on, which says how inputs are prepared.
            support: A folder of class folders, or a dict from class to images or texts; a table's
                file; for tables and texts, a DataFrame; or a tuple of inputs and targets.
            steps: Inner steps. Defaults to those of eval mode.
            extras: For an objective that reads a task's ``extras``.
            calibrate: With ``True``, fit a temperature by cross-validation on the support set.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read a table, if its
                file leaves that unclear. ``text_column`` and ``label_column`` name the columns of
                texts.
        """
        take_preprocessing(tasks, algorithm.model)
        stored, inputs = inputs_of(algorithm, tasks), input_format_of(tasks)
        how = {"steps": steps, "extras": extras, "calibrate": calibrate}
        return cls._from_support(algorithm, stored, inputs, support, table_options, **how)

    @classmethod
    def load(
        cls, path: str | Path, *, trust_code: bool = False, model: torch.nn.Module | None = None
    ) -> "Predictor":
        """Open a saved predictor.

        Args:
            path: A file from ``save`` or from ``metalearn adapt``.
            trust_code: Allow the file to import a user's own model or input format.
            model: A model to use in place of building the one that the file describes.
        """
        stored = read_tensors(Path(path), f"Make it again with {_maker()}.")
        stored = upgraded("predictor", stored, path)
        if stored.get("kind") != "predictor":
            raise InputError(f"{path} is not a predictor. Make one with {_maker()}.")
        if model is None:
            if stored["model"] is None:
                raise InputError(
                    f"{path} was made from a module in Python, which it cannot build. Use "
                    "Predictor.load(path, model=an_instance)."
                )
            model = rebuilt("model", stored["model"], path, trust_code)
        if stored["wrapper"]:
            model = rebuilt("wrapper", stored["wrapper"], path, trust_code, model)
        return cls(stored, model, input_format_from(stored["inputs"], path, trust_code))

    def with_examples(self, support: Any, **table_options: Any) -> "Predictor":
        """A new predictor that also knows these examples, of new classes or of its own.

        It needs frozen features, and fits a ridge head on the stored ones and the new ones.

        Args:
            support: A folder of class folders, or a dict from class to images or texts; a table's
                file; for tables and texts, a DataFrame; or a tuple of inputs and targets.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read a table, if its
                file leaves that unclear. ``text_column`` and ``label_column`` name the columns of
                texts.
        """
        if not self._stored.get("support"):
            raise InputError(
                "This predictor keeps no frozen features of classes, so no examples can be "
                "added. Make it again from all the examples. One from a backbone keeps them, and "
                "so does one from a run that adapts only its head, as the recipe for photographs "
                "does."
            )
        model, inputs = self._network.model, self.input_format
        _checked(inputs, table_options)
        entries = fit_on_frozen_features(model, inputs, support, table_options, self._stored)
        return self._with(self._stored | entries)

    def predict(
        self,
        inputs: Any,
        *,
        interval: float | None = None,
        novelty: bool = False,
        false_alarm_rate: float = 0.05,
        **table_options: Any,
    ) -> Predictions:
        """Answer for each input, in order.

        Args:
            inputs: Images, a list of their files, or a folder of them; strings; a table's file or a
                DataFrame; or tensors.
            interval: In regression, also give intervals of this level, such as 0.9.
            novelty: Also say which inputs are like none of the classes.
            false_alarm_rate: The share of inputs like the support set's that count as ``unknown``.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read a table, if its
                file leaves that unclear. ``text_column`` and ``label_column`` name the columns of
                texts.
        """
        _checked(self.input_format, table_options)
        threshold = self._threshold(false_alarm_rate) if novelty else None
        if interval is not None:
            self._require_intervals()
        form = self.input_format
        if isinstance(form, TableFormat) and self._stored.get("tasks"):
            if (given := form.as_tensor(inputs)) is None:
                inputs = form.read_rows(inputs, table_options, is_labelled=False)
                return self._predictions(inputs, threshold, interval)
            if self.tasks:
                raise InputError(
                    f"This predictor serves {len(self.tasks)} tasks, so it needs a table with the "
                    f"column {form.task_column!r}. For an array, choose one with "
                    f"{worded(python='for_task', command='--task')}."
                )
            inputs = given
        return self._predictions(form.read_batches(inputs, **table_options), threshold, interval)

    def to(self, device: str | torch.device) -> "Predictor":
        """Run the model on this device from now on. Inputs and answers stay on the CPU.

        Args:
            device: Such as ``"cpu"``, ``"cuda"`` or ``"auto"``.
        """
        self._network.model.to(device_named(device))
        return self

    def for_task(self, name: str) -> "Predictor":
        """The predictor of one of its ``tasks``.

        Args:
            name: A value of the table's task column.
        """
        if (number := task_number(self.tasks or [], str(name))) is None:
            raise InputError(
                f"{name!r} is none of the predictor's tasks: {listing(self.tasks or ())}."
            )
        stored, tasks = dict(self._stored), self._stored["tasks"]
        stored["weights"] = stored["weights"] | {n: w[number] for n, w in tasks["weights"].items()}
        stored["tasks"] = {k: [tasks[k][number]] for k in ("names", "history") if k in tasks}
        stored["posteriors"] = [stored["posteriors"][number]]
        if tasks["names"][number] in tasks["unadapted"] and (errors := stored.get("intervals")):
            stored["intervals"] = errors | {"adapted": errors["prior"]}
        return self._with(stored)

    def score(
        self,
        labelled: Any,
        *,
        novelty: bool = False,
        false_alarm_rate: float = 0.05,
        **table_options: Any,
    ) -> dict[str, Any]:
        """Measure the predictor, and return what ``metalearn score`` prints.

        Args:
            labelled: Examples with their answers, in any form that a support set can have.
            novelty: Also measure how well labels of other classes are detected.
            false_alarm_rate: The share of inputs like the support set's that count as ``unknown``.
            table_options: ``decimal``, ``encoding`` and ``sheet`` say how to read a table, if its
                file leaves that unclear. ``text_column`` and ``label_column`` name the columns of
                texts.
        """
        _checked(self.input_format, table_options)
        threshold = self._threshold(false_alarm_rate) if novelty else None
        form = self.input_format
        batches: Any
        kept: Any = slice(None)
        if (
            isinstance(form, TableFormat)
            and self._stored.get("tasks")
            and not isinstance(labelled, tuple)
        ):
            batches = form.read_rows(labelled, table_options, is_labelled=True)
            y = batches.y
            kept = self.target.are_given(y)
        elif self.tasks:
            raise InputError(
                "This predictor serves several tasks. Give it a table that names them."
            )
        else:
            batches, y = read_labelled(form, labelled, table_options)
        errors = (self._stored.get("intervals") or {}).get("adapted", ())
        found = self._answers(batches, threshold, 0.9 if len(errors) >= 9 else None)
        require_equal_counts("The labelled set", len(found.outputs), len(y))
        return self.target.score_answers(rows_of(found, kept), y[kept])

    def save(self, path: str | Path) -> None:
        """Write tensors and plain values, which ``load`` opens without the run or the data.

        Args:
            path: The file to write, or to replace.
        """
        write_tensors(Path(path), self._stored)

    def export(self, path: str | Path) -> None:
        """Write a ``.pt2`` or an ``.onnx`` file that runs without this package.

        Args:
            path: The file to write. Its ending chooses the format.
        """
        metadata = {
            "format": EXPORT_FORMAT,
            **{key: self._stored[key] for key in ("classes", "inputs")},
        }
        network: torch.nn.Module = self._network
        if self.tasks and (by_task := self._stored["tasks"]["weights"]):
            network, metadata["tasks"] = TaskNetwork(self._network, by_task), self.tasks
        export_network(network, self.input_format, metadata, Path(path))

    @classmethod
    def _from_support(
        cls,
        algorithm: Algorithm,
        run: Mapping[str, Any],
        inputs: InputFormat,
        support: Any,
        table_options: dict[str, Any],
        **how: Any,
    ) -> "Predictor":
        if run.get("is_interactive"):
            raise InputError(
                "A policy adapts by playing episodes, not on a support set. In Python, call "
                "ml.load(run).adapt_to_environment(env), and export the result."
            )
        model, own = algorithm.model, _with_columns(inputs, table_options)
        how["has_variable_ways"] = run.get("has_variable_ways", False)
        entries, sample = adapt_to_support(
            algorithm, inputs, support, table_options, target=stored_target(run), **how
        )
        stored = {
            "format": FORMAT,
            "kind": "predictor",
            "model": run["model"],
            "wrapper": model.description if isinstance(model, Wrapper) else None,
            "inputs": run["inputs"] if own is inputs else own.describe(),
        }
        if errors := run.get("intervals"):
            layer = algorithm.find_head().path if any(entries["posteriors"]) else None
            tensors = {
                name: torch.tensor(rows, dtype=torch.float64) for name, rows in errors.items()
            }
            stored["intervals"] = tensors | {"layer": layer}
        predictor = cls(stored | entries, model, own)
        predictor._require_independent_answers(sample)
        return predictor

    def _with(self, stored: dict[str, Any]) -> "Predictor":
        model = self._network.model
        return type(self)(stored, model, self.input_format).to(real_parameter(model).device)

    def _threshold(self, false_alarm_rate: float) -> float:
        if not self.target.has_probabilities or self.tasks:
            raise InputError("Novelty is for classes, and for a predictor that serves one task.")
        if not (ridge_head := self._stored.get("ridge_head")):
            raise InputError(
                "This predictor has nothing to measure novelty with. Make it again with "
                f"{_maker()}, without "
                f"{worded(python='calibrate=False', command='--no-calibrate')}. The model's head "
                "must be a Linear layer."
            )
        return novelty_threshold(ridge_head["held_out_novelty"], false_alarm_rate)

    def _require_intervals(self) -> None:
        if not self.target.is_continuous:
            raise InputError("Intervals are for values, but this predictor gives classes.")
        if not self._stored.get("intervals"):
            raise InputError(
                "This predictor has no held-out errors to make intervals from. A run keeps them "
                f"when it finishes, so resume an older run with {setting('resume', True)}, and "
                "adapt it again."
            )

    def _predictions(
        self, inputs: Any, threshold: float | None, level: float | None
    ) -> Predictions:
        found = self._answers(inputs, threshold, level)
        fields = self.target.prediction_fields(found)
        return Predictions(**fields, novelty=found.novelty, unknown=found.unknown)

    def _answers(self, inputs: Any, threshold: float | None, level: float | None) -> Answers:
        """``inputs`` are a table's ``Rows``, or batches of raw inputs."""

        def answer(raw: Any, task: int | None) -> dict[str, Tensor]:
            wanted: Any = {"task": task, "novelty": threshold is not None, "level": level}
            return self._outputs(raw, partial(self._network.answer, **wanted))

        if isinstance(inputs, Rows) and isinstance(self.input_format, TableFormat):
            answers = routed_answers(answer, self.input_format, inputs, self._stored["tasks"])
        else:
            answers = concatenated([answer(raw, 0) for raw in inputs])
        outputs, novelty, margin = answers["outputs"], answers.get("novelty"), answers.get("margin")
        if not (is_finite := outputs.flatten(1).isfinite().all(1)).all():
            raise InputError(
                f"The answer for input {int((~is_finite).nonzero()[0]) + 1} is not finite. Look "
                "for an extreme or missing value in it."
            )
        unknown = None if novelty is None or threshold is None else novelty > threshold
        return Answers(outputs, margin, novelty, unknown)

    @torch.no_grad()
    def _outputs(self, raw: Any, run: Callable[[Any], Any]) -> Any:
        if not count_of(raw):
            raise InputError("There are no inputs. Give at least one.")
        batches = in_batches(self.input_format, map_tensors(Tensor.cpu, raw), _INPUTS_AT_A_TIME)
        rows, parts = zip(*((rows, run(batch)) for rows, batch in batches), strict=True)
        return rows_of(concatenated(parts), torch.cat(rows).argsort())

    def _require_independent_answers(self, raw: Any) -> None:
        together, alone = (self._outputs(x, self._network)[:1] for x in (raw, rows_of(raw, [0])))
        if not torch.allclose(together, alone, rtol=1e-3, atol=1e-3):
            raise InputError(
                "In eval mode, the model answers differently for an input alone than in a batch. "
                "Remove what mixes a batch's inputs or draws random numbers."
            )


def _checked(inputs: InputFormat, options: dict[str, Any]) -> dict[str, Any]:
    """A user's own format may take any option."""
    if type(inputs) in BUILT_IN_FORMATS.values():
        columns = ("text_column", "label_column") if isinstance(inputs, TextFormat) else ()
        for name in options:
            require_choice(
                "An option of these inputs", name, ("decimal", "encoding", "sheet", *columns)
            )
    return options


def _with_columns(inputs: InputFormat, options: dict[str, Any]) -> InputFormat:
    """A predictor of texts remembers the columns that its support set was read from."""
    _checked(inputs, options)
    return inputs.with_columns(**options) if isinstance(inputs, TextFormat) else inputs


def _deployed_checkpoint(folder: RunFolder) -> str:
    if folder.final.exists():
        return "final"
    if folder.can_resume() and folder.read_settings().get("trainer", {}).get("final_fit"):
        log.warning("Warning: this run has not finished its final fit. Resume it to get that.")
    return "best"


def _input_format_for(model: Pretrained, length: int | None) -> InputFormat:
    if "tokenizer" in (settings := model.preprocessing):
        return TextFormat.of_model(settings["tokenizer"], 128 if length is None else length)
    if length is not None:
        raise InputError(f"length is for texts, but {model.name} takes images. Leave it out.")
    return ImageFormat.from_settings(settings | {"size": model.image_size(), "channels": 3})


def _maker() -> str:
    return worded(python="Predictor.from_run", command="'metalearn adapt'")
