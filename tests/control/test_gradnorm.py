import copy

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.tasks import Oscillators
from tests.support import assert_same, gradients_of, tanh_network


def four_losses(model, x):
    output = 100 * model(x).sigmoid()
    return [output.sum(), output.mean(), output.norm(2), output.norm(3)]


def test_it_follows_the_papers_formula_and_leaks_nothing_into_the_model():
    model, x = tanh_network(), torch.randn(50, 2).double()
    balance, shared = ml.GradNorm(n_losses=4, alpha=0.5, lr=0.025).double(), model[0].weight
    weights = torch.ones(4, dtype=torch.float64, requires_grad=True)
    adam, sgd = torch.optim.Adam([weights], lr=0.025), torch.optim.SGD(model.parameters(), lr=1e-3)
    initial = torch.stack(four_losses(model, x)).detach()
    for _ in range(6):
        losses = torch.stack(four_losses(model, x))
        expected_total = (weights.detach() * losses).sum()
        expected = torch.autograd.grad(expected_total, list(model.parameters()), retain_graph=True)
        norms = torch.stack(
            [
                torch.autograd.grad(part, shared, create_graph=True)[0].norm()
                for part in weights * losses
            ]
        )
        progress = losses / initial
        targets = (norms.mean() * (progress / progress.mean()) ** 0.5).detach()
        (weights.grad,) = torch.autograd.grad((norms - targets).abs().sum(), weights)
        adam.step()
        weights.data *= 4 / weights.data.sum()

        sgd.zero_grad()
        total = balance(four_losses(model, x), shared)
        total.backward()

        assert_same(total, expected_total)
        assert_same(tuple(parameter.grad for parameter in model.parameters()), expected)
        assert_same(balance.weights, weights.detach())
        sgd.step()
    assert balance.weights.argmin() == 0
    assert not list(balance.parameters())


def test_weights_stay_positive_and_sum_to_the_number_of_losses():
    balance = ml.GradNorm(2, lr=5.0, weights=[1, 3])
    assert balance.weights.tolist() == [0.5, 1.5]
    for _ in range(3):
        balance.update([1.0, 1.0], [1e9, 1.0])
        assert 0 < balance.weights[0] < 1e-3
        assert balance.weights.sum().item() == pytest.approx(2)


def test_initial_losses_reset_eval_mode_and_stored_state():
    balance = ml.GradNorm(2, initial_losses=[4.0, 1.0])
    balance.update([1.0, 1.0], [1.0, 1.0])
    assert balance.weights.tolist() == pytest.approx([0.975, 1.025])
    balance.reset()
    balance.update([3.0, 2.0], [1.0, 1.0])
    assert balance.initial_losses.tolist() == [3, 2]
    twin, before = ml.GradNorm(2), copy.deepcopy(balance.state_dict())
    twin.load_state_dict(before)
    assert_same(balance.eval()(torch.ones(2), None), torch.tensor(2.0), 1e-6)
    assert_same(balance.state_dict(), before, tolerance=0)
    for each in (balance.train(), twin):
        each.update([0.0, 0.0], [1.0, 2.0])
    assert_same(twin.state_dict(), balance.state_dict(), tolerance=0)


def test_an_activation_can_be_the_shared_tensor():
    model, balance = tanh_network(), ml.GradNorm(4)
    with ml.nn.capture(model, "1") as activations:
        balance(four_losses(model, torch.randn(50, 2).double()), activations["1"]).backward()
    assert balance.weights.argmin() == 0


@pytest.mark.parametrize(
    ("second", "shared", "message"),
    [
        (lambda w: -w.sum(), lambda w: w, "initial loss 'b' is -2"),
        (lambda w: 0 * w.sum(), lambda w: w, "initial loss 'b' is 0"),
        (lambda w: torch.ones((), requires_grad=True), lambda w: w, "'b' does not reach"),
        (lambda w: w.sum(), lambda w: w.data, "overwritten by a plain tensor"),
        (lambda w: w, lambda w: w, "scalar loss"),
    ],
)
def test_what_cannot_be_balanced_is_named(second, shared, message):
    weight, balance = torch.ones(2, requires_grad=True), ml.GradNorm(2)
    with pytest.raises(ml.MetalearnError, match=message):
        balance({"a": weight.sum(), "b": second(weight)}, shared(weight))
    assert_same(balance.state_dict(), ml.GradNorm(2).state_dict())


@pytest.mark.parametrize(
    ("execution", "options"),
    [
        ("loop", {"recompute": True}),
        ("batched", {"chunk_size": 2}),
        pytest.param("compiled", {}, marks=pytest.mark.slow),
    ],
)
def test_in_meta_training_the_norms_are_those_of_the_mean_gradients(execution, options):
    def objective(model, x, y, extras):
        return {"square": F.mse_loss(model(x), y), "size": 50 * model(x).square().mean()}

    maml = ml.MAML(ml.models.MLP(1, 1, hidden=[4], activation="tanh").double(), objective=objective)
    pruner = ml.Pruner(maml, torch.optim.SGD(maml.parameters()))
    balance = ml.GradNorm(2, weights=[1, 3]).double()
    twin, shared = copy.deepcopy(balance), maml.model.body[1].weight
    step = ml.MetaGradient(maml, execution=execution, balance=balance, **options)
    for number in range(3):
        tasks = (
            Oscillators().sample("train", range(3 * number, 3 * number + 3)).to(dtype=torch.float64)
        )
        pruner.prune(0.2 * number)
        each = [maml.objective(task).losses for task in tasks.unbind()]
        means = [sum(losses[name] for losses in each) / 3 for name in each[0]]
        kept = pruner.masks["body.1.weight"]
        norms = [ml.grad(mean, shared, retain_graph=True)[kept].norm() for mean in means]
        maml.zero_grad()
        twin.weighted_sum(means).backward()
        twin.update(means, norms)
        expected = gradients_of(maml)
        maml.zero_grad()
        assert_same(step(tasks)["loss"], sum(means).detach())
        assert_same(gradients_of(maml), expected)
        assert_same(balance.state_dict(), twin.state_dict())


def test_the_true_solution_of_an_oscillator_has_no_loss():
    task = Oscillators().task("train", 0).to(dtype=torch.float64)
    frequency, damping, position, velocity = task.extras.values()
    system = torch.tensor([[0, 1], [-(frequency**2), -2 * damping]])

    def solution(times):
        return torch.matrix_exp(times[..., None] * system)[:, :1] @ torch.stack(
            [position, velocity]
        )

    losses = Oscillators.objective(solution, task.query_x, task.query_y, task.extras)
    assert max(losses.values()) < 1e-12
    shifted = Oscillators.objective(
        lambda t: solution(t) + 1, task.query_x, task.query_y, task.extras
    )
    expected = {"data": 1, "equation": 1, "initial": 0.5}
    assert {name: loss.item() for name, loss in shifted.items()} == pytest.approx(expected)
