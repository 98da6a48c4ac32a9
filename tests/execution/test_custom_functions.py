import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.custom_functions import Applying, DeclaredReverse, Sigmoid, SineAndSign, ThroughNumpy
from tests.support import assert_same, meta_gradient, regression_tasks, tanh_network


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


def gradient_with(functions, execution):
    torch.manual_seed(0)
    maml = ml.MAML(tanh_network(*map(Applying, functions)), loss=F.mse_loss, lr=0.1)
    return meta_gradient(maml, regression_tasks(), execution)


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize(("custom", "native"), PAIRS.values(), ids=PAIRS)
def test_a_custom_function_is_honoured(custom, native, execution):
    assert_same(gradient_with([custom], execution), gradient_with([native], "loop"))


@pytest.mark.slow
def test_they_all_compile():
    custom, native = zip(*PAIRS.values(), strict=True)
    assert_same(gradient_with(custom, "compiled"), gradient_with(native, "loop"))


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize("shift", [1926, -1926])
def test_a_sigmoid_that_saves_its_output_stays_finite(shift, execution):
    found = gradient_with([lambda x: Sigmoid.apply(x + shift)], execution)
    assert_same(found, gradient_with([lambda x: torch.sigmoid(x + shift)], "loop"))


def test_one_that_cannot_be_batched_runs_in_the_loop():
    with pytest.raises(ml.MetalearnError, match="numpy"):
        gradient_with([ThroughNumpy.apply], "batched")
    assert_same(gradient_with([ThroughNumpy.apply], "auto"), gradient_with([torch.sigmoid], "loop"))


def test_the_quantiser_has_256_levels():
    assert len(ml.nn.Quantizer()(torch.linspace(-2, 2, 10_000)).unique()) == 256
