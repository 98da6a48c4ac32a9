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
    plain_maml,
    regression_tasks,
    small_convnet,
    tanh_network,
)


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_the_meta_gradient_of_a_quadratic_task_has_its_closed_form(steps, first_order, execution):
    model, task = ml.nn.Linear(2, 1, bias=False).double(), regression_tasks().unbind()[0]
    x, y, lr = task.support_x, task.support_y, 0.1
    contraction = torch.eye(2) - lr * 2 * x.T @ x / len(x)
    optimum = torch.linalg.solve(x.T @ x, x.T @ y)
    jacobian = torch.linalg.matrix_power(contraction, steps)
    adapted = optimum + jacobian @ (model.weight.detach().T - optimum)
    residual = task.query_x @ adapted - task.query_y
    at_query = 2 * task.query_x.T @ residual / len(residual)

    maml = ml.MAML(model, loss=F.mse_loss, lr=lr, steps=steps, first_order=first_order)
    found = meta_gradient(maml, [task], execution)

    assert_same(found["model.weight"].T, at_query if first_order else jacobian @ at_query, 1e-12)
    assert_same(found["loss"], residual.square().mean(), 1e-12)


@pytest.mark.parametrize("norm", ["transductive", "support", "running", "frozen"])
def test_a_convolutional_network_with_batch_norm_matches_finite_differences(norm):
    maml = ml.MAML(small_convnet(), loss=F.cross_entropy, lr=0.3, steps=2, norm=norm).eval()
    assert_matches_finite_differences(maml, class_tasks((1, 4, 4)).unbind()[0])


def test_tied_weights_stay_tied():
    twice = torch.nn.Linear(2, 2)
    model = torch.nn.Sequential(twice, torch.nn.Tanh(), twice, torch.nn.Linear(2, 2)).double()
    model[3].weight = twice.weight
    maml, tasks = ml.MAML(model, loss=F.mse_loss, lr=0.1, steps=2), regression_tasks(outputs=2)
    task = tasks.unbind()[0]
    assert list(maml.adapt(task.support_x, task.support_y)) == ["0.weight", "0.bias", "3.bias"]
    assert_matches_finite_differences(maml, task)
    assert_matches_loop(maml, tasks)
    assert model[3].weight is twice.weight


@pytest.mark.parametrize("first_order", [False, True])
def test_it_equals_a_plain_torch_loop(first_order):
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    task, parameters = regression_tasks().unbind()[0], list(model.double().parameters())
    maml = ml.MAML(model, loss=F.mse_loss, lr=0.1, steps=3, first_order=first_order)
    expected = plain_maml(model, F.mse_loss, task, 0.1, 3, first_order)
    assert_same(ml.grad(maml(task), parameters), ml.grad(expected, parameters))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_adapts_without_grad_mode(mode):
    maml, task = ml.MAML(tanh_network(), loss=F.mse_loss, steps=2), regression_tasks().unbind()[0]
    expected = maml.adapt(task.support_x, task.support_y)
    with mode():
        found = maml.adapt(task.support_x.clone(), task.support_y.clone())
        assert_same(maml(task), F.mse_loss(maml.predict(task.query_x, found), task.query_y))
    assert_same(found, expected)
    assert not any(weight.requires_grad for weight in found.values())


def test_eval_mode_has_its_own_number_of_steps():
    maml = ml.MAML(tanh_network(), loss=F.mse_loss, steps=1, eval_steps=3)
    task = regression_tasks().unbind()[0]
    support = task.support_x, task.support_y
    assert_same(maml.adapt(*support), maml.adapt(*support, steps=1))
    assert_same(maml.eval().adapt(*support), maml.adapt(*support, steps=3))


@pytest.mark.parametrize(
    "how",
    [
        {"loss": F.mse_loss},
        {"loss": torch.nn.L1Loss()},
        {"loss": lambda prediction, y: ((y - prediction) ** 2).mean()},
        {"objective": lambda model, x, y, extras: (model(x) - y).abs().mean()},
    ],
)
def test_a_column_of_predictions_is_not_broadcast_against_flat_targets(how):
    with pytest.raises(ml.MetalearnError, match=r"shape \(4, 1\) meet targets of shape \(4,\)"):
        ml.MAML(tanh_network(), **how).adapt(torch.randn(4, 2).double(), torch.randn(4).double())


def test_a_loss_may_match_the_shapes_itself():
    model, x, y = tanh_network(), torch.randn(4, 2).double(), torch.randn(4).double()
    squeezing = ml.MAML(model, loss=lambda prediction, y: F.mse_loss(prediction[:, 0], y))
    assert_same(squeezing.adapt(x, y), ml.MAML(model, loss=F.mse_loss).adapt(x, y[:, None]))


def test_dropout_is_fresh_for_each_task_and_step_and_absent_in_eval_mode():
    masks = []
    dropout = torch.nn.Dropout(0.5)
    dropout.register_forward_hook(lambda _, x, y: masks.append(tuple((y == 0).flatten().tolist())))
    maml = ml.MAML(tanh_network(dropout, width=16), loss=F.mse_loss, steps=2)
    tasks = regression_tasks(count=2, queries=4).unbind()
    for task in (*tasks, tasks[0]):
        maml(task)
    assert len(set(masks[:6])) == 6
    assert masks[6:] == masks[:3]
    masks.clear()
    ml.evaluate(maml, tasks, execution="loop")
    assert masks
    assert not any(map(any, masks))


def test_bfloat16_autocast_keeps_float32_fast_weights():
    maml = ml.MAML(small_convnet().float(), loss=F.cross_entropy, lr=0.1)
    tasks = class_tasks((1, 4, 4)).to(dtype=torch.float32)
    exact = meta_gradient(maml, tasks)["model.5.weight"]
    with torch.autocast("cpu", torch.bfloat16):
        weights = maml.adapt(tasks.support_x[0], tasks.support_y[0])
        assert maml.predict(tasks.query_x[0], weights).dtype == torch.bfloat16
        assert {weight.dtype for weight in weights.values()} == {torch.float32}
        for execution in ("loop", "batched"):
            found = meta_gradient(maml, tasks, execution, recompute=True)["model.5.weight"]
            assert 1e-5 < (found - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"steps": 1.5}, "steps must be"),
        ({"norm": "suport"}, "Did you mean 'support'"),
        ({"norm": "layer"}, "without batch norm"),
        ({"loss": None}, "Give one function"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ml.MetalearnError, match=message):
        ml.MAML(small_convnet(), **{"loss": F.cross_entropy} | options)


def test_a_subclass_that_cuts_the_graph_is_an_error():
    class Cut(ml.MAML):
        def adapt(self, x, y, *, steps=None, ways=None):
            return {name: weight.detach() for name, weight in super().adapt(x, y).items()}

    with pytest.raises(ml.MetalearnError, match=r"Cut\.adapt returned '0\.weight'"):
        Cut(tanh_network(), loss=F.mse_loss)(regression_tasks().unbind()[0])
