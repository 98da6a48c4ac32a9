import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import assert_same, gradients_of, meta_gradient, regression_tasks

SOLVERS = ["cg", "neumann", "exact"]


def ridge_problem(scale=1.0):
    x, y = (torch.randn(30, n, dtype=torch.float64, requires_grad=True) for n in (3, 2))
    strengths = torch.rand(3, 1, dtype=torch.float64, requires_grad=True)

    def loss_at(weights):
        w = torch.cat([weights["a"], weights["b"]])
        return scale * ((x @ w - y).square().sum() + (strengths * w * w).sum())

    closed = torch.linalg.solve(x.T @ x + strengths.flatten().diag(), x.T @ y)
    return loss_at, {"a": closed[:1], "b": closed[1:]}, [x, y, strengths]


def outer(weights):
    return weights["a"].sin().sum() + weights["b"].pow(3).sum()


def detached(weights, shift=0.0):
    return {name: weight.detach() + shift for name, weight in weights.items()}


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("solver", SOLVERS)
def test_it_equals_the_gradient_of_a_closed_form(solver, scale):
    loss_at, closed, inputs = ridge_problem(scale)
    found = ml.inner.implicit(loss_at, detached(closed), solver=solver, steps=100)
    assert_same(found, closed, 0)
    assert_same(ml.grad(outer(found), inputs), ml.grad(outer(closed), inputs))


@pytest.mark.parametrize("solver", SOLVERS)
def test_damping_is_added_to_the_hessian(solver):
    centre = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    found = ml.inner.implicit(
        lambda w: 1.5 * (w - centre).square().sum(), centre.detach(), solver=solver, damping=1.0
    )
    assert ml.grad(found.sum(), centre).tolist() == pytest.approx([0.75, 0.75])


def test_neumann_converges_when_the_gradient_misses_the_steepest_direction():
    centre = torch.ones(2, dtype=torch.float64, requires_grad=True)
    turn = torch.tensor([[0.6, 0.8], [-0.8, 0.6]], dtype=torch.float64)

    def loss_at(w):
        return ((turn @ (w - centre)).square() * torch.tensor([1.0, 5.0])).sum()

    found = ml.inner.implicit(loss_at, centre.detach(), solver="neumann", steps=200)
    assert_same(ml.grad(turn[0] @ found, centre), turn[0])


@pytest.mark.parametrize("solver", SOLVERS)
def test_it_refuses_weights_that_are_no_minimum(solver):
    loss_at, closed, _ = ridge_problem()
    with pytest.raises(ml.MetalearnError, match="not near a minimum"):
        ml.inner.implicit(loss_at, detached(closed, 0.05), solver=solver)
    with pytest.raises(ml.MetalearnError, match="implicit"):  # a maximum
        outer(ml.inner.implicit(lambda w: -loss_at(w), detached(closed), solver=solver)).backward()
    outer(ml.inner.implicit(loss_at, detached(closed, 1), solver=solver, tolerance=None)).backward()


@pytest.mark.parametrize("solver", ["cg", "neumann"])
def test_a_solve_goes_on_until_it_has_converged(solver):
    loss_at, closed, inputs = ridge_problem()
    found = ml.inner.implicit(loss_at, detached(closed), solver=solver, steps=1, tolerance=1e-10)
    assert_same(ml.grad(outer(found), inputs), ml.grad(outer(closed), inputs), 1e-8)


