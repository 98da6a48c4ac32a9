"""Turning what earlier releases stored into today's values, as it is read.

No other module asks for a file's format. When a default changes, a function here writes the old
default into older files, so that they behave as they did.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import dropwhile
from pathlib import Path

import torch

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, require_format
from metalearn.core.introspection import construction_of
from metalearn.core.trees import dotted
from metalearn.learner.algorithm import Algorithm
from metalearn.models.backbones import backbone
from metalearn.nn.wrappers import unwrapped
from metalearn.storage.describing import class_of, own_spec
from metalearn.storage.specs import Stored, model_spec, sections_in, targets_in
from metalearn.tasks import Mixed

#: The version of runs and predictors. Raise it when a stored value or a default changes meaning.
FORMAT = 3

_OLD_READING: dict[str, object] = {"keep_copies": True, "strict": False, "legacy": True}
#: For each class or kind of input, the arguments with which it behaves as before format 3.
OLD_DEFAULTS: dict[str, dict[str, object]] = {
    "images": {"bit_depth": 16, "legacy": True},
    "metalearn.tasks.Images": {"keep_copies": True, "bit_depth": 16, "legacy": True},
    **{f"metalearn.tasks.{n}": {"keep_copies": True} for n in ("Labelled", "Fixed", "Mixed")},
    "metalearn.tasks.Texts": _OLD_READING | {"length": 128},
    "metalearn.tasks.Table": _OLD_READING | {"sampling": "balanced"},
    "metalearn.models.Policy": {"compress_outliers": False},
    **{
        f"metalearn.rl.{name}": {"centre_rewards": False, "prepare_environment": False}
        for name in ("PolicyGradient", "MAMLTRPO", "MAMLVPG", "ProMP")
    },
}
_PRETRAINED = "metalearn.models.Pretrained"
_MOVED_LOSSES = {
    "metalearn.storage.rebuilding._cross_entropy": "torch.nn.functional.cross_entropy",
    "metalearn.storage.rebuilding._squared_error": "torch.nn.functional.mse_loss",
}


def upgraded(kind: str, content: Stored, file: str | Path) -> Stored:
    """Check the format of a file's content, and change the content in place to today's.

    Args:
        kind: ``"checkpoint"``, ``"predictor"``, or the stem of one of a run's other files.
    """
    if (version := require_format(content, FORMAT, file)) < FORMAT and kind in _UPGRADES:
        _UPGRADES[kind](content, version, Path(file))
    return content | {"format": FORMAT}


def keep_old_defaults(source: object) -> None:
    """Build a script's source again, in place, with the defaults that an older run started with."""
    if (made := construction_of(source)) is None:
        return
    for part in source.parts if isinstance(source, Mixed) else ():
        keep_old_defaults(part)
    path = f"metalearn.tasks.{made.owner.__name__}"
    given = {name: made.kwargs[name] for name in OLD_DEFAULTS[path] if name in made.kwargs}
    _fill_in_old_defaults(old := {"_target_": path} | given)
    del old["_target_"]
    if old != given:
        try:
            vars(made.owner)["__init__"](source, *made.args, **made.kwargs | old)
        except InputError as error:  # such as labels from an iterator, which is used up
            needed = ", ".join(f"{name}={value!r}" for name, value in old.items())
            raise InputError(f"To resume this older run, give {path} {needed}.") from error
        made.kwargs |= old


def keep_old_attributes(algorithm: Algorithm) -> None:
    """The same for a script's algorithm and model. Their descriptions record the values."""
    made, model = construction_of(algorithm), unwrapped(algorithm.model)
    for part, given in ((algorithm, made.kwargs if made else {}), (model, own_spec(model) or {})):
        for name, value in OLD_DEFAULTS.get(class_of(part)["_target_"], {}).items():
            if name not in given:
                vars(part)[name] = given[name] = value


def _config(config: Stored, version: int, file: Path) -> None:
    if not all(isinstance(config.get(name), dict) for name in ("data", "model", "algorithm")):
        return  # the notes of a user of Trainer
    before = dotted(config)
    _fill_in_old_defaults(config)
    data, outputs = config["data"], config["model"].get("outputs") or 0
    # The number of training ways that max_ways gave was stored only as the size of the head.
    ways, most = data.get("ways") or outputs, data.get("max_ways") or 0
    if ways < outputs <= most and not (data.get("train_ways") or data.get("variable")):
        data["train_ways"] = outputs
    if data.get("_target_") == "metalearn.tasks.Table":
        # Cells such as 8GB or 2024Q1 were read as categories, and are now numbers and dates.
        with suppress(OSError, ValueError):  # a run that was killed at once has no inputs.json
            features = json.loads(file.with_name("inputs.json").read_bytes())["inputs"]["features"]
            data["categorical"] = [f["name"] for f in features if f["kind"] == "text"]
    # Typing one of these values again must not count as a change when the run is resumed.
    after = dotted(config)
    config["composed_from"] = {"upgraded": {k: v for k, v in before.items() if after.get(k) != v}}


