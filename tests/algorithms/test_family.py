"""What sets each algorithm apart, against its paper's formulas."""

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


def scrambled(module):
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def support_gradients(model, task, loss=F.cross_entropy):
    return ml.grad(loss(model(task.support_x), task.support_y), dict(model.named_parameters()))


def adapted(algorithm, task, **options):
    return algorithm.adapt(task.support_x, task.support_y, **options)


@pytest.fixture
def task():
    return class_tasks((1, 4, 4), ways=3).unbind()[0]


@pytest.fixture
def mlp():
    return ml.models.MLP((1, 4, 4), 2, hidden=[7], activation="tanh").double()


@pytest.mark.parametrize(("method", "moves_head"), [(ml.ANIL, True), (ml.BOIL, False)])
def test_anil_and_boil_adapt_one_part_and_train_both(method, moves_head):
    model, tasks = tanh_network(), regression_tasks()
    algorithm = method(model, loss=F.mse_loss)
    weights = adapted(algorithm, tasks.unbind()[0])
    for name, own in model.named_parameters():
        assert torch.equal(weights[name], own) != (name.startswith("2") == moves_head)
    assert all(gradient.any() for gradient in meta_gradient(algorithm, tasks).values())


def test_meta_sgd_has_a_rate_for_each_element_of_either_sign(task):
    model = small_convnet()
    algorithm = scrambled(ml.MetaSGD(model, loss=F.cross_entropy, lr=0.01, norm="transductive"))
    rates, gradients = algorithm.rates(), support_gradients(model, task)
    assert rates["0.weight"].shape == (3, 1, 3, 3) and rates["0.weight"].min() < 0
    expected = {n: p - rates[n] * gradients[n] for n, p in model.named_parameters()}
    assert_same(adapted(algorithm, task), expected)


def test_meta_curvature_starts_as_maml_and_transforms_each_axis(task):
    model = ml.nn.Sequential(
        ml.nn.Conv2d(1, 2, 1), ml.nn.Conv2d(2, 3, 4), torch.nn.Flatten()
    ).double()
    algorithm = ml.MetaCurvature(model, loss=F.cross_entropy, lr=0.1)
    assert_same(algorithm(task), plain_maml(model, F.cross_entropy, task, 0.1, 1))
    state = scrambled(algorithm).state_dict()
    weights, gradients = adapted(algorithm, task), support_gradients(model, task)
    outputs, inputs, filters = (state[f"{a}.1/weight"] for a in ("outputs", "inputs", "filters"))
    curved = torch.kron(outputs, torch.kron(inputs, filters)) @ gradients["1.weight"].flatten()
    assert_same(weights["1.weight"], model[1].weight - 0.1 * curved.view(3, 2, 4, 4))
    assert_same(
        weights["1.bias"], model[1].bias - 0.1 * state["scales.1/bias"] * gradients["1.bias"]
    )


OFF = {"multi_step_until": 0, "first_order_until": 0, "rates_by_step": False, "norm_by_step": False}


@pytest.mark.parametrize(
    ("part", "step", "shares", "first_order"),
    [
        ({}, 0, [0, 0, 1], False),
        ({"multi_step_until": 0.5}, 0, [1 / 3, 1 / 3, 1 / 3], False),
        ({"multi_step_until": 0.5}, 25, [1 / 6, 1 / 6, 2 / 3], False),
        ({"multi_step_until": 0.5}, 49, [0.01, 0.01, 0.98], False),
        ({"multi_step_until": 0.5}, 50, [0, 0, 1], False),
        ({"first_order_until": 0.5}, 49, [0, 0, 1], True),
        ({"first_order_until": 0.5}, 50, [0, 0, 1], False),
    ],
)
def test_maml_plus_plus_anneals_its_loss_and_its_order(part, step, shares, first_order):
    model, task = tanh_network(), regression_tasks().unbind()[0]
    algorithm = ml.MAMLPlusPlus(model, loss=F.mse_loss, lr=0.1, steps=3, **OFF | part)
    algorithm.set_progress(step, 100)
    losses = [plain_maml(model, F.mse_loss, task, 0.1, k, first_order) for k in (1, 2, 3)]
    total = sum(share * loss for share, loss in zip(shares, losses, strict=True))
    expected = ml.grad(total, dict(algorithm.named_parameters())) | {"loss": losses[-1]}
    assert_same(meta_gradient(algorithm, [task], "batched"), expected)


