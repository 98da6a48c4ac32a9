import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

import metalearn as ml
from metalearn.inner import SGD, unroll
from tests.support import assert_same, meta_gradient, regression_tasks, tanh_network


def test_a_weight_computed_from_another_gets_its_own_partial_derivative():
    a = torch.tensor(1.0, requires_grad=True)
    end = unroll(lambda w, step: w["a"] + w["b"], {"a": a, "b": 5 * a}, SGD(1.0), steps=1)
    assert (end["a"].item(), end["b"].item()) == (0, 4)


def test_a_rule_carries_its_state_and_its_rate_is_differentiable():
    class Momentum:
        def init(self, weights):
            return 0.0

        def update(self, weights, gradients, state, step):
            velocity = 0.5 * state + gradients["w"]
            return {"weights": {"w": weights["w"] - rate * velocity}, "state": velocity}

    rate, w = torch.tensor(0.25, requires_grad=True), torch.tensor(0.0, requires_grad=True)
    end = unroll(lambda weights, step: 2 * weights["w"], {"w": w}, Momentum(), steps=2)
    assert (end["w"].item(), ml.grad(end["w"], rate).item()) == (-1.25, -5)


def test_without_a_graph_earlier_steps_are_freed():
    alive, seen = [], []

    def loss_at(weights, step):
        seen.append(weakref.ref(weights["w"]))
        alive.append(sum(reference() is not None for reference in seen))
        return weights["w"].square().sum()

    with torch.no_grad():
        end = unroll(loss_at, {"w": torch.ones(1).requires_grad_()}, SGD(0.25), steps=10)
    assert max(alive) <= 2
    assert (end["w"].item(), end["w"].requires_grad) == (0.5**10, False)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize("execution", ["loop", "batched", "auto"])
def test_a_once_differentiable_backward_is_an_error_at_second_order_only(execution):
    def loss(prediction, y):
        return Square.apply(prediction - y).mean()

    model, tasks = tanh_network(), regression_tasks()
    with pytest.raises(ml.MetalearnError, match=r"Square\.backward is once_differentiable"):
        meta_gradient(ml.MAML(model, loss=loss), tasks, execution)
    expected = meta_gradient(ml.MAML(model, loss=F.mse_loss, first_order=True), tasks)
    assert_same(
        meta_gradient(ml.MAML(model, loss=loss, first_order=True), tasks, execution), expected
    )


def test_a_compiled_region_is_an_error():
    loss = torch.compile(
        lambda prediction, y: (prediction - y).square().mean(), backend="aot_eager"
    )
    with pytest.raises(ml.MetalearnError, match=r"torch\.compile"):
        ml.MAML(tanh_network(), loss=loss)(regression_tasks().unbind()[0])


def test_a_compiled_loss_gives_the_plain_value_at_first_order():
    def loss(prediction, y):
        return (prediction - y).sin().square().mean()

    model, task = tanh_network(), regression_tasks().unbind()[0]
    losses = loss, torch.compile(loss, backend="aot_eager")
    torch.testing.assert_close(*(ml.FOMAML(model, loss=each)(task) for each in losses))


def test_a_detached_loss_is_an_error():
    maml = ml.MAML(tanh_network(), loss=lambda prediction, y: F.mse_loss(prediction.detach(), y))
    with pytest.raises(ml.MetalearnError, match="detach"):
        maml(regression_tasks().unbind()[0])
