"""Models composed at random from many layers and wrappers, held to finite differences."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import metalearn as ml
from tests.support import assert_same, meta_gradient

#: Every layer maps (examples, SIZE, SIZE) to the same, so any axis may be the channels or the time.
SIZE = 4


class Calling(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


def linear():
    return nn.Linear(SIZE, SIZE)


def as_image(layer):
    return Calling(lambda x, f: f(x.unflatten(2, (2, 2))).flatten(2), layer)


def recurrent(cls, **options):
    layer = cls(SIZE, SIZE // (1 + options.get("bidirectional", 0)), batch_first=True, **options)
    return Calling(lambda x, f: f(x)[0], layer)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def pruned():
    return prune.random_unstructured(linear(), "weight", 0.3)


def transformer(**options):
    return nn.TransformerEncoderLayer(SIZE, 2, 6, activation="gelu", batch_first=True, **options)


LAYERS = {
    "linear": linear,
    "convolution": lambda: nn.Conv1d(SIZE, SIZE, 3, padding=1, groups=2),
    "transposed convolution": lambda: as_image(nn.ConvTranspose2d(SIZE, SIZE, 3, padding=1)),
    "batch norm": lambda: nn.BatchNorm1d(SIZE),
    "batch norm 2d": lambda: as_image(nn.BatchNorm2d(SIZE, momentum=None)),
    "layer norm": lambda: nn.LayerNorm(SIZE),
    "group norm": lambda: nn.GroupNorm(2, SIZE),
    "instance norm": lambda: nn.InstanceNorm1d(SIZE, affine=True, track_running_stats=True),
    "rms norm": lambda: nn.RMSNorm(SIZE),
    "response norm": lambda: nn.Sequential(linear(), nn.LocalResponseNorm(2)),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "weight norm hook": lambda: nn.utils.weight_norm(linear()),
    # In eval mode, since finite differences would also move the power iteration's vectors.
    "spectral norm": lambda: parametrizations.spectral_norm(linear()).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(linear(), orthogonal_map="cayley"),
    "parametrization": lambda: parametrize.register_parametrization(
        linear(), "weight", Symmetric()
    ),
    "pruning hook": pruned,
    "tied": tied,
    "dropout": lambda: nn.Sequential(linear(), nn.Dropout(0.2)),
    "global pooling": lambda: Calling(
        lambda x, f: x + F.adaptive_avg_pool2d(f(x).unflatten(1, (2, 2)).movedim(3, 1), 1)[..., 0],
        linear(),
    ),
    "prelu": lambda: nn.PReLU(SIZE),
    "rnn": partial(recurrent, nn.RNN),
    "gru": partial(recurrent, nn.GRU, bidirectional=True),
    "lstm": partial(recurrent, nn.LSTM),
    "lstm with dropout": partial(recurrent, nn.LSTM, num_layers=2, dropout=0.2),
    "cell": lambda: Calling(lambda x, f: x + f(x[:, 0])[0][:, None], nn.LSTMCell(SIZE, SIZE)),
    "attention": lambda: Calling(lambda x, f: f(x, x, x)[0], nn.MultiheadAttention(SIZE, 2)),
    "causal attention": lambda: Calling(
        lambda x, f: F.scaled_dot_product_attention(f(x), x, x, is_causal=True), linear()
    ),
    "transformer": partial(transformer, dropout=0.1),
}


def hooked(layer):
    layer.register_forward_pre_hook(lambda module, args: (args[0] / 2,))
    layer.register_forward_hook(lambda module, args, y: y + next(module.parameters()).mean())
    return layer


WRAPPERS = {
    "plain": lambda layer: layer,
    "residual": partial(Calling, lambda x, f: x + f(x)),
    "used twice": partial(Calling, lambda x, f: f(f(x).tanh())),
    "frozen": lambda layer: layer.requires_grad_(False),
    "hooks": hooked,
    "checkpoint": partial(Calling, lambda x, f: checkpoint(f, x, use_reentrant=False)),
    "reentrant checkpoint": partial(Calling, lambda x, f: checkpoint(f, x, use_reentrant=True)),
    "checkpoint_sequential": partial(
        Calling, lambda x, f: checkpoint_sequential([f, torch.tanh], 2, x, use_reentrant=False)
    ),
}
METHODS = [ml.MAML, ml.MetaSGD, ml.ANIL, ml.BOIL, partial(ml.MAML, rule_options={"momentum": 0.5})]


def composed(seed, names):
    """An algorithm on these layers, each in two random wrappers, and two tasks for it."""
    draw, parts = random.Random(seed), [linear()]
    for name in names:
        layer = LAYERS[name]()
        for wrapper in draw.choices(list(WRAPPERS), k=2):
            print(name, "in", wrapper)
            layer = WRAPPERS[wrapper](layer)
        parts += [layer, nn.Tanh()]
    model = nn.Sequential(*parts, nn.Flatten(), nn.Linear(SIZE * SIZE, 1)).double()
    norm = draw.choice(["transductive", "support", "running"])
    algorithm = draw.choice(METHODS)(model, loss=F.mse_loss, lr=0.1, steps=2, norm=norm).double()
    x, y = torch.randn(2, 2, 3, SIZE, SIZE).double(), torch.randn(2, 2, 3, 1).double()
    return algorithm, ml.Task(x[0], y[0], x[1], y[1], key=torch.arange(2))


def slope(algorithm, tasks, direction, size=1e-6):
    sides = []
    for shift in (size, -size):
        start = {p: p.detach().clone() for p in direction}
        for parameter, change in direction.items():
            parameter.data += shift * change
        losses = [algorithm.objective(task).losses.values() for task in tasks.unbind()]
        sides.append(sum(map(sum, losses)).item() / len(losses))
        for parameter, values in start.items():
            parameter.data.copy_(values)
    return (sides[0] - sides[1]) / (2 * size)


def assert_exact(algorithm, tasks, executions, recomputes=(False, True)):
    direction = {p: torch.randn_like(p) for p in algorithm.parameters() if p.requires_grad}
    start = {name: buffer.clone() for name, buffer in algorithm.named_buffers()}
    expected, first = slope(algorithm, tasks, direction), None
    for execution in executions:
        for recompute in recomputes:
            found = meta_gradient(algorithm, tasks, execution, recompute=recompute)
            along = sum((p.grad * d).sum() for p, d in direction.items() if p.grad is not None)
            assert along.item() == pytest.approx(expected, rel=1e-5, abs=1e-7), (
                execution,
                recompute,
            )
            for name, buffer in algorithm.named_buffers():
                found[name] = buffer.clone()
                buffer.copy_(start[name])
            assert_same(found, first := first or found)


def groups_of_layers(seed):
    """Every layer once, in threes."""
    names = random.Random(seed).sample(list(LAYERS), len(LAYERS))
    return [names[start : start + 3] for start in range(0, len(names), 3)]


pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@pytest.mark.parametrize(("seed", "names"), list(enumerate(groups_of_layers(0))), ids=str)
def test_every_execution_agrees_with_finite_differences(seed, names):
    assert_exact(*composed(seed, names), ["loop", "batched"])


@pytest.mark.slow
def test_the_compiled_execution_agrees_too():
    assert_exact(*composed(0, ["layer norm"]), ["compiled"], recomputes=[False])