def test_maml_plus_plus_has_rates_and_batch_norm_for_each_step(task):
    model = small_convnet()
    algorithm = scrambled(
        ml.MAMLPlusPlus(model, loss=F.cross_entropy, steps=2, norm="transductive")
    )
    rates, offsets = algorithm.rates(), algorithm.norm_offsets.tensors()
    weights = dict(model.named_parameters())
    for step in range(4):
        weights |= {n: model.get_parameter(n) + rows[min(step, 2)] for n, rows in offsets.items()}
        assert_same(adapted(algorithm, task, steps=step), weights)
        loss = F.cross_entropy(model(task.support_x, weights=weights), task.support_y)
        gradients = ml.grad(loss, weights)
        weights |= {n: weights[n] - rate[min(step, 1)] * gradients[n] for n, rate in rates.items()}
    assert set(offsets) == {"1.weight", "1.bias"} == weights.keys() - rates.keys()
    assert_matches_finite_differences(algorithm, task)


def test_maml_plus_plus_keeps_running_statistics_for_each_step(task):
    model = small_convnet(momentum=1.0)
    algorithm = ml.MAMLPlusPlus(model, loss=F.cross_entropy, lr=0.5, steps=2, norm="running")
    kernels = [adapted(algorithm, task, steps=step) for step in range(3)]
    meta_gradient(algorithm, [task])
    for step, weights in enumerate(kernels):
        output = F.conv2d(task.support_x, weights["0.weight"], weights["0.bias"], padding=1)
        assert_same(adapted(algorithm, task, steps=step)["1.running_mean"], output.mean((0, 2, 3)))


@pytest.mark.parametrize("adapt", [None, ["2.*"]])
def test_a_converged_imaml_has_the_derivative_of_the_query_loss(adapt):
    task = regression_tasks().unbind()[0]
    options = {"lr": 0.08, "steps": 70, "strength": 5.0, "cg_steps": 25, "adapt": adapt}
    imaml = ml.IMAML(tanh_network(width=2), loss=F.mse_loss, **options)
    found = meta_gradient(imaml, [task])
    for name, parameter in imaml.named_parameters():
        sides = []
        for shift in (1e-5, -2e-5):
            parameter.data.view(-1)[0] += shift
            sides.append(ml.evaluate(imaml, [task], execution="loop").loss.mean)
        parameter.data.view(-1)[0] += 1e-5
        assert found[name].view(-1)[0].item() == pytest.approx((sides[0] - sides[1]) / 2e-5, 1e-5)


def test_reptile_takes_batches_without_replacement():
    seen = []

    def objective(model, x, y, extras):
        seen.append(x[:, 0].tolist())
        return F.mse_loss(model(x), y)

    tasks = regression_tasks(shots=6)
    adapted(
        ml.Reptile(tanh_network(), objective=objective, steps=3, batch_size=2), tasks.unbind()[0]
    )
    assert sorted(value for batch in seen for value in batch) == sorted(tasks.support_x[0, :, 0])
    assert_matches_loop(ml.Reptile(tanh_network(), loss=F.mse_loss, batch_size=4), tasks)


def test_cavia_adapts_a_context_from_zero_that_enters_by_film(task):
    network = small_convnet()
    cavia = ml.CAVIA(network, loss=F.cross_entropy, context_size=4, steps=2, norm="transductive")
    weights = adapted(cavia, task)
    assert [n for n, p in cavia.model.named_parameters() if not torch.equal(weights[n], p)] == [
        "context"
    ]
    scale, shift = (cavia.model.modulation.weight @ weights["context"]).view(2, 3, 1, 1)
    expected = network[2:](network[:2](task.query_x) * (1 + scale) + shift)
    assert_same(cavia.predict(task.query_x, weights), expected)
    assert meta_gradient(cavia, [task])["model.context"] is None
    assert_matches_loop(cavia, class_tasks((1, 4, 4)))


