"""``load``: from a run's folder to its trained algorithm."""

from pathlib import Path
from typing import Any

import torch

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, require_choice
from metalearn.core.targets import stored_target
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import set_precision
from metalearn.models.pretrained import backbone_in
from metalearn.storage import python_runs
from metalearn.storage.checkpoints import load_weights, read_checkpoint
from metalearn.storage.inputs import stored_inputs
from metalearn.storage.rebuilding import algorithm_from, dtype_named, import_paths, model_from
from metalearn.storage.run_folder import RunFolder, is_command_config
from metalearn.storage.targets import require_trust, targets_in


def load(
    run: str | Path,
    checkpoint: str = "best",
    *,
    trust_code: bool = False,
    model: torch.nn.Module | None = None,
    algorithm: Algorithm | None = None,
) -> Algorithm:
    """Return a run's algorithm with all its learnt state, on the CPU and in training mode.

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
    if algorithm is None:
        with random_state_kept():
            algorithm = _build(folder, trust_code, model)
    path = getattr(folder, f"{checkpoint}_checkpoint")()
    restore(algorithm, folder, read_checkpoint(path))
    return algorithm


def restore(algorithm: Algorithm, folder: RunFolder, checkpoint: dict[str, Any]) -> None:
    """Load the weights, and bring annealed settings to where the run's test found them."""
    keep_backbone_settings(algorithm, folder.read_json("inputs.json"), checkpoint.get("identity"))
    load_weights(algorithm, checkpoint, model_only=False)
    step = max(checkpoint["step"], (folder.read_json("results.json") or {}).get("steps", 0))
    if step:
        planned = folder.read_settings().get("trainer", {}).get("steps", step)
        algorithm.set_progress(step - 1, max(planned, step))


def keep_backbone_settings(
    algorithm: Algorithm, inputs: dict[str, Any] | None, identity: dict[str, Any] | None
) -> None:
    """A run keeps the image size, the pooling and the norm that it started with.

    In format 1 those were not always the backbone's own.
    """
    if (backbone := backbone_in(algorithm.model)) is None:
        return
    if inputs and (form := inputs["inputs"])["kind"] == "images":
        keys = form.keys() & {"size", "crop", "stretch", "interpolation"}
        backbone.preprocessing = {key: form[key] for key in keys}
    if inputs and (plan := (inputs["model"] or {}).get("architecture")):
        backbone.pool.text_pooling = plan.get("pooling", "mean")
        backbone.description["architecture"] = plan
    if identity and algorithm.is_norm_default and algorithm.norm == backbone.default_norm:
        algorithm.norm = identity["norm"]


def _build(folder: RunFolder, trust_code: bool, model: torch.nn.Module | None) -> Algorithm:
    if (description := folder.read_json(python_runs.FILE)) is not None:
        return python_runs.algorithm_of(description, folder.path, trust_code, model)
    if folder.can_resume() and not is_command_config(folder.read_settings()):
        raise InputError(
            f"{folder.path} does not describe its algorithm. In Python, build one as for training, "
            "and call ml.load(run, algorithm=...). Predictor.from_algorithm takes the result."
        )
    config, stored = folder.read_config(), stored_inputs(folder)
    section = config["algorithm"]
    named = [section, stored["model"]] if model is None else [section]
    require_trust([*targets_in(named), *import_paths(section).values()], folder.config, trust_code)
    torch.default_generator.manual_seed(config["seed"])  # for frozen weights that were not stored
    model = model_from(stored["model"]) if model is None else model
    norm = config["model"].get("norm")
    algorithm = algorithm_from(section, model, norm, stored_target(stored))
    set_precision(algorithm, dtype_named(config["trainer"]["dtype"]))
    return algorithm
