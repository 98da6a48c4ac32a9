import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import assert_matches_loop, assert_same, class_tasks, small_convnet


@pytest.mark.parametrize("frozen", [False, True])
def test_an_activation_is_unchanged_by_a_later_layer_in_place_and_has_its_gradient(frozen):
    layers = torch.nn.Linear(2, 6), torch.nn.ReLU(inplace=True), torch.nn.Linear(6, 1)
    model, x = torch.nn.Sequential(*layers).requires_grad_(not frozen), torch.randn(3, 2)
    with ml.nn.capture(model, "0") as activations:
        output = model(x)
    expected = model[0](x)
    assert_same(activations["0"], expected)
    assert_same(ml.grad(output, activations), {"0": (expected > 0) * model[2].weight})
    assert not model[0]._forward_hooks


def test_a_wrong_name_is_refused():
    model = ml.models.MLP(1, 1)
    with (
        pytest.raises(ml.MetalearnError, match="Did you mean 'head'"),
        ml.nn.capture(model, "haed"),
    ):
        pass
    with ml.nn.capture(model, "head") as activations, pytest.raises(ml.MetalearnError, match="run"):
        activations["head"]


def test_an_objective_may_use_the_gradient_at_an_activation():
    network = small_convnet()

    def objective(model, x, y, extras):
        with ml.nn.capture(network, "0") as activations:
            loss = F.cross_entropy(model(x), y)
        return loss + ml.grad(loss, activations["0"], retain_graph=True).square().sum()

    assert_matches_loop(ml.MAML(network, objective=objective), class_tasks((1, 4, 4)))


def test_the_gradient_at_a_fused_layer_is_refused_and_not_dropped():
    network, seen = small_convnet(), []
    network[0].register_forward_hook(lambda layer, x, output: seen.append(output))

    def objective(model, x, y, extras):
        loss = F.cross_entropy(model(x), y)
        return loss + ml.grad(loss, seen.pop(), retain_graph=True, unused="zeros").square().sum()

    with pytest.raises(ml.MetalearnError, match=r"ml\.nn\.capture"):
        assert_matches_loop(ml.MAML(network, objective=objective), class_tasks((1, 4, 4)))
