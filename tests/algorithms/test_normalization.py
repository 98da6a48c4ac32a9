import copy

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import assert_same, class_tasks, small_convnet

MODES = ["transductive", "support", "running", "frozen"]


def adapted(norm, **options):
    maml = ml.MAML(small_convnet(**options), loss=F.cross_entropy, lr=0.3, norm=norm)
    task = class_tasks((1, 4, 4)).unbind()[0]
    return maml, task, maml.adapt(task.support_x, task.support_y)


@pytest.mark.parametrize("norm", MODES)
def test_only_transductive_predictions_depend_on_the_other_queries(norm):
    maml, task, weights = adapted(norm)
    alone, together = maml.predict(task.query_x[:1], weights), maml.predict(task.query_x, weights)
    assert torch.allclose(alone, together[:1]) == (norm != "transductive")
    assert ml.evaluate(maml, [task]).transductive == (norm == "transductive")


@pytest.mark.parametrize("norm", MODES)
def test_eval_mode_does_not_switch_the_normalisation(norm):
    maml, task, weights = adapted(norm)
    expected = maml.predict(task.query_x, weights)
    maml.eval()
    assert_same(maml.predict(task.query_x, maml.adapt(task.support_x, task.support_y)), expected)


@pytest.mark.parametrize("tracked", [True, False])
def test_support_statistics_make_a_plain_module(tracked):
    maml, task, weights = adapted("support", track_running_stats=tracked)
    seen = F.conv2d(task.support_x, weights["0.weight"], weights["0.bias"], padding=1)
    assert_same(weights["1.running_mean"], seen.mean((0, 2, 3)))
    assert_same(weights["1.running_var"], seen.var((0, 2, 3), correction=0))
    plain = ml.nn.materialize(maml.model, weights).eval()
    assert_same(plain(task.query_x), maml.predict(task.query_x, weights))


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize("norm", MODES)
def test_running_statistics_change_once_a_step_and_only_if_asked(norm, execution):
    maml, tasks = adapted(norm)[0], class_tasks((1, 4, 4))
    before = copy.deepcopy(maml.state_dict())
    ml.evaluate(maml, tasks, execution=execution)
    assert_same(maml.state_dict(), before, tolerance=0)
    if norm == "running":
        twins = []
        for task in tasks.unbind():
            twins.append(ml.nn.materialize(maml.model, maml.adapt(task.support_x, task.support_y)))
            twins[-1](task.support_x)
        for name in ("1.running_mean", "1.running_var"):
            before[f"model.{name}"] = torch.stack([twin.get_buffer(name) for twin in twins]).mean(0)
        before["model.1.num_batches_tracked"] += 1
    ml.MetaGradient(maml, execution=execution)(tasks)
    assert_same(maml.state_dict(), before)


@pytest.mark.parametrize("execution", ["loop", "batched"])
def test_tracked_statistics_behave_as_in_ordinary_training(execution):
    maml, task, weights = adapted("tracked")
    twin = ml.nn.materialize(maml.model, weights).train()
    assert_same(maml.predict(task.query_x, weights), twin(task.query_x))
    ml.MetaGradient(maml, execution=execution)([task])
    assert_same(dict(maml.model.named_buffers()), dict(twin.named_buffers()))
    frozen = ml.MAML(maml.model, loss=F.cross_entropy, lr=0.3, norm="frozen")
    found, expected = (ml.evaluate(each, [task], execution=execution) for each in (maml, frozen))
    assert_same(found.loss.by_step, expected.loss.by_step)
    assert not found.transductive


def test_a_loop_of_ones_own_updates_running_statistics_as_meta_gradient_does():
    own, tasks = adapted("running")[0], class_tasks((1, 4, 4))
    twin = copy.deepcopy(own)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (own, twin)]
    for _ in range(2):
        (sum(map(own, tasks.unbind())) / 3).backward()
        ml.MetaGradient(twin)(tasks)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    own(tasks.unbind()[0])
    assert own.model[1].num_batches_tracked == 2
    assert_same(own.state_dict(), twin.state_dict())


def test_by_default_a_query_gets_the_same_answer_alone_and_from_a_materialized_model():
    maml, task, weights = adapted(None)
    together = maml.predict(task.query_x, weights)
    assert_same(maml.predict(task.query_x[:1], weights), together[:1])
    assert_same(ml.nn.materialize(maml.model, weights).eval()(task.query_x), together)


def test_statistics_that_cannot_exist_are_refused():
    with pytest.raises(ml.MetalearnError, match="track_running_stats=True"):
        adapted("frozen", track_running_stats=False)
    layer, x = torch.nn.BatchNorm1d(2), torch.randn(3, 2)
    with pytest.raises(ml.MetalearnError, match="single example"):
        ml.MAML(layer, loss=F.mse_loss).adapt(x[:1], x[:1])


def test_a_layer_that_runs_twice_has_support_statistics_for_each_call():
    def network(first, second):
        torch.manual_seed(0)
        linear = [torch.nn.Linear(2, 2) for _ in range(2)]
        return torch.nn.Sequential(first, linear[0], torch.nn.Tanh(), second, linear[1]).double()

    shared, *separate = (torch.nn.BatchNorm1d(2, affine=False) for _ in range(3))
    x, y, queries = torch.randn(3, 6, 2, dtype=torch.float64)
    answers = []
    for model in (network(shared, shared), network(*separate)):
        maml = ml.MAML(model, loss=F.mse_loss, lr=0.1, norm="support")
        weights = maml.adapt(x, y)
        fixed = ml.nn.materialize(model, weights).eval()
        answers.append([maml.predict(queries[:1], weights), fixed(queries)[:1], fixed(queries[:1])])
    assert_same(answers[0], [answers[1][0]] * 3)


@pytest.mark.parametrize("norm", ["support", "running"])
def test_statistics_come_from_what_the_objective_gives_the_model(norm):
    maml, task, _ = adapted(norm)
    bright = ml.Task(255 * task.support_x, task.support_y, 255 * task.query_x, task.query_y)
    dimming = ml.MAML(
        maml.model,
        objective=lambda model, x, y, extras: F.cross_entropy(model(x / 255), y),
        lr=0.3,
        norm=norm,
    )
    found, expected = dimming.objective(bright), maml.objective(task)
    assert_same((found.losses, found.buffers), (expected.losses, expected.buffers))
