"""Continued adaptation: several calls of an algorithm's ``advance`` equal one."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import assert_same, class_tasks, meta_gradient, regression_tasks, tanh_network

KINDS = [
    *(ml.MAML, ml.FOMAML, ml.ANIL, ml.BOIL, ml.MetaSGD, ml.MetaCurvature, ml.MAMLPlusPlus),
    *(ml.ProtoMAML, ml.ALPaCA, ml.CAVIA, ml.IMAML, ml.Reptile, ml.FineTune),
]


def classifier(*middle):
    layers = ml.nn.Linear(2, 4), *middle, ml.nn.BatchNorm1d(4), torch.nn.Tanh(), ml.nn.Linear(4, 3)
    return ml.nn.Sequential(*layers).double()


def in_parts(algorithm, x, y, parts, state=None, **options):
    for steps in parts:
        state = algorithm.advance(x, y, state, steps=steps, **options)
    return state


@pytest.mark.parametrize("kind", KINDS)
def test_calls_equal_one_adapt_with_a_graph_without_one_and_through_a_file(kind, tmp_path):
    options = {"rule": "sgd", "rule_options": {"momentum": 0.8}, "batch_size": 3, "lr": 0.1}
    algorithm = kind(classifier(), loss=F.cross_entropy, **options).double()
    task, parameters = class_tasks((2,)).unbind()[0], dict(algorithm.named_parameters())
    with torch.no_grad():  # tables of zeros would hide a wrong row
        for parameter in parameters.values():
            parameter += 0.02 * torch.randn_like(parameter)
    run = partial(in_parts, algorithm, task.support_x, task.support_y, ways=3)

    def with_gradient(weights):
        loss = algorithm.loss(weights, task.query_x, task.query_y)
        return weights, ml.grad(loss, parameters, unused="zeros")

    expected = with_gradient(algorithm.adapt(task.support_x, task.support_y, steps=4, ways=3))
    assert_same(with_gradient(run((1, 0, 3)).weights), expected)
    with torch.inference_mode():
        run((3,)).save(tmp_path / "state.pt")
        state = run((1,), ml.inner.State.load(tmp_path / "state.pt"))
    assert_same(state.weights, expected[0])
    assert state.step == 4 and not any(w.requires_grad for w in state.weights.values())


class InParts(ml.GradientBased):
    parts = ()

    def choose_adapting(self, names):
        return names[2:]

    def adapt(self, x, y, *, steps=None, ways=None):
        return in_parts(self, x, y, self.parts).weights


@pytest.mark.parametrize(
    ("parts", "options"), [((1, 2), {"batch_size": 4}), ((2, 33), {"batch_size": 3})]
)
def test_calls_equal_one_inside_a_meta_gradient(parts, options, caplog):
    caplog.set_level(logging.INFO)
    model, tasks = classifier(torch.nn.Dropout(0.2)), class_tasks((2,), count=2)
    algorithm = InParts(model, loss=F.cross_entropy, rule_options={"momentum": 0.5}, **options)
    algorithm.parts = (sum(parts),)
    expected = meta_gradient(algorithm, tasks)
    algorithm.parts = parts
    for execution, recompute in (("loop", False), ("loop", True), ("batched", False)):
        assert_same(meta_gradient(algorithm, tasks, execution, recompute=recompute), expected)
    assert "Tracing every step" not in caplog.text


def test_it_does_not_leave_out_what_an_overriding_adapt_adds():
    class Scaled(ml.MAML):
        def adapt(self, x, y, **options):
            return super().adapt(2 * x, y, **options)

    class Continued(Scaled):
        def advance(self, x, y, state=None, **options):
            return super().advance(2 * x, y, state, **options)

    class BuiltOnIt(ml.MAML):
        def adapt(self, x, y, **options):
            return self.advance(x, y, **options).weights

    x, y = torch.randn(4, 2).double(), torch.randn(4, 1).double()
    with pytest.raises(ml.InputError, match="Scaled overrides adapt"):
        Scaled(tanh_network(), loss=F.mse_loss).advance(x, y)
    for kind in (Continued, BuiltOnIt):
        algorithm = kind(tanh_network(), loss=F.mse_loss)
        assert_same(in_parts(algorithm, x, y, (1, 1)).weights, algorithm.adapt(x, y, steps=2))


def test_a_stream_of_batches_equals_torchs_optimizer():
    model, tasks = tanh_network(), regression_tasks(4).unbind()
    maml, state = ml.MAML(model, loss=F.mse_loss, rule="adam", lr=0.1), None
    with torch.no_grad():
        for task in tasks:
            state = maml.advance(task.support_x, task.support_y, state)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for task in tasks:
        optimizer.zero_grad()
        F.mse_loss(model(task.support_x), task.support_y).backward()
        optimizer.step()
    assert_same(maml.predict(task.query_x, state.weights), model(task.query_x))


def test_what_does_not_adapt_goes_on_training_after_a_cut(tmp_path):
    anil, task = ml.ANIL(tanh_network(), loss=F.mse_loss, lr=0.1), regression_tasks().unbind()[0]
    x, y, body = task.support_x, task.support_y, anil.model[0].weight
    (state := anil.advance(x, y)).save(tmp_path / "state.pt")
    with torch.no_grad():
        body += 0.1  # an outer step
    weight, bias = (state.weights[n].detach().requires_grad_() for n in ("2.weight", "2.bias"))
    features = anil.model[:2](x)
    slope = ml.grad(F.mse_loss(F.linear(features, weight, bias), y), weight, create_graph=True)
    expected = ml.grad((weight - 0.1 * slope).sum(), body)
    for cut in (state.detach(), ml.inner.State.load(tmp_path / "state.pt")):
        assert_same(ml.grad(anil.advance(x, y, cut).weights["2.weight"].sum(), body), expected)


def test_a_state_that_cannot_be_continued_is_an_error():
    task, maml = regression_tasks().unbind()[0], ml.MAML(tanh_network(), loss=F.mse_loss)
    x, y, alpaca = task.support_x, task.support_y, ml.ALPaCA(tanh_network(), loss=F.mse_loss)
    with pytest.raises(ml.InputError, match="must come from"):
        maml.advance(x, y, maml.adapt(x, y))
    with pytest.raises(ml.InputError, match="another model"):
        ml.MAML(ml.nn.Linear(2, 1).double(), loss=F.mse_loss).advance(x, y, maml.advance(x, y))
    with pytest.raises(ml.InputError, match="no inner steps"):
        alpaca.advance(x, y, alpaca.advance(x, y))


@pytest.mark.parametrize("kind", [ml.MAML, ml.MetaCurvature, ml.MAMLPlusPlus])
def test_a_state_of_another_rule_is_an_error(kind):
    x, y, model = torch.randn(4, 2).double(), torch.randn(4, 1).double(), tanh_network()
    adam, rmsprop = (kind(model, loss=F.mse_loss, rule=rule) for rule in ("adam", "rmsprop"))
    with pytest.raises(ml.InputError, match=r"started by the rule .*Adam, so .*RMSprop cannot"):
        rmsprop.advance(x, y, adam.advance(x, y))


def test_protomaml_names_a_class_that_its_state_lacks():
    method, x = ml.ProtoMAML(classifier(), loss=F.cross_entropy), torch.randn(4, 2).double()
    state = method.advance(x, torch.tensor([0, 1, 0, 1]))
    with pytest.raises(ml.InputError, match="prototypes for only 2 classes"):
        method.advance(x, torch.tensor([0, 1, 2, 2]), state)
