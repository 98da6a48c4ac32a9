import copy
from contextvars import ContextVar

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.evaluation.gradient_check.checking import check_quickly
from tests.custom_functions import Applying, DeclaredReverse, KeepsIntermediate, Reverse, detaching
from tests.support import (
    assert_same,
    class_tasks,
    gradients_of,
    meta_gradient,
    regression_tasks,
    tanh_network,
)


def report_on(*middle, executions=(), **options):
    maml = ml.MAML(tanh_network(*middle), loss=F.mse_loss, lr=0.1, steps=2, **options)
    return ml.check(maml, regression_tasks().unbind(), executions=executions)


def test_a_sound_algorithm_passes_and_is_left_as_it_was():
    model = ml.models.Conv4((1, 16, 16), 3, channels=4)
    model.head.bias.requires_grad_(False)
    model.register_parameter("spare", torch.nn.Parameter(torch.ones(1)))
    maml = ml.MAML(model, loss=F.cross_entropy, lr=0.1, norm="running")
    tasks = class_tasks((1, 16, 16)).to(dtype=torch.float32)
    meta_gradient(maml, tasks)
    before = copy.deepcopy((maml.state_dict(), gradients_of(maml)))

    report = ml.check(maml, tasks.unbind(), executions=["batched"])

    assert report.ok, report
    assert report.executions["batched"] < 1e-12
    assert report.no_gradient == ["model.spare"]
    assert report.not_adapting == ["model.spare", "model.head.bias"]
    assert_same((maml.state_dict(), gradients_of(maml)), before, tolerance=0)


@pytest.mark.parametrize("kind", [ml.MAML, ml.MetaSGD, ml.ANIL])
def test_the_model_is_untouched_even_while_it_is_checked_or_evaluated(kind):
    def look(x):
        own = original.get()  # in a closure, it would make the model one that cannot be copied
        tensors = [(p.dtype, p.grad) for p in own.parameters()]
        seen.add((*tensors, own.model.training, torch.get_default_dtype()))
        return x

    algorithm = kind(tanh_network(Applying(look)).float(), loss=F.mse_loss)
    original = ContextVar("original", default=algorithm)
    seen, tasks = set(), regression_tasks().unbind()
    look(None)
    assert ml.check(algorithm, tasks, executions=[]).difference_error < 1e-4
    ml.evaluate(algorithm, tasks, execution="loop")
    assert len(seen) == 1


def test_a_parameter_that_the_code_holds_itself_is_checked_too():
    momentum = torch.nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    report = report_on(rule_options={"momentum": momentum})
    assert report.ok and report.no_gradient == [] and momentum.item() == 0.5


@pytest.mark.parametrize("norm", ["transductive", "support", "running"])
def test_a_healthy_convnet_passes_the_check_before_training(norm):
    layers = torch.nn.Conv2d(1, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(inplace=True)
    rest = torch.nn.MaxPool2d(2), torch.nn.Dropout(0.3), torch.nn.Flatten(), torch.nn.Linear(36, 3)
    maml = ml.MAML(torch.nn.Sequential(*layers, *rest), loss=F.cross_entropy, lr=0.4, norm=norm)
    for task in class_tasks((1, 8, 8)).unbind():
        task.support_x[..., :5] = task.query_x[..., :5] = 0  # a blank background ties the pooling
        check_quickly(maml, [task], "error")
        assert ml.check(maml, task, executions=[]).difference_error < 1e-4


def test_a_gradient_of_zero_stops_a_run_only_if_every_task_has_it():
    maml = ml.MAML(tanh_network(), loss=lambda found, y: (y - found).relu().mean())
    satisfied, other, _ = regression_tasks().unbind()
    satisfied.query_y -= 100
    other.query_y += 100
    check_quickly(maml, [satisfied, satisfied, satisfied, other], "auto")
    with pytest.raises(ml.MetalearnError, match="zero"):
        check_quickly(maml, [satisfied, satisfied], "auto")


def test_weights_that_sit_on_a_kink_do_not_fool_it():
    model = tanh_network(torch.nn.ReLU())
    model[0].weight.data[:3], model[0].bias.data[:3] = 0, 0
    assert ml.check(ml.MAML(model, loss=F.mse_loss), regression_tasks().unbind()[0], executions=[])


def test_it_says_how_far_first_order_is_from_second():
    model, task = tanh_network(), regression_tasks().unbind()[0]
    first, second = (
        torch.cat([g.flatten() for g in ml.grad(maml(task), list(model.parameters()))])
        for maml in (ml.MAML(model, loss=F.mse_loss, lr=0.1, first_order=f) for f in (True, False))
    )
    report = ml.check(ml.MAML(model, loss=F.mse_loss, lr=0.1), task, executions=[])
    expected = ((first - second).norm() / second.norm()).item()
    assert report.first_order_distance == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (detaching, "custom_functions.py, line"),
        (lambda x: x * x.data, "the .data in"),
        (Reverse.apply, "Reverse.backward"),
        (KeepsIntermediate.apply, "KeepsIntermediate.backward"),
    ],
)
def test_a_planted_fault_is_named(function, culprit):
    (fault,) = report_on(Applying(function)).faults
    assert culprit in fault
    assert "'model.0.weight'" in fault


