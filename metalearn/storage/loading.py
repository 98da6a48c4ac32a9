"""``load``: from a run's folder to its trained algorithm."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, quoted, require_choice
from metalearn.core.targets import Target, stored_target
from metalearn.core.wording import setting
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.normalization import check_norm, default_norm
from metalearn.learner.placement import set_precision
from metalearn.models.backbones import Architecture
from metalearn.models.pretrained import backbone_in
from metalearn.storage.checkpoints import load_weights, read_checkpoint
from metalearn.storage.run_folder import RunFolder, is_command_config
from metalearn.storage.specs import (
    Stored,
    build,
    locate,
    model_spec,
    parameters_of,
    rebuilt,
    require_trust,
    sections_in,
    target_in,
    targets_in,
)
from metalearn.tasks import InputFormat
from metalearn.tasks.input_format import BUILT_IN_FORMATS

_FUNCTION_KEYS = ("loss", "objective", "support_loss", "support_objective")


def load(
    run: str | Path,
    checkpoint: str = "best",
    *,
    trust_code: bool = False,
    model: torch.nn.Module | None = None,
    algorithm: Algorithm | None = None,
) -> Algorithm:
    """Return a run's algorithm with all its learnt state, on the CPU and in training mode.

    A run of ``Trainer`` describes its model from its attributes. That covers the built-in models,
    a ``Sequential`` of torch's layers, and classes that keep each argument under its own name.
    For any other, pass ``model`` or ``algorithm``.

    Checkpoints also open with ``torch.load(path, weights_only=True)``. Their entries are:

    - ``step``, the number of outer steps finished, and ``weights``, the model's state dict.
    - ``algorithm``, the algorithm's other state, such as learnt rates.
    - ``masks``, the entries that survive of each pruned parameter.
    - ``left_out``, with ``store_frozen=False``, a checksum of each weight that ``weights`` lacks.
    - ``outside``, any tensors that the optimizer trains and the algorithm does not hold.
    - For resuming: ``optimizer``, ``controls`` (pruner and loss weights), ``trainer`` (validation
      scores), ``callbacks``, ``executions``, ``random_state`` and ``device_random_states``. The
      resumed run is compared with ``identity`` and ``surroundings``.

    Args:
        run: The folder of a run of the train command or of ``Trainer``.
        checkpoint: ``"best"`` on validation tasks, ``"last"``, or ``"final"`` from a final fit.
        trust_code: Allow the run to import a user's own model, algorithm or loss.
        model: A model like the run's, to use in place of building one.
        algorithm: An algorithm like the run's to load into, for one that the run cannot describe.
    """
    require_choice("checkpoint", checkpoint, ("best", "last", "final"))
    if model is not None and algorithm is not None:
        raise InputError("Give model= or algorithm=, not both. An algorithm has its model already.")
    folder = RunFolder(run)
    if algorithm is None and (description := folder.read_json("description.json")):
        algorithm = rebuilt_algorithm(description, folder.path, trust_code, model)
    elif algorithm is None:
        algorithm = _configured(folder, trust_code, model)
    restore(algorithm, folder, read_checkpoint(folder, checkpoint))
    return algorithm


def restore(algorithm: Algorithm, folder: RunFolder, checkpoint: Stored) -> None:
    """Load the weights, and bring annealed settings to where the run's test found them."""

    def identity() -> Stored:  # final.pt holds only weights
        return checkpoint.get("identity") or read_checkpoint(folder, "best")["identity"]

    keep_stored_settings(algorithm, inputs_if_any(folder), identity)
    load_weights(algorithm, checkpoint, model_only=False)
    if step := max(checkpoint["step"], (folder.read_json("results.json") or {}).get("steps", 0)):
        planned = folder.read_settings().get("trainer", {}).get("steps", step)
        algorithm.set_progress(step - 1, max(planned, step))


def keep_stored_settings(algorithm: Algorithm, inputs: Stored, read: Callable[[], Stored]) -> None:
    """Replace today's defaults by the run's. ``read`` gets a checkpoint's ``identity``, slowly."""
    if algorithm.is_norm_default and algorithm.norm == default_norm(algorithm.model):
        algorithm.norm = read()["norm"]
    if inputs and (backbone := backbone_in(algorithm.model)):
        is_built_in = inputs["inputs"]["kind"] in BUILT_IN_FORMATS
        form = input_format_from(inputs["inputs"], "The run") if is_built_in else None
        backbone.restore(architecture_in(inputs), form)


def inputs_if_any(folder: RunFolder) -> Stored:
    return stored_inputs(folder) if (folder.path / "inputs.json").exists() else {}


def architecture_in(inputs: Stored) -> Architecture | None:
    """That of the first pretrained backbone in the model of ``stored_inputs``, or ``None``."""
    found = (s["architecture"] for s in sections_in(inputs["model"]) if "architecture" in s)
    return next(found, None)


