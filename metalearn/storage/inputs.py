"""What a run stores about its inputs, so that it can be adapted without its data."""

import inspect
from collections.abc import Mapping
from typing import Any

from metalearn.core.errors import InputError
from metalearn.learner.algorithm import Algorithm
from metalearn.nn.wrappers import unwrapped
from metalearn.storage import python_runs
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.targets import locate, require_trust
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.input_format import BUILT_IN_FORMATS, ItemFormat
from metalearn.tasks.source import InteractiveSource, facts_of
from metalearn.tasks.tensors import input_format_of


def inputs_of(algorithm: Algorithm, tasks: TaskSource) -> dict[str, Any]:
    """The content of a run's ``inputs.json``."""
    model, inputs, facts = unwrapped(algorithm.model), input_format_of(tasks), facts_of(tasks)
    return {
        "inputs": inputs.describe(),
        "calibrate": isinstance(inputs, ItemFormat),
        **tasks.task("train", 0).target.reported().describe(),
        "model": vars(model).get("description")
        if type(model).__module__.startswith("metalearn.")
        else None,
        **({"is_interactive": True} if isinstance(tasks, InteractiveSource) else {}),
        **({"has_variable_ways": True} if facts.has_variable_ways else {}),
        **(facts.findings.as_dict() if facts.findings else {}),
    }


def input_format_from(
    description: Mapping[str, Any], file: object, trust_code: bool
) -> InputFormat:
    """Rebuild a format from the result of its ``describe``, which was stored in ``file``."""
    settings = dict(description)
    kind = settings.pop("kind")
    if kind in BUILT_IN_FORMATS:
        return BUILT_IN_FORMATS[kind].from_settings(settings)
    if kind != "custom":
        raise InputError(f"{file} takes inputs of the unknown kind {kind!r}. Upgrade metalearn.")
    path = settings["_target_"]
    require_trust([path], file, trust_code)
    found = locate(f"The input format of {file}", path)
    if not (inspect.isclass(found) and issubclass(found, InputFormat)):
        raise InputError(f"{file} names {path!r}, which is not a subclass of InputFormat.")
    return found.from_settings(settings["settings"])


def stored_inputs(folder: RunFolder) -> dict[str, Any]:
    """The content of ``inputs.json``, with the model's description wherever the run keeps it."""
    if (stored := folder.read_json("inputs.json")) is None:
        raise InputError(f"{folder.path} has no inputs.json. Name the run_dir of a training run.")
    if (description := folder.read_json(python_runs.FILE)) is not None:
        return stored | {"model": description["model"]}
    return stored | {"model": stored["model"] or folder.read_config().get("model")}
