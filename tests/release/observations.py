"""What a program can observe of a release, through its public interface alone.

``record.py`` stores these observations, and ``test_release.py`` makes them again and compares.
"""

import contextlib
import inspect
import io
import math
import re
import shlex

import torch
import torch.nn.functional as F
import yaml

import metalearn as ml
from metalearn.cli import main

COMMANDS = ["evaluate", "check", "compare", "adapt", "predict", "export"]
NEEDED = {
    "data=images": "data.root=x",
    "experiment=images": "data.root=x",
    "data=table": "data.root=x data.task_column=t data.target_column=y",
    "experiment=table": "data.root=x data.task_column=t data.target_column=y",
}
ALGORITHMS = {
    "ANIL": {"steps": 2, "lr": 0.1},
    "BOIL": {"steps": 2, "lr": 0.1},
    "CAVIA": {"steps": 2, "context_size": 2},
    "FOMAML": {"steps": 2, "lr": 0.1, "rule": "adam"},
    "FineTune": {"steps": 2, "lr": 0.1, "classes": 4},
    "IMAML": {"steps": 3, "lr": 0.1, "damping": 1.0, "adapt": ["1.*", "4.*"]},
    "MAML": {"steps": 3, "lr": 0.1, "truncate": 2, "clip_norm": 1.0, "learn_rates": True},
    "MAMLPlusPlus": {"steps": 2, "lr": 0.1},
    "MetaCurvature": {"steps": 2, "lr": 0.1},
    "MetaSGD": {"steps": 2, "lr": 0.1},
    "ProtoMAML": {"steps": 2, "lr": 0.1, "learn_scale": True, "adapt": ["1.*", "4.*"]},
    "ProtoNet": {"learn_scale": True},
    "R2D2": {},
    "Reptile": {"steps": 3, "lr": 0.1, "batch_size": 4},
}
VARIANTS = ["transductive", "support", "running", "tracked", "pruned"]


def run(line):
    """The standard output of a command that must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main(shlex.split(line))
        except SystemExit as end:
            status = end.code
    assert not status, line
    return output.getvalue()


def arguments_of(function):
    """``{name: [place or None, default]}``, with those that ``**options`` hands to a base class."""
    owners = function.__mro__[:-1] if inspect.isclass(function) else ()
    functions = [vars(owner)["__init__"] for owner in owners if "__init__" in vars(owner)]
    found = {}
    for each in functions or [function]:
        parameters = [p for p in inspect.signature(each).parameters.values() if p.name != "self"]
        for place, p in enumerate(parameters):
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                default = "required" if p.default is p.empty else repr(p.default)
                found.setdefault(p.name, [None if p.kind is p.KEYWORD_ONLY else place, default])
        code = getattr(inspect.unwrap(each), "__code__", None)  # a signature may spell them out
        if not (code and code.co_flags & inspect.CO_VARKEYWORDS):
            break
    return found


def _is_refused(algorithm, argument):
    try:
        algorithm(torch.nn.Linear(1, 1), **{"loss": F.mse_loss, argument: None})
    except (ml.MetalearnError, TypeError) as error:
        return "does not apply" in str(error)
    return False


def signatures():
    """The arguments of each public name, and of each public method that the package defines."""
    found = {}
    for module in (ml, ml.nn, ml.inner, ml.models, ml.tasks):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not callable(value):
                continue
            found[path] = arguments_of(value) if name != "MetalearnError" else {}
            if name in ALGORITHMS:
                found[path] = {k: v for k, v in found[path].items() if not _is_refused(value, k)}
            for member in dir(value) if inspect.isclass(value) else ():
                method = getattr(value, member)
                owner = getattr(getattr(method, "fget", method), "__module__", None) or ""
                is_public = not member.startswith("_") or member == "__call__"
                if is_public and owner.startswith("metalearn"):
                    found[f"{path}.{member}"] = arguments_of(method) if callable(method) else {}
    return found


def flags(command):
    text = run("train --hydra-help" if command == "train" else f"{command} --help")
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)))


def group_options():
    rows = re.findall(r"^(\w+): (\w.*)$", run("train --help").partition("== Keys")[0], re.M)
    return [f"{group}={option}" for group, options in rows for option in options.split(", ")]


def configuration(option):
    """The keys and values that one option of a group gives."""

    def flat(values, prefix=""):
        for key, value in values.items():
            is_section = isinstance(value, dict)
            yield from flat(value, f"{prefix}{key}.") if is_section else [(prefix + key, value)]

    text = run(f"train {option} {NEEDED.get(option, '')} --cfg job --resolve")
    return {key: value for key, value in flat(yaml.safe_load(text)) if key != "data.root"}


def _numbers(seed, *shape):
    """The same in every version of torch, which a random generator does not promise."""
    places = torch.arange(math.prod(shape), dtype=torch.float64)
    return (1000 * (places * 12.9898 + seed).sin()).sin().reshape(shape)


def meta_gradient(name, variant):
    """A projection of each gradient and buffer, the metrics, and the loss after each step."""
    layers = torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Tanh()
    dropout = torch.nn.Dropout(0.2 if variant in ("transductive", "pruned") else 0.0)
    model = torch.nn.Sequential(*layers, dropout, torch.nn.Linear(5, 3)).double()
    norm = "transductive" if variant == "pruned" else variant
    algorithm = getattr(ml, name)(model, loss=F.cross_entropy, norm=norm, **ALGORITHMS[name])
    with torch.no_grad():
        for seed, parameter in enumerate(algorithm.parameters()):
            parameter.copy_(0.5 * _numbers(seed, *parameter.shape))
    if variant == "pruned":
        ml.Pruner(algorithm, torch.optim.SGD(algorithm.parameters())).prune(0.3)
    y, classes = torch.arange(3).repeat(2, 2), torch.tensor([[0, 1, 2], [3, 1, 0]])
    x = _numbers(100, 2, 2, 6, 3)
    tasks = ml.Task(x[0], y, x[1], y, ways=3, key=torch.arange(2), extras={"classes": classes})
    metrics = ml.MetaGradient(algorithm, execution="loop")(tasks)
    tensors = {key: p.grad for key, p in algorithm.named_parameters() if p.grad is not None}
    tensors |= dict(algorithm.named_buffers()) | metrics
    found = {key: (t * _numbers(200, *t.shape)).sum().item() for key, t in tensors.items()}
    by_step = ml.evaluate(algorithm, tasks, execution="loop").loss.by_step
    return found | {f"loss at step {step}": loss for step, loss in enumerate(by_step)}
