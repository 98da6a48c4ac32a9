"""Custom autograd functions, against MAML in plain torch on the equal built-in operators."""

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.custom_functions import Applying, DeclaredReverse, Sigmoid, SineAndSign, ThroughNumpy
from tests.execution.references import plain_gradient
from tests.support import assert_same, gradients_of, regression_tasks, tanh_network


def straight_through(x):
    x = x.clamp(-1, 1)
    return x + (((x + 1) * 127.5).round() / 127.5 - 1 - x).detach()


#: Each beside the same thing in torch's own operators.
PAIRS = {
    "sigmoid": (Sigmoid.apply, torch.sigmoid),
    "several outputs": (lambda x: SineAndSign.apply(x, 2.0)[0], lambda x: 2 * x.sin()),
    "quantiser": (ml.nn.Quantizer(), straight_through),
    "stop": (lambda x: x * ml.nn.stop_gradient(x), lambda x: x * x.detach()),
    "reversed": (DeclaredReverse.apply, lambda x: 2 * x.detach() - x),
}


def problem(functions):
    torch.manual_seed(0)
    return tanh_network(*map(Applying, functions)), regression_tasks()


def assert_same_gradient(custom, native, execution, ran_as=None):
    model, tasks = problem(custom)
    step = ml.MetaGradient(
        ml.MAML(model, loss=F.mse_loss, lr=0.1), execution=execution, expected_calls=1000
    )
    step(tasks)
    assert step.execution == (ran_as or execution)
    assert_same(gradients_of(model), plain_gradient(problem(native)[0], F.mse_loss, tasks, 0.1, 1))


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize(("custom", "native"), PAIRS.values(), ids=PAIRS)
def test_a_custom_function_is_honoured(custom, native, execution):
    assert_same_gradient([custom], [native], execution)


def test_a_graph_holds_a_custom_functions_operators_and_does_not_call_it(monkeypatch):
    model, tasks = problem([Sigmoid.apply])
    step = ml.MetaGradient(ml.MAML(model, loss=F.mse_loss), execution="batched")
    step(tasks), step(tasks)  # these also run the code, to compare
    monkeypatch.delattr(Sigmoid, "forward")
    monkeypatch.delattr(Sigmoid, "backward")
    model.zero_grad()
    step(tasks)
    expected = plain_gradient(problem([torch.sigmoid])[0], F.mse_loss, tasks, 0.01, 1)
    assert_same(gradients_of(model), expected)


@pytest.mark.slow
def test_they_all_compile():
    assert_same_gradient(*zip(*PAIRS.values(), strict=True), "compiled")


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize("shift", [1926, -1926])
def test_a_sigmoid_that_saves_its_output_stays_finite(shift, execution):
    custom, native = (lambda x, f=f: f(x + shift) for f in (Sigmoid.apply, torch.sigmoid))
    assert_same_gradient([custom], [native], execution)


def test_one_that_cannot_be_batched_runs_in_the_loop(caplog):
    with pytest.raises(ml.MetalearnError, match="numpy"):
        assert_same_gradient([ThroughNumpy.apply], [torch.sigmoid], "batched")
    assert_same_gradient([ThroughNumpy.apply], [torch.sigmoid], "auto", ran_as="loop")
    assert "cannot run this" in caplog.text


def test_the_quantiser_has_256_levels():
    assert len(ml.nn.Quantizer()(torch.linspace(-2, 2, 10_000)).unique()) == 256