def test_an_ignored_fast_weight_is_named():
    gate = Applying(lambda x: x * scale)
    gate.scale = scale = torch.nn.Parameter(torch.ones(5))
    assert "ignores its fast weight '1.scale'" in str(report_on(gate))


DECLARED = {
    "first order": ([], {"first_order": True}),
    "stop_gradient": ([Applying(lambda x: x * ml.nn.stop_gradient(x))], {}),
    "Quantizer": ([ml.nn.Quantizer()], {}),
}


@pytest.mark.parametrize("name", DECLARED)
def test_a_declared_approximation_passes_but_hides_no_fault(name):
    middle, options = DECLARED[name]
    report = report_on(*middle, **options)
    assert (report.ok, report.declared) == (True, [name])
    assert not report_on(*middle, Applying(detaching), **options)


def test_a_marked_function_is_no_fault():
    report = report_on(Applying(DeclaredReverse.apply))
    assert (report.ok, report.declared) == (True, ["DeclaredReverse"])


def test_an_execution_that_cannot_run_is_no_fault_but_one_that_differs_is(monkeypatch):
    report = report_on(Applying(lambda x: x + 0 * x.sum().item()), executions=["batched"])
    assert report.ok
    assert "cannot run" in report.executions["batched"]
    monkeypatch.setattr(
        "metalearn.execution.graph.batching.Batched._total",
        lambda self, node: self._with_axis(node).mean(0),
    )
    assert "'batched' is off the loop" in report_on(executions=["batched"]).faults[0]


def in_float32(x):
    return torch.softmax(x, -1, dtype=torch.float32).to(x.dtype) + x.float().square().to(x.dtype)


def filling_a_new_tensor(x):
    result = torch.zeros(x.shape)
    result[:] = x
    return result


def with_sample(x):
    return x * torch.distributions.Normal(x, 1.0).sample()


def scaled_without_grad(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


def with_harmless_cuts(x):
    with torch.no_grad():
        (x > 0).sum()
    return (x - x.max().detach()).softmax(-1)


@pytest.mark.parametrize(
    "function", [in_float32, filling_a_new_tensor, with_sample, with_harmless_cuts]
)
def test_a_right_gradient_raises_no_alarm(function):
    report = report_on(Applying(function))
    assert report.ok and report.inconclusive is None and report.difference_error < 1e-4, report


def test_only_the_cut_that_does_harm_is_named():
    (fault, *_) = report_on(Applying(scaled_without_grad), Applying(with_harmless_cuts)).faults
    line = scaled_without_grad.__code__.co_firstlineno + 2
    assert f"The cause is the no_grad in {__file__}, line {line}. " in fault


def test_a_gradient_that_is_zero_everywhere_is_a_fault():
    maml = ml.MAML(tanh_network(), loss=lambda p, y: F.mse_loss(p.sign(), y))
    assert "zero" in ml.check(maml, regression_tasks().unbind(), executions=[]).faults[0]


def test_a_llama_passes_until_its_norm_is_broken(monkeypatch):
    architectures = pytest.importorskip("benchmarks.architectures")
    model = architectures.from_transformers("llama", num_hidden_layers=1, initializer_range=0.3)
    x, y = torch.randint(1, 9, (2, 3, 4)), torch.arange(3)
    x[..., 0] = 0  # padding
    maml, task = ml.MAML(model, loss=F.cross_entropy), ml.Task(x[0], y, x[1], y)
    assert ml.check(maml, task, executions=[]).difference_error < 1e-4

    def broken(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True).detach() + 1e-6)

    monkeypatch.setattr(type(model.network.model.norm), "forward", broken)
    (fault,) = ml.check(maml, task, executions=[]).faults
    assert f".detach in {__file__}, line {broken.__code__.co_firstlineno + 1}" in fault
