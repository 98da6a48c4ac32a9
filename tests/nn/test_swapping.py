import copy
import pickle

import pytest
import torch

import metalearn as ml
from tests.support import assert_same


def shifted(module):
    return {name: parameter + 0.1 for name, parameter in module.named_parameters()}


def tied_network():
    twice, last = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    last.weight = twice.weight
    return torch.nn.Sequential(twice, torch.nn.Tanh(), twice, last)


MODULES = {
    "tied": tied_network,
    "lstm": lambda: torch.nn.LSTM(2, 3),
    "transformer": lambda: torch.nn.TransformerEncoderLayer(2, 1, 4, dropout=0),
    "parametrized": lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)),
    "hooked": lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)).eval(),
}


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_any_module_runs_on_other_weights_and_stays_intact(make):
    module, x = make().double(), torch.randn(3, 2).double()
    reference, parameters = copy.deepcopy(module), dict(module.named_parameters())
    before = reference(x)
    for parameter in reference.parameters():
        parameter.data += 0.1
    view = ml.nn.functional(module)

    assert_same(view(x, weights=shifted(view)), reference(x))
    with ml.nn.swapped(module, shifted(module)):
        assert_same(module(x), reference(x))
    assert_same(ml.nn.materialize(module, shifted(module))(x), reference(x))

    assert_same(copy.deepcopy(view)(x), before)
    assert_same(module(x), before)
    for owner in (module, view):
        assert {n: id(p) for n, p in owner.named_parameters()} == {
            n: id(p) for n, p in parameters.items()
        }


def test_a_view_shares_its_mode_and_survives_pickling():
    module, x = tied_network(), torch.randn(2)
    view = ml.nn.functional(module)
    view.eval()
    assert not module.training
    loaded = pickle.loads(pickle.dumps(view))
    assert_same(loaded(x, weights=shifted(loaded)), view(x, weights=shifted(view)))


def test_the_parameters_return_after_an_error():
    module = torch.nn.Linear(2, 2)
    weight = module.weight
    with pytest.raises(ZeroDivisionError), ml.nn.swapped(module, shifted(module)):
        raise ZeroDivisionError
    assert module.weight is weight


def test_a_materialized_module_is_separate_and_keeps_ties():
    module = tied_network()
    fixed = ml.nn.materialize(module, dict(module.named_parameters()))
    assert fixed[3].weight is fixed[0].weight
    assert fixed[0].weight.data_ptr() != module[0].weight.data_ptr()


def test_a_tied_weight_is_given_once():
    view = ml.nn.functional(tied_network())
    with pytest.raises(ml.MetalearnError, match=r"tied to '0\.weight'"):
        view(torch.ones(2), weights=dict(view.named_parameters(remove_duplicate=False)))


def test_a_layer_that_ignores_its_fast_weight_is_named():
    class Hoarder(torch.nn.Linear):
        def forward(self, x):
            return x @ self.kept[0].T + self.bias

    layer = Hoarder(2, 2)
    layer.kept = [layer.weight]
    model = ml.nn.Sequential(layer)
    with pytest.raises(ml.MetalearnError, match=r"ignores its fast weight '0\.weight'"):
        model(torch.ones(2), weights=shifted(model))