def stored_inputs(folder: RunFolder) -> Stored:
    """The content of ``inputs.json``, with the model's spec from wherever the run keeps it."""
    if (stored := folder.read_json("inputs.json")) is None:
        raise InputError(f"{folder.path} has no inputs.json. Name the run_dir of a training run.")
    if (description := folder.read_json("description.json")) is not None:
        return stored | {"model": description["model"]}
    if not is_command_config(config := folder.read_settings()):
        return stored
    own = stored["model"] and stored["model"] | {"head_name": config["model"].get("head_name")}
    return stored | {"model": model_spec(own or config["model"])}


def input_format_from(description: Stored, file: object, trust_code: bool = False) -> InputFormat:
    """Rebuild a format from the result of its ``describe``, which was stored in ``file``."""
    settings = dict(description)
    if (kind := settings.pop("kind")) in BUILT_IN_FORMATS:
        return BUILT_IN_FORMATS[kind].from_settings(settings)
    if kind != "custom":
        raise InputError(f"{file} takes unknown inputs, {quoted(kind)}. Upgrade metalearn.")
    require_trust([path := settings["_target_"]], file, trust_code)
    found = locate(f"The input format of {file}", path)
    if not (inspect.isclass(found) and issubclass(found, InputFormat)):
        raise InputError(f"{file} names {quoted(path)}, which is not a subclass of InputFormat.")
    return found.from_settings(settings["settings"])


def rebuilt_algorithm(
    stored: Stored, file: object, trust_code: bool, model: torch.nn.Module | None
) -> Algorithm:
    """From the entries of ``describe_model`` and ``describe_algorithm``, with new weights."""
    for part in ("algorithm", "model") if model is None else ("algorithm",):
        if stored[part] is None:
            raise InputError(
                f"{file} cannot build its {part}: {stored[f'{part}_problem']}. In Python, build "
                f"one as for training, and call ml.load(run, {part}=...). Predictor.from_algorithm "
                "takes the result."
            )
    model = rebuilt("model", stored["model"], file, trust_code) if model is None else model
    algorithm = rebuilt("algorithm", stored["algorithm"], file, trust_code, model)
    for name, parameter in algorithm.named_parameters():
        parameter.requires_grad_(name not in stored["frozen"])
    set_precision(algorithm, getattr(torch, stored["dtype"]))
    return algorithm


@random_state_kept()
def _configured(folder: RunFolder, trust_code: bool, model: torch.nn.Module | None) -> Algorithm:
    """The algorithm of a run of the train command."""
    config, stored = folder.read_config(), stored_inputs(folder)
    named = targets_in([config["algorithm"], stored["model"] if model is None else None])
    require_trust([*named, *functions_in(config["algorithm"]).values()], folder.config, trust_code)
    torch.default_generator.manual_seed(config["seed"])  # for frozen weights that were not stored
    model = build("model", stored["model"]) if model is None else model
    return algorithm_from(config, model, stored_target(stored))


def algorithm_from(config: Stored, model: torch.nn.Module, predicted: Target) -> Algorithm:
    """Build the algorithm of a configuration, in its precision."""
    section, norm = config["algorithm"], config["model"].get("norm")
    arguments = {key: value for key, value in section.items() if value is not None}
    for key, path in functions_in(section).items():
        found = locate(f"algorithm.{key}", path)
        arguments[key] = found() if inspect.isclass(found) and key != "rule" else found
    target = target_in("algorithm", section)
    bases = inspect.getmro(target) if inspect.isclass(target) else ()
    refused = {name for base in bases for name in vars(base).get("unsupported_arguments", ())}
    if "objective" not in arguments and "loss" not in refused:
        arguments.setdefault("loss", partial(loss_of_scores, predicted.loss))
    if "norm" in parameters_of(target) and "norm" not in refused:
        arguments["norm"] = norm
    if not isinstance(algorithm := build("algorithm", arguments, model), Algorithm):
        raise InputError(f"algorithm._target_: {target} is not a subclass of metalearn.Algorithm.")
    if norm is not None:
        algorithm.norm, algorithm.is_norm_default = norm, False
    check_norm(algorithm.model, algorithm.norm)
    is_double = config["trainer"]["dtype"] == "float64"
    set_precision(algorithm, torch.float64 if is_double else torch.float32)
    return algorithm


def functions_in(section: Mapping[str, object]) -> dict[str, str]:
    """The keys of an algorithm's section that hold the import path of a function."""
    texts = {key: value for key, value in section.items() if isinstance(value, str)}
    return {k: v for k, v in texts.items() if k in _FUNCTION_KEYS or (k == "rule" and "." in v)}


def loss_of_scores(loss: Callable[[Tensor, Tensor], Tensor], output: object, y: Tensor) -> Tensor:
    """The commands' default loss. Stored runs name this function, so moving it needs an upgrade."""
    if not isinstance(scores := scores_in(output), Tensor):
        raise InputError(
            f"The model returns a {type(output).__name__} without logits. Set "
            f"{setting('algorithm.loss')} to a function that takes it."
        )
    return loss(scores, y)
