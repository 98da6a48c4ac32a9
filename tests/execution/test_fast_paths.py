"""Padding, scanned recurrent layers, numbers as inputs and embedding once, against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import metalearn as ml
from metalearn.execution import runner
from metalearn.execution.graph import program, scanning
from tests.execution.references import assert_exact, plain_gradient
from tests.support import (
    assert_matches_finite_differences,
    assert_same,
    class_tasks,
    gradients_of,
    meta_gradient,
    regression_tasks,
    tanh_network,
)


def ragged(ways=None, sizes=((3, 9), (4, 2), (7, 7), (12, 3), (5, 6))):
    def examples(count):
        y = torch.arange(count) % ways if ways else torch.randn(count, 1).double()
        return torch.randn(count, 2).double(), y

    return [ml.Task(*examples(a), *examples(b), ways=ways, key=a) for a, b in sizes]


def one_by_one(algorithm, tasks):
    """Autograd on each task as it is. The first task's gradient is held to finite differences."""
    assert_matches_finite_differences(algorithm, tasks[0], entries=1)
    algorithm.zero_grad()
    torch.stack([algorithm(task) for task in tasks]).mean().backward()
    return gradients_of(algorithm)


def batches_run(algorithm, tasks):
    """Set the gradients, and return the tasks and support rows of each batch that ran."""
    shapes, run_batched = [], runner.run_batched

    def spy(plan, state, batch, progress):
        shapes.append(tuple(batch.support_x.shape[:2]))
        return run_batched(plan, state, batch, progress)

    algorithm.zero_grad()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "run_batched", spy)
        ml.MetaGradient(algorithm, execution="batched")(tasks)
    return shapes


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
    "batch norm": lambda: (
        ml.MAML(classifier(norm="batch"), loss=F.cross_entropy, norm="transductive"),
        3,
    ),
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
    expected = one_by_one(algorithm, tasks)
    apart = [(1, len(task.support_x)) for task in tasks]
    assert batches_run(algorithm, tasks) == ([(5, 16)] if name in PADDED else apart)
    assert_same(gradients_of(algorithm), expected)


SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(st.lists(SIZES, min_size=4, max_size=6, unique=True))
def test_padding_is_exact_for_any_sizes(sizes):
    model, tasks = classifier(), ragged(3, sizes)
    expected = plain_gradient(model, F.cross_entropy, tasks, lr=0.1, steps=1)
    ((count, rows),) = batches_run(ml.MAML(model, loss=F.cross_entropy, lr=0.1), tasks)
    assert count == len(sizes) and rows >= max(sizes)[0]
    assert_same(gradients_of(model), expected)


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
def test_a_scanned_recurrent_layer_is_exact(kind, options, monkeypatch):
    scans, run = [], scanning._Scan.run
    monkeypatch.setattr(scanning._Scan, "run", lambda *a: scans.append(a[-1]) or run(*a))
    model, tasks = Recurrent(kind, **options), class_tasks((9, 2))
    assert_exact(model, F.cross_entropy, tasks, lr=0.3, steps=2, recompute=kind is torch.nn.GRU)
    assert [3] in scans  # for all the tasks at once


def test_what_is_compiled_does_not_grow_with_the_sequence(monkeypatch):
    def operators(length):
        graphs, build = [], program._batched_graph
        with monkeypatch.context() as patch:
            patch.setattr(
                program, "_batched_graph", lambda *a: graphs.append(build(*a)) or graphs[-1]
            )
            maml = ml.MAML(Recurrent(torch.nn.LSTM).double(), loss=F.cross_entropy)
            ml.MetaGradient(maml, execution="batched")(class_tasks((length, 2)))
        return sum(len(each.graph.nodes) for each in graphs)

    assert operators(10) == operators(40) > 0


def test_other_float_settings_reuse_the_compiled_code(compiled_graphs, tmp_path):
    tasks, counts = regression_tasks(count=1), []

    def assert_exact_with(momentum, decay, norm, value):
        options = {"momentum": momentum, "weight_decay": decay}
        model = torch.nn.Linear(2, 1).double()
        maml = ml.MAML(
            model, loss=F.mse_loss, steps=2, rule_options=options, clip_norm=norm, clip_value=value
        )
        expected = one_by_one(maml, tasks.unbind())
        meta_gradient(maml, tasks, "compiled")
        assert_same(gradients_of(maml), expected)
        counts.append(len(compiled_graphs))

    assert_exact_with(0.91, 0.011, 0.31, 0.21)
    assert_exact_with(0.52, 0.22, 3, 0.12)
    for path in tmp_path.rglob("*.so"):  # damage that would still load
        path.write_text("-1")
    assert_exact_with(0.52, 0.22, 3, 0.12)
    assert 0 < counts[0] == counts[1] == counts[2] / 2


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
    algorithm.eval()
    with torch.no_grad():
        placed = [task.to(dtype=torch.float64) for task in tasks]
        scores = [algorithm.score_queries(algorithm.adapt_to(task), task) for task in placed]
    expected = torch.stack([score.metrics["loss"] for score in scores])
    last = model.body[4]
    last.forward = lambda x, run=last.forward: rows.append(len(x)) or run(x)
    assert_same(ml.evaluate(algorithm, tasks, execution="loop").per_task["loss"][:, -1], expected)
    assert rows and (sum(rows) < 40 * 15) == is_once
