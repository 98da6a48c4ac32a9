import logging
import random
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf

import metalearn as ml
from metalearn.execution import compiling, runner
from tests.custom_functions import Applying
from tests.support import (
    assert_matches_loop,
    assert_same,
    class_tasks,
    gradients_of,
    meta_gradient,
    regression_tasks,
    small_convnet,
    tanh_network,
)

UNCOMPILED = pytest.mark.parametrize("execution", ["loop", "batched"])


def regressor(*middle, **options):
    return ml.MAML(tanh_network(*middle), **{"loss": F.mse_loss, "lr": 0.1} | options)


@UNCOMPILED
def test_it_adds_the_mean_gradient_of_ragged_tasks_as_backward_does(execution):
    maml = regressor(ml.nn.BatchNorm1d(5), torch.nn.Dropout(0.3))
    a, b = regression_tasks(2, shots=3).unbind(), regression_tasks(2, shots=6).unbind()
    tasks = [a[0], b[0], a[1]]
    mean = sum(map(maml, tasks)) / 3
    (2 * mean).backward()
    expected = gradients_of(maml)
    maml.zero_grad()
    step = ml.MetaGradient(maml, execution=execution)
    step(tasks)
    assert_same(step(tasks)["loss"], mean.detach())
    assert_same(gradients_of(maml), expected)


@pytest.mark.parametrize("chunk_size", [1, 3, 7])
def test_chunks_change_nothing(chunk_size):
    maml = regressor(torch.nn.Dropout(0.3), steps=3)
    assert_matches_loop(maml, regression_tasks(7), chunk_size=chunk_size)


def test_tasks_without_keys_get_fresh_masks_that_the_executions_agree_on():
    maml, tasks = regressor(torch.nn.Dropout(0.5)), replace(regression_tasks(), key=None)
    assert_matches_loop(maml, tasks)
    assert_same(meta_gradient(maml, tasks.unbind()), meta_gradient(maml, tasks))
    step = ml.MetaGradient(maml, execution="loop")
    assert step(tasks)["loss"] != step(tasks)["loss"]


def test_dict_inputs_extras_and_named_losses_batch():
    def objective(model, x, y, extras):
        error = model(x["left"] + x["right"]) - y
        return {"fit": error.square().mean() * extras["weight"], "bias": error.mean().abs()}

    x, y = torch.randn(3, 4, 2).double(), torch.randn(3, 4, 1).double()
    weight = torch.rand(3).double()
    tasks = ml.Task(
        {"left": x, "right": x}, y, {"left": -x, "right": x**2}, y, extras={"weight": weight}
    )
    maml = regressor(loss=None, objective=objective)
    assert_matches_loop(maml, tasks)
    found = meta_gradient(maml, tasks)
    assert_same(found["loss"], found["loss/fit"] + found["loss/bias"])


def with_frozen_and_unused(model):
    model[0].bias.requires_grad_(False)
    model.register_parameter("pooler", torch.nn.Parameter(torch.ones(2).double()))
    return model


@UNCOMPILED
def test_frozen_and_unused_parameters_get_no_gradient(execution):
    maml, tasks = (
        ml.MAML(with_frozen_and_unused(tanh_network()), loss=F.mse_loss),
        regression_tasks(),
    )
    found = meta_gradient(maml, tasks, execution)
    assert [name for name in found if found[name] is None] == ["model.pooler", "model.0.bias"]
    assert torch.equal(
        maml.adapt(tasks.support_x[0], tasks.support_y[0])["0.bias"], maml.model[0].bias
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda maml: setattr(maml, "steps", 2),
        lambda maml: setattr(maml, "first_order", True),
        lambda maml: setattr(maml.model[1], "p", 0.1),
        lambda maml: maml.eval(),
        lambda maml: setattr(maml.model[2], "_shift", torch.ones(5)),
        lambda maml: setattr(maml.model[2].config, "scale", 2.0),
        lambda maml: maml.model[0].weight.requires_grad_(False),
        lambda maml: setattr(maml.model[0], "bias", torch.nn.Parameter(torch.ones(5).double())),
    ],
)
def test_a_change_to_the_algorithm_takes_effect_at_the_next_call(change):
    layer = Applying(lambda x: x * layer.config.scale + layer._shift)
    layer.config, layer._shift = SimpleNamespace(scale=1.0), torch.zeros(5)
    maml, tasks = regressor(torch.nn.Dropout(0.5), layer), regression_tasks()
    step = ml.MetaGradient(maml, execution="batched")
    step(tasks), step(tasks)
    change(maml)
    expected = meta_gradient(maml, tasks)
    maml.zero_grad()
    assert_same(step(tasks) | gradients_of(maml), expected)


def test_one_hot_labels_batch():
    maml = ml.MAML(small_convnet(), loss=lambda p, y: F.mse_loss(p, F.one_hot(y, 3).double()))
    assert_matches_loop(maml, class_tasks((1, 4, 4)))


UNTRACEABLE = {
    "item": lambda p, y: F.mse_loss(p, y) * y.abs().max().item(),
    "numpy": lambda p, y: F.mse_loss(p, y) * float(y.numpy().std()),
    "branch": lambda p, y: F.mse_loss(p, y) if y.sum() > 0 else F.l1_loss(p, y),
    "unique": lambda p, y: F.mse_loss(p, y) * len(y.round().unique()),
    "mask": lambda p, y: (p - y)[y > -9].square().mean(),
    "equal": lambda p, y: F.mse_loss(p, y) * (1 + torch.equal(p, y)),
    "sparse": lambda p, y: F.mse_loss(p, y.to_sparse().to_dense()),
}


