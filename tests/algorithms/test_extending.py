"""What an algorithm of a user's own can count on."""

import ast
import inspect
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
    class_tasks,
    meta_gradient,
    regression_tasks,
    tanh_network,
)

METHODS = [
    cls
    for name in ml.__all__
    if inspect.isclass(cls := getattr(ml, name))
    and cls.__module__.startswith("metalearn.algorithms")
]
by_name = pytest.mark.parametrize("cls", METHODS, ids=lambda cls: cls.__name__)


@by_name
def test_a_method_uses_only_public_names(cls):
    inherited = {*dir(ml.GradientBased(torch.nn.Linear(1, 1), loss=F.mse_loss))}
    for node in ast.walk(ast.parse(Path(inspect.getfile(cls)).read_text())):
        assert not (isinstance(node, ast.Import) and "metalearn" in ast.unparse(node))
        assert not (isinstance(node, ast.ImportFrom) and node.level)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("metalearn"):
            module = {"metalearn": ml, "metalearn.nn": ml.nn, "metalearn.inner": ml.inner}[
                node.module
            ]
            assert {alias.name for alias in node.names} <= set(module.__all__)
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and node.attr[1] != "_":
            assert isinstance(node.value, ast.Name) and node.value.id == "self"
            assert node.attr not in inherited


@by_name
def test_a_copy_of_a_method_outside_the_package_runs_batched_like_the_original(cls, tmp_path):
    copied = runpy.run_path(shutil.copy(inspect.getfile(cls), tmp_path))[cls.__name__]
    assert not issubclass(copied, cls)
    tasks, found = class_tasks((4,)), []
    for each, execution in ((cls, "loop"), (copied, "batched")):
        torch.manual_seed(0)
        model = ml.models.MLP(4, 3, hidden=[5], activation="tanh").double()
        found.append(meta_gradient(each(model, loss=F.cross_entropy).double(), tasks, execution))
    assert_same(*found)
    assert any(value is not None and value.any() for n, value in found[1].items() if "body" in n)


@by_name
def test_a_method_shows_and_explains_its_arguments(cls):
    parameters = inspect.signature(cls).parameters
    assert all(p.kind is not p.VAR_KEYWORD for p in parameters.values())
    section = cls.__doc__.partition("Args:")[2].partition("\n\n")[0]
    explained = re.findall(r"^ {4}(\w+): \S", section, re.MULTILINE)
    assert explained == list(parameters) and "model" in explained


class Steps:
    def adapt(self, x, y, *, steps=None, ways=None):
        start = dict(self.model.named_parameters())
        return ml.inner.unroll(lambda w, step: self.loss(w, x, y), start, ml.inner.SGD(0.1), 1)


class Mixed(Steps, ml.Algorithm):
    pass


class HeadThenAll(ml.Algorithm):
    steps = 3

    def adapt(self, x, y, *, steps=None, ways=None):
        weights, rule = dict(self.model.named_parameters()), ml.inner.SGD(0.05)
        head = {name: weights[name] for name in self.find_head().names()}
        head = ml.inner.unroll(lambda head, step: self.loss(weights | head, x, y), head, rule, 1)
        steps = self.default_steps() if steps is None else steps
        return ml.inner.unroll(lambda w, step: self.loss(w, x, y), weights | head, rule, steps)


class AfterAnother(ml.Algorithm):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.first = ml.ANIL(model, **options)

    def adapt(self, x, y, *, steps=None, ways=None):
        steps, rule = self.default_steps() if steps is None else steps, ml.inner.SGD(0.05)
        return ml.inner.unroll(lambda w, k: self.loss(w, x, y), self.first.adapt(x, y), rule, steps)


class Halfway(ml.MAML):
    def adapt(self, x, y, *, steps=None, ways=None):
        weights = super().adapt(x, y, steps=steps, ways=ways)
        return {name: (weights[name] + p) / 2 for name, p in self.model.named_parameters()}


class AbsoluteQueryError(ml.MAML):
    def objective(self, task):
        prediction = self.predict(task.query_x, self.adapt(task.support_x, task.support_y))
        loss = F.l1_loss(prediction, task.query_y)
        return ml.Outcome(losses={"l1": loss}, metrics={"loss": loss})


class WithMAE(ml.MAML):
    def score(self, weights, x, y):
        outcome = super().score(weights, x, y)
        mae = F.l1_loss(self.predict(x, weights), y)
        return replace(outcome, metrics=outcome.metrics | {"mae": mae})


