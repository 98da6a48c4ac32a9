"""Making a predictor's content: from a backbone, a run, an algorithm or a file."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import torch

from metalearn.core.devices import device_named, random_state_kept
from metalearn.core.errors import InputError, require_choice
from metalearn.core.files import read_tensors
from metalearn.core.targets import Classes, stored_target
from metalearn.core.trees import Batch, Weights
from metalearn.core.wording import setting, worded
from metalearn.deploy.adapted import Adapted, HeldOutErrors
from metalearn.deploy.adapted_model import AdaptedModel
from metalearn.deploy.adapting import Adaptation
from metalearn.deploy.network import model_holding
from metalearn.deploy.series import AdaptedSeries
from metalearn.deploy.support import Labelled, Options, Request, read_examples
from metalearn.evaluation.intervals import as_deployed
from metalearn.learner.algorithm import Algorithm
from metalearn.models.backbones import preprocessing_of
from metalearn.models.pretrained import Pretrained, input_format_for, take_preprocessing
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.wrappers import WithContext
from metalearn.storage.describing import inputs_of
from metalearn.storage.loading import input_format_from, load, rebuilt_algorithm, stored_inputs
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import Stored, rebuilt
from metalearn.storage.upgrading import upgraded
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.input_format import BUILT_IN_FORMATS
from metalearn.tasks.series.format import SeriesFormat
from metalearn.tasks.tensors import input_format_of
from metalearn.tasks.text.format import TextFormat

log = logging.getLogger(__name__)

#: What a ``Predictor`` hands its work to.
Content: TypeAlias = AdaptedModel | AdaptedSeries


def adapted_backbone(name: str, how: Request, length: int | None, device: str) -> Content:
    with random_state_kept():
        model = Pretrained(name, 1, tune=0, middle="size" not in preprocessing_of(name))
    inputs, model = input_format_for(model, length), model.to(device_named(device)).eval()
    examples = _read(Adapted(inputs, Classes(), model.description), how)
    return AdaptedModel(_on_frozen_features(model, examples, how), model)


def adapted_run(run: str | Path, how: Request, trust_code: bool, device: str) -> Content:
    folder = RunFolder(run)
    algorithm = load(run, _deployed_checkpoint(folder), trust_code=trust_code)
    algorithm, facts = algorithm.to(device_named(device)), stored_inputs(folder)
    inputs = input_format_from(facts["inputs"], Path(run) / "inputs.json", trust_code)
    facts["intervals"] = folder.read_json("intervals.json")
    return _adapted(algorithm, facts, inputs, how)


def adapted_algorithm(algorithm: Algorithm, tasks: TaskSource, how: Request) -> Content:
    take_preprocessing(tasks, algorithm.model)
    facts = {**inputs_of(algorithm, tasks), "calibrate": False}  # only a run does so by default
    return _adapted(algorithm, facts, input_format_of(tasks), how)


def read_predictor(path: str | Path, trust_code: bool, model: torch.nn.Module | None) -> Content:
    stored = read_tensors(Path(path), f"Make it again with {maker()}.")
    stored = upgraded("predictor", stored, path)
    if stored.get("kind") != "predictor":
        raise InputError(f"{path} is not a predictor. Make one with {maker()}.")
    if model is None and stored["model"] is None:
        raise InputError(
            f"{path} was made from a module in Python, which it cannot build. Use "
            "Predictor.load(path, model=an_instance)."
        )
    if isinstance(inputs := input_format_from(stored["inputs"], path, trust_code), SeriesFormat):
        algorithm = rebuilt_algorithm(stored, path, trust_code, model)
        return AdaptedSeries.from_file(stored, inputs, algorithm)
    built = rebuilt("model", stored["model"], path, trust_code) if model is None else model
    if stored["wrapper"]:
        built = rebuilt("wrapper", stored["wrapper"], path, trust_code, built)
    adapted = Adapted.from_file(stored, inputs)
    return AdaptedModel(adapted, model_holding(adapted.weights, built))


def _adapted(algorithm: Algorithm, facts: Stored, inputs: InputFormat, how: Request) -> Content:
    """``facts`` has what a run records about its inputs."""
    if facts.get("is_interactive"):
        raise InputError(
            "A policy adapts by playing episodes, not on a support set. In Python, call "
            "ml.load(run).adapt_to_environment(env)."
        )
    if isinstance(inputs, SeriesFormat):
        if any(each is not None for each in (how.steps, how.extras, how.calibrate)):
            raise InputError("A forecast takes no steps, extras or calibrate. Leave them out.")
        options = checked_options(inputs, how.options)
        return AdaptedSeries.of(inputs, algorithm, facts.get("intervals", {}), how.support, options)
    if algorithm.transductive:
        log.warning(
            "Warning: this run is transductive: its test normalised each task's queries together. "
            "A predictor answers for one input alone, by the support set's statistics, which "
            "usually costs accuracy. To measure that, evaluate the run with %s.",
            setting("model.norm", "support"),
        )
    wrapper = algorithm.model.description if isinstance(algorithm.model, WithContext) else None
    target, errors = stored_target(facts), None
    if rows := facts.get("intervals"):
        after, before = torch.tensor([rows["adapted"], rows["prior"]], dtype=torch.float64)
        errors = HeldOutErrors(after, before, None, "is_by_step" in rows)
    examples = _read(Adapted(inputs, target, facts["model"], wrapper, errors=errors), how)
    needs_statistics = batch_norms(algorithm.model) and algorithm.norm != "frozen"
    if type(examples.start.target) is type(target):
        with as_deployed(algorithm) as view:
            adapted = Adaptation(view, examples, how).by_algorithm(facts)
    elif needs_statistics or how.steps or how.calibrate is False or len(examples.rows) > 1:
        raise InputError(
            "This run was trained with one class for each example. For several labels it can "
            "only lend its features to a ridge head, which needs frozen batch norm, one group, "
            "calibration and no inner steps. Train it on examples with several labels."
        )
    else:
        adapted = _on_frozen_features(algorithm.model, examples, how)
    made = AdaptedModel(adapted, model_holding(adapted.weights, algorithm.model))
    made.network.require_independent_answers(examples.sample)
    return made


class _FrozenFeatures(Algorithm):
    """Adapts only the head, so that the embedder takes the frozen layers before it as the trunk."""

    def adapt(
        self, x: Batch, y: Batch, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        return dict(self.model.named_parameters()) | self.find_head().zeros(ways or 1)


def _on_frozen_features(model: torch.nn.Module, examples: Labelled, how: Request) -> Adapted:
    loss, norm = examples.start.target.loss, "frozen" if batch_norms(model) else None
    with as_deployed(_FrozenFeatures(model, loss=loss, norm=norm)) as view:
        return Adaptation(view, examples, how).by_ridge_head()


def _read(start: Adapted, how: Request) -> Labelled:
    """The examples, with an input format that remembers how they were read."""
    options, support = checked_options(start.inputs, how.options), _rereadable(how.support)
    if isinstance(inputs := start.inputs, ImageFormat):
        inputs = inputs.fitted_to(support, **options)
    elif isinstance(inputs, TextFormat):
        inputs = inputs.with_columns(**options)
    return read_examples(replace(start, inputs=inputs), support, options)


def checked_options(inputs: InputFormat, options: Options) -> Options:
    if type(inputs) in BUILT_IN_FORMATS.values():  # a user's own format may take any option
        columns = ("text_column", "label_column") if isinstance(inputs, TextFormat) else ()
        known = "decimal", "encoding", "sheet", "label_separator", *columns
        for name in options:
            require_choice("An option of these inputs", name, known)
    return options


def _rereadable(support: object) -> object:
    """With lists in place of iterators such as ``Path.glob``, since images are read twice."""
    if isinstance(support, Mapping):
        return {label: _rereadable(examples) for label, examples in support.items()}
    if type(support) is tuple:
        return tuple(map(_rereadable, support))
    return list(support) if isinstance(support, Iterator) else support


def _deployed_checkpoint(folder: RunFolder) -> str:
    if folder.final.exists():
        return "final"
    if folder.can_resume() and folder.read_settings().get("trainer", {}).get("final_fit"):
        log.warning("Warning: this run has not finished its final fit. Resume it to get that.")
    return "best"


def maker() -> str:
    return worded(python="Predictor.from_run", command="'metalearn adapt'")
