"""The inner loop as a value: continuing it, and the same function in every grad mode."""

import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.core.kernels import keyed
from metalearn.inner.second_order import nodes_behind
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
    regression_tasks,
    tanh_network,
)

MODES = {"grad": nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}
modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def stream():
    x, y = torch.randn(80, 3, dtype=torch.float64), torch.randn(80, dtype=torch.float64)
    first = torch.randn(3, dtype=torch.float64, requires_grad=True)
    return (lambda weights, step: (x[step] @ weights["w"] - y[step]) ** 2), first


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("parts", [(5, 5), (40, 0, 35)])
def test_several_calls_equal_one_loop_of_momentum_written_out(parts, recompute):
    (loss_at, first), rule = stream(), ml.inner.SGD(0.02, momentum=0.8)
    weight, velocity = first, 0
    for step in range(sum(parts)):
        (slope,) = torch.autograd.grad(loss_at({"w": weight}, step), weight, create_graph=True)
        velocity = 0.8 * velocity + slope
        weight = weight - 0.02 * velocity
    state = ml.inner.start({"w": first}, rule)
    for steps in parts:
        state = ml.inner.advance(loss_at, state, rule, steps, recompute=recompute)
    assert state.step == sum(parts)
    found, expected = ((w, ml.grad(w.square().sum(), first)) for w in (state.weights["w"], weight))
    assert_same(found, expected)


def test_a_state_is_not_changed_and_can_be_continued_after_detach():
    (loss_at, first), rule = stream(), ml.inner.Adam(0.1)
    state = ml.inner.advance(loss_at, ml.inner.start({"w": first}, rule), rule, 3)
    once, twice, cut = (
        ml.inner.advance(loss_at, s, rule, 2) for s in (state, state, state.detach())
    )
    assert_same([twice.weights, cut.weights], [once.weights] * 2, 0)
    assert ml.grad(once.weights["w"].sum(), first).any()
    assert ml.grad(cut.weights["w"].sum(), first, unused="none") is None


def test_only_the_kind_of_rule_that_started_a_state_continues_it(tmp_path):
    (loss_at, first), inner = stream(), ml.inner
    state = inner.advance(loss_at, inner.start({"w": first}, inner.Adam(0.1)), inner.Adam(0.1), 2)
    state.save(tmp_path / "state.pt")
    for other in (inner.RMSprop(0.1), inner.Clipped(inner.SGD(0.1), norm=1.0), Gated()):
        for each in (state, inner.State.load(tmp_path / "state.pt")):
            with pytest.raises(ml.InputError, match=r"started by the rule Adam.*inner\.start"):
                inner.advance(loss_at, each, other, 1)
    found = inner.advance(loss_at, state, inner.Clipped(inner.Adam(0.2), norm=1e12), 1)
    assert_same(found.weights, inner.unroll(loss_at, {"w": first}, inner.Adam([0.1, 0.1, 0.2]), 3))


@pytest.mark.parametrize("steps", [3, 40])
def test_a_rule_that_keeps_state_on_the_side_is_refused_with_recompute(steps):
    class Momentum:
        velocity = 0

        def init(self, weights):
            return {}

        def update(self, weights, gradients, state, step):
            self.velocity = 0.5 * self.velocity + gradients["w"]
            return {"weights": {"w": weights["w"] - 0.01 * self.velocity}, "state": state}

    loss_at, first = stream()
    expected = ml.inner.unroll(loss_at, {"w": first}, ml.inner.SGD(0.01, momentum=0.5), steps)
    assert_same(ml.inner.unroll(loss_at, {"w": first}, Momentum(), steps), expected)
    with pytest.raises(ml.MetalearnError, match="advance"):
        ml.inner.unroll(loss_at, {"w": first}, Momentum(), steps, recompute=True)


class Memory(ml.nn.Module):
    """Fits a map from keys to inputs by one step, in its forward pass."""

    def __init__(self, way):
        super().__init__()
        self.key, self.out, self.way = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1), way
        self.matrix, self.shift = map(torch.nn.Parameter, (torch.randn(2, 2), torch.randn(2)))

    def forward(self, x):
        keys, first = self.key(x), {"matrix": 2 * self.matrix, "shift": self.shift}

        def loss_at(weights, step):
            return F.mse_loss(keys @ weights["matrix"] + weights["shift"], x)

        if self.way == "by hand":
            slope = 2 * (keys @ first["matrix"] + first["shift"] - x) / x.numel()
            fast = {"matrix": first["matrix"] - 0.3 * keys.T @ slope}
            fast["shift"] = first["shift"] - 0.3 * slope.sum(0)
        else:
            names = list(first) if self.way == "named" else None
            fast = ml.inner.unroll(loss_at, first, ml.inner.SGD(0.3), 1, adapt=names)
        return self.out(x @ fast["matrix"] + fast["shift"])


def twins(way):
    layers = Memory(way).double(), Memory("by hand").double()
    layers[1].load_state_dict(layers[0].state_dict())
    return layers


