"""What a program can observe of a release, through its public interface alone.

``record.py`` stores these observations, and ``test_release.py`` makes them again and compares.
"""

import contextlib
import io
import math
import shlex

import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.cli import main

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