def _inputs(inputs: Stored, version: int, file: Path) -> None:
    inputs.setdefault("calibrate", False)
    inputs["legacy"] = True  # resuming keeps this, and calls keep_old_defaults
    _fill_in_old_defaults(inputs)


def _description(description: Stored, version: int, file: Path) -> None:
    description["model"] = _model(description["model"])
    if old := description["algorithm"]:
        rest = {"_partial_": False, "_args_": old["args"], "_attributes_": old["attributes"]}
        description["algorithm"] = old["maker"] | rest
    for section in list(sections_in(description["algorithm"])):
        if loss := _MOVED_LOSSES.get(section.get("_target_", "")):
            section["_target_"] = "metalearn.storage.loading.loss_of_scores"
            section["_args_"] = [{"_target_": loss, "_partial_": True}]
    _fill_in_old_defaults(description["algorithm"])


def _checkpoint(checkpoint: Stored, version: int, file: Path) -> None:
    if "trainer" not in checkpoint:
        return
    checkpoint.setdefault("device_random_states", [])
    if version < 2:  # the trainer itself kept what is now the state of a callback
        unlogged = checkpoint["trainer"].pop("unlogged")
        state = {"events": checkpoint.pop("events"), "unlogged": unlogged}
        checkpoint["callbacks"] = {"TensorBoard": state}


def _predictor(predictor: Stored, version: int, file: Path) -> None:
    if predictor.get("kind") != "predictor":
        return
    if version < 2:
        context = predictor.pop("context")
        predictor["wrapper"] = context and {"_target_": "metalearn.nn.WithContext", **context}
    predictor["model"] = _model(predictor["model"])
    _fill_in_old_defaults(predictor["inputs"])
    # Entries that did not apply were left out. A group without a name answers for every row.
    tasks = predictor.get("tasks") or {"names": [None], "weights": {}}
    nothing = [None] * len(tasks["names"])
    predictor["tasks"] = {"unadapted": [], "history": nothing, "scales": nothing} | tasks
    absent = dict.fromkeys(("ridge_head", "support", "intervals"))
    predictor |= absent | {"temperature": 1.0, "posteriors": nothing} | predictor
    if predictor["ridge_head"]:
        predictor["ridge_head"]["fits_tail"] = False


def _model(old: Stored | None) -> Stored | None:
    """Formats 1 and 2 held a configuration's section, or for a Python object a form of its own."""
    if old is None:
        return None
    _fill_in_old_defaults(old)
    if "_object_" not in old:
        return model_spec(old)
    head = {} if old["head_name"] is None else {"head_name": old["head_name"]}
    # The layers around a backbone are ours, and have changed since.
    structure = {} if _PRETRAINED in targets_in(old) else old["structure"]
    return old["_object_"] | {"_attributes_": head, "_structure_": structure}


def _fill_in_old_defaults(value: object) -> None:
    for section in list(sections_in(value)):
        path = section.get("_target_", section.get("kind"))
        section |= OLD_DEFAULTS.get(str(path), {}) | section
        if path in ("table", "text") and "name" not in section:  # a column has a kind too
            section["legacy"] = True
        if path == "metalearn.tasks.Table" and section["sampling"] == "balanced":
            section["sampling"] = "fully_balanced"
        if (plan := section.get("architecture")) and path == _PRETRAINED:
            count = section["tune"]
            plan |= {"tuned": _tuned(json.dumps(plan), count)} if count not in (0, "all") else {}


@cache
def _tuned(architecture: str, count: int) -> list[str]:
    """What ``tune`` trained: all from the last ``count`` items of the outermost lists of layers."""

    def blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for child in module.children():
            if isinstance(child, torch.nn.ModuleList | torch.nn.Sequential):
                yield from (block for block in child.children() if list(block.parameters()))
            else:
                yield from blocks(child)

    with random_state_kept():
        body = backbone(json.loads(architecture))
    first, names = next(list(blocks(body))[-count].parameters()), dict(body.named_parameters())
    return list(dropwhile(lambda name: names[name] is not first, names))


_UPGRADES: dict[str, Callable[[Stored, int, Path], None]] = {
    "config": _config,
    "inputs": _inputs,
    "description": _description,
    "checkpoint": _checkpoint,
    "predictor": _predictor,
}