def distances(model, task):
    features = model.body(task.support_x)
    centres = torch.stack([features[task.support_y == label].mean(0) for label in range(3)])
    return torch.cdist(model.body(task.query_x), centres).square()


def test_protonet_scores_by_squared_distance_with_any_number_of_classes(mlp, task):
    protonet = ml.ProtoNet(mlp, loss=F.cross_entropy)
    scores = protonet.predict(task.query_x, adapted(protonet, task))
    assert_same(scores.softmax(1), (-distances(mlp, task)).softmax(1))
    with_empty_class = protonet.predict(task.query_x, adapted(protonet, task, ways=4))
    assert with_empty_class.softmax(1)[:, 3].max() < 1e-8


def test_protonet_trains_on_an_episodes_statistics_and_tests_on_running_ones(task):
    model = ml.models.MLP((1, 4, 4), 2, hidden=[7], norm="batch").double()
    protonet = ml.ProtoNet(model, loss=F.cross_entropy, norm="running")
    twin = ml.nn.materialize(model, dict(model.named_parameters()))
    support, query = twin.body(torch.cat([task.support_x, task.query_x])).chunk(2)
    scores = -torch.cdist(query, support.view(2, 3, -1).mean(0)).square()
    assert_same(meta_gradient(protonet, [task])["loss"], F.cross_entropy(scores, task.query_y))
    assert_same(model.state_dict(), twin.state_dict())
    expected = F.cross_entropy(-distances(twin.eval(), task), task.query_y)
    assert ml.evaluate(protonet, [task]).loss.mean == pytest.approx(expected.item())


def test_protomaml_starts_from_the_prototypes_even_behind_a_frozen_body(mlp, task):
    options = {"loss": F.cross_entropy, "lr": 0.3, "learn_scale": True}
    start = adapted(ml.ProtoNet(mlp, loss=F.cross_entropy), task)
    twin = ml.nn.materialize(mlp, start)
    assert_same(ml.ProtoMAML(mlp, **options)(task), plain_maml(twin, F.cross_entropy, task, 0.3, 1))
    frozen = ml.ProtoMAML(mlp, freeze=["body.*"], **options)
    assert not torch.equal(adapted(frozen, task)["head.bias"], start["head.bias"])
    assert_matches_finite_differences(frozen, task)


@pytest.mark.parametrize("shots", [1, 4])  # fewer examples than features, and more
def test_r2d2_is_scaled_ridge_regression(mlp, shots):
    task = class_tasks((1, 4, 4), shots=shots).unbind()[0]
    r2d2 = ml.R2D2(mlp, loss=F.cross_entropy, ridge=3.0, scale=2.0)
    r2d2.bias.data += 0.5
    support, query = (F.pad(mlp.body(x), (0, 1), value=1) for x in (task.support_x, task.query_x))
    stacked = torch.cat([support, 3**0.5 * torch.eye(8, dtype=torch.float64)])
    fit = torch.linalg.lstsq(stacked, F.pad(F.one_hot(task.support_y).double(), (0, 0, 0, 8)))
    assert_same(r2d2.predict(task.query_x, adapted(r2d2, task)), 2 * query @ fit.solution + 0.5)


def test_finetune_trains_on_the_data_sets_own_classes(mlp, task):
    ids = torch.tensor([7, 2, 5])
    task = ml.Task(*list(vars(task).values())[:4], ways=3, extras={"classes": ids})
    baseline = ml.FineTune(mlp, loss=F.cross_entropy, classes=9)
    x, y = torch.cat([task.support_x, task.query_x]), torch.cat([task.support_y, task.query_y])
    assert_same(baseline(task), F.cross_entropy(baseline.classifier(mlp.body(x)), ids[y]))
    assert adapted(baseline, task, steps=0)["head.weight"].tolist() == [[0] * 7] * 3
    with pytest.raises(ml.MetalearnError, match="FineTune's argument classes"):
        ml.FineTune(ml.models.MLP(16, 3).double(), loss=F.cross_entropy)(task)
