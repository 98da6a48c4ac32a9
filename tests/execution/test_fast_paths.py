"""Padding, scanned recurrent layers, numbers as inputs and embedding once, against the loop."""

import logging

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import metalearn as ml
from metalearn.execution import torch_internals
from metalearn.execution.padding import Padding
from tests.support import (
    assert_matches_loop,
    assert_same,
    class_tasks,
    meta_gradient,
    regression_tasks,
    tanh_network,
)


def ragged(ways=None, sizes=((3, 9), (4, 2), (7, 7), (12, 3), (5, 6))):
    def examples(count):
        y = torch.arange(count) % ways if ways else torch.randn(count, 1).double()
        return torch.randn(count, 2).double(), y

    return [ml.Task(*examples(a), *examples(b), ways=ways, key=a) for a, b in sizes]


def is_padded(algorithm, tasks):
    gradient = ml.MetaGradient(algorithm)
    assert isinstance(gradient._padding, Padding)
    return isinstance(gradient._padding(tasks), ml.Task)


def classifier(**options):
    return ml.models.MLP(2, 3, hidden=[5], activation="tanh", **options).double()


CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0]).double()
PADDED = {
    "squared error": lambda: (ml.MAML(tanh_network(), loss=torch.nn.MSELoss(), steps=2), None),
    "a written mean": lambda: (
        ml.MetaSGD(tanh_network(), loss=lambda p, y: (p - y).abs().mean()),
        None,
    ),
    "a sum": lambda: (ml.ANIL(tanh_network(), loss=torch.nn.HuberLoss("sum")), None),
    "dropout": lambda: (ml.MAML(classifier(dropout=0.3, norm="layer"), loss=F.cross_entropy), 3),
    "class weights": lambda: (
        ml.MAML(classifier(), loss=torch.nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=1)),
        3,
    ),
}
NOT_PADDED = {
    "batch norm": lambda: (ml.MAML(classifier(norm="batch"), loss=F.cross_entropy), 3),
    "prototypes": lambda: (ml.ProtoMAML(classifier(), loss=F.cross_entropy), 3),
    "ridge": lambda: (ml.R2D2(tanh_network(), loss=F.mse_loss), None),
    "mini-batches": lambda: (ml.MAML(tanh_network(), loss=F.mse_loss, batch_size=2), None),
    "a count": lambda: (
        ml.MAML(tanh_network(), loss=lambda p, y: (p - y).square().sum() / len(y)),
        None,
    ),
    "a spread": lambda: (ml.MAML(tanh_network(), loss=lambda p, y: (p - y).std()), None),
    "a maximum": lambda: (ml.MAML(tanh_network(), loss=lambda p, y: (p - y).square().max()), None),
}


@pytest.mark.parametrize("name", PADDED | NOT_PADDED)
def test_tasks_are_padded_only_where_that_is_exact(name):
    algorithm, ways = (PADDED | NOT_PADDED)[name]()
    tasks = ragged(ways)
    assert is_padded(algorithm, tasks) == (name in PADDED)
    assert_matches_loop(algorithm, tasks, "batched" if name in PADDED else "auto")


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=4, max_size=6))
def test_padding_is_exact_for_any_sizes(sizes):
    algorithm, ways = PADDED["dropout"]()
    assert_matches_loop(algorithm, ragged(ways, sizes), "auto")


class Recurrent(torch.nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layers, self.head = kind(2, 3, **options), torch.nn.Linear(3, 3)

    def forward(self, x):
        is_first = self.layers.batch_first
        outputs, end = self.layers(x if is_first else x.transpose(0, 1))
        last = end[1] if isinstance(end, tuple) else end
        return self.head(outputs.mean(int(is_first))[:, -3:] + last[0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.nn.LSTM, {"batch_first": True}),
        (torch.nn.LSTM, {"num_layers": 2, "bias": False}),
        (torch.nn.GRU, {"bidirectional": True}),
        (torch.nn.RNN, {"nonlinearity": "relu", "batch_first": True}),
    ],
)
def test_a_scanned_recurrent_layer_is_exact(kind, options, caplog):
    caplog.set_level(logging.INFO)
    maml = ml.MAML(Recurrent(kind, **options).double(), loss=F.cross_entropy, lr=0.3, steps=2)
    assert_matches_loop(maml, class_tasks((9, 2)), recompute=kind is torch.nn.GRU)
    assert "Tracing every step" not in caplog.text


def test_a_recurrent_layers_graph_does_not_grow_with_the_sequence():
    def operators(length):
        maml = ml.MAML(Recurrent(torch.nn.LSTM).double(), loss=F.cross_entropy)
        gradient = ml.MetaGradient(maml, execution="batched")
        gradient(class_tasks((length, 2)))
        ((_, plan),) = gradient._runner._plans.values()
        return len(plan._graph.graph.nodes)

    assert operators(10) == operators(40)


@pytest.mark.slow
def test_other_float_settings_reuse_the_compiled_code(monkeypatch):
    compiled, compile_graph, tasks = [], torch_internals.compile_graph, regression_tasks()
    monkeypatch.setattr(
        torch_internals, "compile_graph", lambda *a: compiled.append(1) or compile_graph(*a)
    )
    counts = []
    for momentum, decay, norm, value in ((0.91, 0.011, 0.31, 0.21), (0.52, 0.22, 3, 0.12)):
        options = {"momentum": momentum, "weight_decay": decay}
        model = torch.nn.Linear(2, 1).double()
        maml = ml.MAML(
            model, loss=F.mse_loss, steps=2, rule_options=options, clip_norm=norm, clip_value=value
        )
        assert_same(meta_gradient(maml, tasks, "compiled"), meta_gradient(maml, tasks))
        counts.append(len(compiled))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("kind", "norm", "is_once"),
    [
        (ml.ProtoNet, "running", True),
        (ml.ANIL, "frozen", True),
        (ml.ANIL, "transductive", False),
        (ml.MAML, "running", False),
    ],
)
def test_evaluation_embeds_each_example_once_where_that_is_exact(kind, norm, is_once):
    model = ml.models.MLP(500, 3, hidden=[500, 4], norm="batch").double()
    source = ml.tasks.Labelled(torch.randn(150, 500), torch.arange(150) % 15, ways=3)
    algorithm, tasks, rows = (
        kind(model, loss=F.cross_entropy, norm=norm),
        source.sample("test", range(40)),
        [],
    )
    expected = [ml.evaluate(algorithm, [task], execution="loop").per_task["loss"] for task in tasks]
    last = model.body[4]
    last.forward = lambda x, run=last.forward: rows.append(len(x)) or run(x)
    assert_same(
        ml.evaluate(algorithm, tasks, execution="loop").per_task["loss"], torch.cat(expected)
    )
    assert (sum(rows) < 40 * 15) == is_once