def test_support_statistics_reach_an_adapt_from_a_mixin_and_one_inside_another():
    class Student(ml.MAML):
        def adapt(self, x, y, **options):
            taught.update(teacher.adapt(x, y))
            return super().adapt(x, y, **options)

    task, taught = regression_tasks().unbind()[0], {}
    teacher, mixed = (
        cls(tanh_network(torch.nn.BatchNorm1d(5)), loss=F.mse_loss, norm="support")
        for cls in (ml.MAML, Mixed)
    )
    Student(tanh_network(), loss=F.mse_loss).adapt(task.support_x, task.support_y)
    for algorithm, weights in (
        (teacher, taught),
        (mixed, mixed.adapt(task.support_x, task.support_y)),
    ):
        hidden = F.linear(task.support_x, weights["0.weight"], weights["0.bias"])
        assert_same(weights["1.running_mean"], hidden.mean(0))
        assert_same(weights["1.running_var"], hidden.var(0, correction=0))
        assert not torch.equal(weights["0.weight"], algorithm.model[0].weight)


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize("cls", [HeadThenAll, AfterAnother, Halfway, AbsoluteQueryError, WithMAE])
def test_evaluation_runs_the_algorithm_that_was_trained(cls, execution):
    algorithm, tasks = cls(tanh_network(), loss=F.mse_loss), regression_tasks()
    algorithm.steps = 3
    evaluation = ml.evaluate(algorithm, tasks, execution=execution)
    assert evaluation.per_task["loss"].shape == (3, 4)
    assert len(evaluation.per_task["loss"].unique()) == 12
    for steps in range(4):
        algorithm.steps = steps
        for number, task in enumerate(tasks.unbind()):
            for name, value in algorithm.objective(task).metrics.items():
                assert evaluation.per_task[name][number, steps] == pytest.approx(value.item(), 1e-9)
    means = {name: rows[:, -1].mean().item() for name, rows in evaluation.per_task.items()}
    assert {name: each.mean for name, each in evaluation.metrics.items()} == pytest.approx(means)


@pytest.mark.parametrize("cls", [Mixed, HeadThenAll, AfterAnother, Halfway, AbsoluteQueryError])
def test_an_algorithm_of_ones_own_has_the_gradient_of_finite_differences(cls):
    algorithm, tasks = cls(tanh_network(), loss=F.mse_loss), regression_tasks()
    assert_matches_finite_differences(algorithm, tasks.unbind()[0])
    assert all(parameter.grad.any() for parameter in algorithm.parameters())
    assert_matches_loop(algorithm, tasks)


class ClassMeans(ml.Algorithm):
    def adapt(self, x, y, *, steps=None, ways=None):
        weights = dict(self.model.named_parameters())
        if steps == 0:
            return weights
        members = F.one_hot(y, ways).T.to(x.dtype)
        means = members @ self.model.body(x) / members.sum(1, keepdim=True)
        return weights | {"head.weight": means, "head.bias": x.new_zeros(ways)}


def test_a_closed_form_head_may_have_a_zero_bias_and_any_number_of_classes():
    algorithm = ClassMeans(ml.models.MLP(4, 3, activation="tanh").double(), loss=F.cross_entropy)
    tasks = class_tasks((4,), ways=5)
    assert_matches_finite_differences(algorithm, tasks.unbind()[0])
    assert_matches_loop(algorithm, tasks)
    source = ml.tasks.Labelled(torch.randn(300, 4), torch.arange(300) % 30, ways=3)
    x, y = torch.eye(4).repeat(2, 1), torch.arange(8) % 4
    predictor = ml.Predictor.from_algorithm(algorithm, source, (x, y))
    features = algorithm.model.body(x.double())
    assert len(predictor.classes) == 4
    assert torch.equal(
        predictor.predict(x).probabilities.argmax(1), (features @ features[:4].T).argmax(1)
    )


def test_the_hooks_of_gradient_based_give_the_plain_loop_that_they_describe():
    class Own(ml.GradientBased):
        def choose_adapting(self, names):
            return ["weight"]

        def starting_weights(self, support):
            return {name: 2 * p for name, p in self.model.named_parameters()}

        def loss_at_step(self, support, weights, step):
            return (step + 1) * support.loss(weights, step)

        def make_update_rule(self):
            return ml.inner.SGD(0.03)

    model, task = torch.nn.Linear(2, 1).double(), regression_tasks().unbind()[0]
    weight, bias = 2 * model.weight, 2 * model.bias
    for factor in (1, 2):
        loss = factor * F.mse_loss(F.linear(task.support_x, weight, bias), task.support_y)
        weight = weight - 0.03 * torch.autograd.grad(loss, weight, create_graph=True)[0]
    expected = F.mse_loss(F.linear(task.query_x, weight, bias), task.query_y)
    found = Own(model, loss=F.mse_loss, steps=2)(task)
    assert_same(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in (found, expected)))