def test_features_in_very_different_units_get_the_right_gradient_or_an_error():
    x, held_out = torch.randn(2, 200, 100, dtype=torch.float64) * torch.logspace(-2, 2, 100)
    y, ridge = torch.randn(200, dtype=torch.float64), torch.ones_like(x[0], requires_grad=True)
    closed = torch.linalg.solve(x.T @ x + ridge.diag(), x.T @ y)

    def gradient(**options):
        def loss_at(w):
            return (x @ w - y).square().sum() + ridge @ w**2

        found = ml.inner.implicit(loss_at, closed.detach(), **options)
        return ml.grad(F.mse_loss(held_out @ found, y), ridge)

    expected = ml.grad(F.mse_loss(held_out @ closed, y), ridge)
    assert (gradient() - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(ml.MetalearnError, match="has not converged"):
        gradient(solver="neumann", steps=2)


@pytest.mark.parametrize("penalty", [0.002, 0.02, 0.5])
def test_a_lasso_at_its_kink_is_refused(penalty):
    centre = torch.tensor([3.0, 0.001, -2.0], dtype=torch.float64, requires_grad=True)
    minimum = F.softshrink(centre.detach(), penalty)

    def loss_at(w, kept=slice(None)):
        return (w - centre[kept]).square().sum() / 2 + penalty * w.abs().sum()

    with pytest.raises(ml.MetalearnError, match="kink"):
        ml.inner.implicit(loss_at, minimum)
    off_the_kink = ml.inner.implicit(lambda w: loss_at(w, [0, 2]), minimum[[0, 2]])
    assert ml.grad(off_the_kink.sum(), centre).tolist() == pytest.approx([1, 0, 1])


def test_transforms_of_torch_func_get_our_own_error():
    def minimum(centre):
        return ml.inner.implicit(lambda w: (w - centre).square().sum(), centre.detach())

    assert_same(torch.autograd.functional.jacobian(minimum, torch.ones(2)), torch.eye(2))
    with pytest.raises(ml.MetalearnError, match=r"torch\.func"):
        torch.func.jacrev(minimum)(torch.ones(2))
    with pytest.raises(ml.MetalearnError, match="vectorize"):
        torch.autograd.functional.jacobian(minimum, torch.ones(2), vectorize=True)


def test_a_second_derivative_is_refused():
    loss_at, closed, inputs = ridge_problem()
    with pytest.raises(ml.MetalearnError, match="only a first derivative"):
        ml.grad(outer(ml.inner.implicit(loss_at, detached(closed))), inputs, create_graph=True)


class ProximalRidge(ml.Algorithm):
    """Ridge regression towards the model's weights, with or without ``implicit``."""

    def __init__(self, model, **options):
        super().__init__(model, loss=F.mse_loss)
        self.options = options

    def adapt(self, x, y, *, steps=None, ways=None):
        start = self.model.weight
        closed = torch.linalg.solve(x.T @ x + torch.eye(2), x.T @ y + start.T).T
        if not self.options:
            return {"weight": closed}

        def loss_at(weights):
            away = weights["weight"] - start
            return (x @ weights["weight"].T - y).square().sum() + away.square().sum()

        return ml.inner.implicit(loss_at, {"weight": closed.detach()}, **self.options)


@pytest.mark.parametrize(
    ("solver", "execution"),
    [
        *((s, e) for s in SOLVERS for e in ("loop", "batched")),
        pytest.param("cg", "compiled", marks=pytest.mark.slow),
    ],
)
def test_it_works_in_every_execution(solver, execution):
    model, tasks = torch.nn.Linear(2, 1, bias=False).double(), regression_tasks(shots=30)
    expected = meta_gradient(ProximalRidge(model), tasks)
    algorithm = ProximalRidge(model, solver=solver, steps=60 if solver == "neumann" else 3)
    assert_same(meta_gradient(algorithm, tasks, execution), expected)


def test_a_traced_solve_that_does_not_converge_stops_or_goes_on_in_the_loop():
    model, tasks = torch.nn.Linear(2, 1, bias=False).double(), regression_tasks(shots=2)
    tasks.support_x[:] = torch.eye(2)  # one step solves these
    algorithm = ProximalRidge(model, steps=1)
    named = ml.MetaGradient(algorithm, execution="batched")
    auto = ml.MetaGradient(algorithm, expected_calls=500)
    named(tasks), auto(tasks)
    assert auto.execution == "batched"
    tasks.support_x[1, 0, 0] = 3
    with pytest.raises(ml.MetalearnError, match="has not converged"):
        named(tasks)
    algorithm.zero_grad()
    assert_same(auto(tasks) | gradients_of(algorithm), meta_gradient(ProximalRidge(model), tasks))
