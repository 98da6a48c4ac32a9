"""Every fused kernel gives the true meta-gradient, in the loop and in a batch."""

import pytest
import torch
from torch import nn

import metalearn as ml
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
    regression_tasks,
)


class Over(nn.Module):
    """Runs a layer on 12 features, seen in another shape."""

    def __init__(self, layer, *shape, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.shape, self.call = layer, shape, call

    def forward(self, x):
        output = self.call(self.layer, x.view(len(x), *self.shape))
        return (output[0] if isinstance(output, tuple) else output).flatten(1)


def attend(layer, x):
    return layer(x, x, x, need_weights=False)


NORMS = {
    "layer_norm": lambda: nn.LayerNorm(12),
    "rms_norm": lambda: nn.RMSNorm(12),
    "group_norm": lambda: Over(nn.GroupNorm(2, 4), 4, 3),
    "instance_norm": lambda: Over(nn.InstanceNorm1d(3, affine=True), 3, 4),
}
LAYERS = NORMS | {
    "batch_norm": lambda: nn.BatchNorm1d(12),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 12)),
    "attention": lambda: Over(nn.MultiheadAttention(4, 2, batch_first=True), 3, 4, call=attend),
    "transformer": lambda: Over(nn.TransformerEncoderLayer(4, 2, 4, 0.2, batch_first=True), 3, 4),
    "lstm": lambda: Over(nn.LSTM(6, 6, 2, dropout=0.3, batch_first=True), 2, 6),
    "gru": lambda: Over(nn.GRU(6, 6, batch_first=True), 2, 6),
    "bilinear": lambda: Over(nn.Bilinear(12, 12, 12), 12, call=lambda layer, x: layer(x, x)),
    "transposed": lambda: Over(nn.ConvTranspose2d(2, 2, 3, padding=1), 2, 2, 3),
    "activations": lambda: nn.Sequential(
        nn.GELU(), nn.SiLU(), nn.Mish(), nn.ELU(), nn.PReLU(), nn.Softplus(), nn.LogSigmoid()
    ),
    "hard": lambda: nn.Sequential(nn.Hardswish(), nn.Hardsigmoid(), nn.ReLU(inplace=True)),
    "softmax": lambda: nn.Sequential(nn.Linear(12, 24), nn.GLU(), nn.Softmax(1), nn.LogSoftmax(1)),
}


def around(layer):
    return nn.Sequential(nn.Linear(2, 12), layer, nn.Tanh(), nn.Linear(12, 1)).double()


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_second_derivatives(make):
    maml, tasks = ml.MAML(around(make()), loss=nn.MSELoss(), lr=0.1), regression_tasks()
    assert_matches_finite_differences(maml, tasks.unbind()[0], entries=2)
    assert_matches_loop(maml, tasks)


@pytest.mark.parametrize("has_end", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_by_offsets_equal_torchs(mode, has_end):
    bag = nn.EmbeddingBag(5, 2, mode=mode, include_last_offset=has_end, padding_idx=1).double()
    ids, offsets = torch.tensor([0, 1, 4, 2, 2, 3]), torch.tensor([0, 3, 3, 6][: 3 + has_end])
    shares = torch.rand(6, dtype=torch.float64) if mode == "sum" else None
    assert_same(ml.nn.functional(bag)(ids, offsets, shares), bag(ids, offsets, shares))


def slope_objective(model, x, y, extras):
    x = x.detach().requires_grad_()
    slope = ml.grad(model(x), x, create_graph=True)
    return {"data": (model(x) - y).square().mean(), "slope": (slope - y).square().mean()}


@pytest.mark.parametrize("make", NORMS.values(), ids=NORMS)
def test_third_derivatives(make):
    model, tasks = around(make()), regression_tasks()
    assert_same(ml.nn.functional(model)(tasks.query_x[0]), model(tasks.query_x[0]))
    maml = ml.MAML(model, objective=slope_objective, lr=0.1)
    assert_matches_finite_differences(maml, tasks.unbind()[0], entries=2)
    assert_matches_loop(maml, tasks)


def test_batch_statistics_are_refused_where_the_loss_differentiates_by_the_input():
    model, task = around(nn.BatchNorm1d(12)), regression_tasks().unbind()[0]
    with pytest.raises(ml.MetalearnError, match="couple the points"):
        ml.MAML(model, objective=slope_objective)(task)
    frozen = ml.MAML(model, objective=slope_objective, norm="frozen")
    assert_matches_finite_differences(frozen, task, entries=2)
    assert ml.evaluate(frozen, [task]).loss.mean == pytest.approx(frozen(task).item())


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}])
def test_embeddings_batch(options):
    model = nn.Sequential(nn.Embedding(5, 2, **options), nn.Flatten(), nn.Linear(6, 1)).double()
    tokens, y = torch.randint(5, (2, 3, 4, 3)), torch.randn(2, 3, 4, 1).double()
    assert_matches_loop(
        ml.MAML(model, loss=nn.MSELoss()), ml.Task(tokens[0], y[0], tokens[1], y[1])
    )