@modes
def test_a_loop_in_forward_is_the_same_function_in_every_mode(mode):
    (layer, by_hand), x = twins("named"), torch.randn(6, 2, dtype=torch.float64)
    with mode():
        found = layer(x * 1)
    assert_same(found, by_hand(x))
    assert found.requires_grad == (mode is nullcontext)


def test_without_gradients_a_plain_tensor_must_be_named():
    with torch.no_grad(), pytest.raises(ml.MetalearnError, match=r"'matrix'.*adapt=\["):
        Memory("unnamed")(torch.randn(6, 2))


@modes
@pytest.mark.parametrize("kind", [ml.MAML, ml.FOMAML, ml.ANIL, ml.Reptile, ml.MetaSGD, ml.R2D2])
def test_an_algorithm_adapts_a_model_with_its_own_loop_alike_in_every_mode(kind, mode):
    task, answers = regression_tasks().unbind()[0], []
    for layer in twins("unnamed"):
        algorithm = kind(layer, loss=F.mse_loss)
        with mode():
            answer = algorithm.predict(
                task.query_x, algorithm.adapt(task.support_x, task.support_y)
            )
            answers.append((answer, ml.evaluate(algorithm, [task]).per_task))
    assert_same(*answers)


def test_the_meta_gradient_passes_through_a_nested_loop():
    maml, tasks = ml.MAML(twins("unnamed")[0], loss=F.mse_loss, lr=0.1, steps=2), regression_tasks()
    assert_matches_finite_differences(maml, tasks.unbind()[0])
    assert_matches_loop(maml, tasks)
    assert_matches_loop(maml, tasks, "loop", recompute=True)


class Gated(torch.nn.Module):
    """A learnt rule: momentum through a gate that reads the gradient."""

    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.tensor([0.3, -4.0], dtype=torch.float64))

    def init(self, weights):
        return {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def update(self, weights, gradients, state, step):
        state = {name: 0.5 * state[name] + gradient for name, gradient in gradients.items()}
        rates = {
            n: (self.gate[0] * g.tanh() + self.gate[1]).sigmoid() for n, g in gradients.items()
        }
        return {"weights": {n: weights[n] - rates[n] * state[n] for n in state}, "state": state}


def test_a_learnt_rule_trains_from_a_frozen_start():
    model, tasks = tanh_network(), regression_tasks()
    maml, task = ml.MAML(model, loss=F.mse_loss, rule=Gated(), steps=3), tasks.unbind()[0]
    gate = maml.finished_rule.gate
    expected = ml.grad(maml(task), gate)
    model.requires_grad_(False)
    assert_same(ml.grad(maml(task), gate), expected)
    assert_matches_loop(maml, tasks)
    for first in (dict(model.named_parameters()), model.state_dict()):
        end = ml.inner.unroll(
            lambda w, step: maml.loss(w, task.support_x, task.support_y),
            first,
            maml.finished_rule,
            3,
        )
        assert_same(ml.grad(maml.loss(end, task.query_x, task.query_y), gate), expected)
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    with pytest.raises(ml.MetalearnError, match="Nothing can adapt"):
        ml.MAML(model, loss=F.mse_loss, rule=Gated(), freeze=["*"])(task)


def test_truncation_trains_a_rule_while_old_graphs_and_states_are_freed():
    (loss_at, first), rule = stream(), Gated()
    optimizer, state = torch.optim.SGD(rule.parameters(), 0.01), ml.inner.start({"w": first}, rule)
    sizes, earlier = [], []
    for _ in range(6):
        before, state = (
            rule.gate.detach().clone(),
            ml.inner.advance(loss_at, state.detach(), rule, 4),
        )
        sizes.append(len(nodes_behind(state.weights["w"].grad_fn, ())))
        earlier.append(weakref.ref(state.memory["w"].untyped_storage()))
        optimizer.zero_grad()
        loss_at(state.weights, state.step).backward()
        optimizer.step()
        assert (rule.gate != before).all()
    assert len(set(sizes)) == 1 and first.grad is None
    assert all(reference() is None for reference in earlier[:-2])


def test_a_saved_state_continues_exactly_and_carries_its_format(tmp_path):
    (loss_at, first), rule, path = stream(), ml.inner.Adam(0.1), tmp_path / "state.pt"
    with keyed(7):
        state = ml.inner.start({"w": first}, rule)

    def further(state):
        return ml.inner.advance(lambda w, step: loss_at(w, step) * torch.rand(()), state, rule, 3)

    (state := further(state)).save(path)
    assert_same(further(ml.inner.State.load(path)).weights, further(state).weights, 0)
    stored = torch.load(path)
    for change, message in (
        ({"format": stored["format"] + 1}, "Upgrade"),
        ({"kind": 0}, "no inner"),
    ):
        torch.save(stored | change, path)
        with pytest.raises(ml.InputError, match=message):
            ml.inner.State.load(path)
    with pytest.raises(ml.InputError, match="cannot be saved"):
        replace(state, memory={"w": first.max(0)}).save(path)