@pytest.mark.parametrize("loss", UNTRACEABLE.values(), ids=UNTRACEABLE)
def test_only_auto_steps_down_from_what_cannot_be_traced(loss, caplog):
    maml, tasks = regressor(loss=loss), regression_tasks()
    with pytest.raises(ml.MetalearnError, match=r"'batched' cannot run this.*'loop'"):
        meta_gradient(maml, tasks, "batched")
    assert_matches_loop(maml, tasks, "auto", expected_calls=10**6)
    assert "Execution: loop (compiled cannot run this: the" in caplog.text


class Schedule:
    rate = 1.0

    def current(self):
        return self.rate


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


SCALE, SCHEDULE = 1.0, Schedule()


def changing_scales():
    """For each way to keep a number, a function that reads it and one that sets it."""
    listed, named, space, array = [1.0], {"scale": 1.0}, SimpleNamespace(scale=1.0), np.ones(1)
    config, closed = OmegaConf.create({"loss": {"scale": 1.0}}), 1.0

    slotted = Slotted()

    def set_closed(value):
        nonlocal closed
        closed = value

    return {
        "list": (lambda: listed[0], partial(listed.__setitem__, 0)),
        "dict": (lambda: named["scale"], partial(named.__setitem__, "scale")),
        "namespace": (lambda: space.scale, partial(setattr, space, "scale")),
        "slots": (lambda: slotted.scale, partial(setattr, slotted, "scale")),
        "array": (lambda: float(array[0]), array.fill),
        "config": (lambda: config.loss.scale, partial(setattr, config.loss, "scale")),
        "closure": (lambda: closed, set_closed),
        "global": (lambda: SCALE, partial(globals().__setitem__, "SCALE")),
        "method": (lambda: SCHEDULE.current(), partial(setattr, SCHEDULE, "rate")),
        "class": (lambda: Schedule.rate, partial(setattr, Schedule, "rate")),
    }


@pytest.mark.parametrize("where", ["loss", "model"])
@pytest.mark.parametrize("way", changing_scales())
def test_a_python_number_is_followed_at_the_next_step(way, where):
    read, write = changing_scales()[way]

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (read() if where == "model" else 1)

    model = Scaled(2, 1) if where == "model" else torch.nn.Linear(2, 1)
    loss = (lambda p, y: read() * F.mse_loss(p, y)) if where == "loss" else F.mse_loss
    maml, tasks = ml.MAML(model.double(), loss=loss, lr=0.1), regression_tasks()
    step = ml.MetaGradient(maml, execution="batched")
    for value in (1.0, 1.0, 3.0):  # the third call is not audited
        write(value)
        maml.zero_grad()
        found = step(tasks) | gradients_of(maml)
    assert_same(found, meta_gradient(maml, tasks))
    write(1.0)
    assert not torch.allclose(found["model.bias"], meta_gradient(maml, tasks)["model.bias"])


def test_a_value_that_cannot_be_followed_is_caught_by_the_audit():
    draws = random.Random(0)
    maml = regressor(loss=lambda p, y: draws.random() * F.mse_loss(p, y))
    with pytest.raises(ml.MetalearnError, match="disagrees with the loop"):
        meta_gradient(maml, regression_tasks(), "batched")


def test_auto_uses_the_loop_while_a_value_changes_at_every_call(caplog):
    layer = Applying(lambda x: x * layer.scale)
    maml, tasks = regressor(layer), regression_tasks(16)
    step, picks = ml.MetaGradient(maml, expected_calls=200), []
    for layer.scale in (1.0, 2.0, 3.0, 4.0, 5.0):
        maml.zero_grad()
        found = step(tasks) | gradients_of(maml)
        picks.append(step.execution)
    assert (picks[0], picks[-1]) == ("batched", "loop")
    assert caplog.text.count("'Applying.scale' changes at every call, so") == 1
    assert_same(found, meta_gradient(maml, tasks))


def test_a_state_from_before_the_first_call_undoes_that_call():
    step = ml.MetaGradient(regressor())
    before = step.state_dict()
    step(regression_tasks())
    step.load_state_dict(before)
    assert step.state_dict()["history"] == {}


def test_the_oldest_graphs_make_room_for_new_ones(monkeypatch):
    monkeypatch.setattr(runner, "_MOST_PLANS", 2)
    maml = regressor()
    step = ml.MetaGradient(maml, execution="batched")
    for shots in (2, 3, 4, 2):
        maml.zero_grad()
        found = step(tasks := regression_tasks(shots=shots)) | gradients_of(maml)
    assert len(step._runner._plans) == len(step._runner._history) == 2
    assert_same(found, meta_gradient(maml, tasks))


def test_without_a_compiler_auto_says_so_and_batches(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(
        compiling, "compiler_description", compiling.compiler_description.__wrapped__
    )
    maml, tasks = regressor(), regression_tasks()
    with pytest.raises(ml.MetalearnError, match=r"no C\+\+ compiler"):
        meta_gradient(maml, tasks, "compiled")
    assert_matches_loop(maml, tasks, "auto", expected_calls=10**6)
    assert "Execution: batched (compiled cannot run this: there is no C++" in caplog.text


def test_auto_starts_in_the_loop_and_moves_up_when_that_pays(caplog):
    caplog.set_level(logging.INFO)
    step, tasks = ml.MetaGradient(regressor()), regression_tasks(16)
    picks = [step(tasks) and step.execution for _ in range(64)]
    assert (picks[0], picks[-1]) == ("loop", "batched")
    assert [record.message.split()[1] for record in caplog.records] == ["loop", "batched"]


def test_one_task_is_not_mistaken_for_a_batch():
    with pytest.raises(ml.MetalearnError, match=r"Pass a single task as \[task\]"):
        ml.MetaGradient(regressor())(regression_tasks().unbind()[0])
