import copy
import functools
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import metalearn as ml
from metalearn.core.trees import tensors_in
from metalearn.inner.replay import Schedule
from tests.support import assert_same, tanh_network

influence = functools.partial(ml.inner.influence, progress=False)
RULES = {
    "momentum": ml.inner.SGD(lambda step: 0.1 / (1 + step), momentum=0.8),
    "adamw": ml.inner.Clipped(ml.inner.AdamW([0.02, 0.01], eps_root=1e-4), norm=1.0),
}


class Problem:
    def __init__(self, *middle, width=5):
        self.model, self.calls = tanh_network(*middle, width=width), 0
        self.x, self.y = torch.randn(12, 2).double(), torch.randn(12, 1).double()
        self.shares = torch.ones(12, dtype=torch.float64, requires_grad=True)
        self.start = dict(self.model.named_parameters())

    def losses(self, weights, rows=slice(3)):
        return (self.model(self.x[rows], weights=weights) - self.y[rows]).square()

    def loss_at(self, weights, step):
        self.calls, rows = self.calls + 1, slice(step % 3 * 4, step % 3 * 4 + 4)
        return self.shares[rows] @ self.losses(weights, rows)[:, 0] / 4

    def influence(self, rule, steps, **options):
        options = {"of": self.losses, "by": self.shares} | options
        return influence(self.loss_at, self.start, rule, steps, **options)


def test_it_equals_finite_differences_of_training_with_torch():
    problem = Problem()
    found = problem.influence(ml.inner.Adam(0.05), 9, memory=3e5)

    def retrained(shift):
        weights = {n: w.detach().clone().requires_grad_() for n, w in problem.start.items()}
        optimizer, problem.shares = torch.optim.Adam(weights.values(), 0.05), 1 + shift
        for step in range(9):
            optimizer.zero_grad()
            problem.loss_at(weights, step).backward()
            optimizer.step()
        return problem.losses(weights)

    shift = 1e-6 * torch.randn(12, dtype=torch.float64)
    assert found.shape == (3, 1, 12) and not found.requires_grad
    assert_same(found @ shift * 1e6, (retrained(shift) - retrained(-shift)) / 2e-6, 1e-6)
    assert all(weight.grad is None for weight in problem.start.values())


@pytest.mark.parametrize(("steps", "memory"), [(1, None), (4, 0), (14, 2e5), (14, None)])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_any_budget_gives_the_whole_graphs_derivative_and_random_numbers(rule, steps, memory):
    problem = Problem(torch.nn.Dropout(0.2))
    torch.manual_seed(1)
    values = problem.losses(ml.inner.unroll(problem.loss_at, problem.start, rule, steps))
    expected = torch.stack([ml.grad(value, problem.shares, retain_graph=True) for value in values])
    next_number = torch.rand(1)
    torch.manual_seed(1)
    with torch.no_grad():
        assert_same(problem.influence(rule, steps, memory=memory)[:, 0], expected)
    assert torch.rand(1) == next_number


class Normalized(torch.nn.Module):
    def __init__(self, momentum):
        super().__init__()
        self.batch, self.is_checkpointed = torch.nn.BatchNorm1d(6, momentum=momentum), False
        self.instance = torch.nn.InstanceNorm1d(2, track_running_stats=True)

    def forward(self, x):
        x = (
            checkpoint(self.batch, x, use_reentrant=False)
            if self.is_checkpointed
            else self.batch(x)
        )
        return self.instance(x.view(-1, 2, 3)).flatten(1)


def with_weights(model, weights, x):
    return model(x, weights=weights)


@pytest.mark.parametrize(
    ("call", "momentum"),
    [(with_weights, 0.1), (with_weights, None), (torch.func.functional_call, 0.1)],
)
def test_eval_mode_has_the_running_statistics_of_the_training(call, momentum):
    problem = Problem(Normalized(momentum), width=6)
    shift = 1e-6 * torch.randn(12, dtype=torch.float64)
    model, x, y = problem.model, problem.x, problem.y

    def retrained(shares):
        own = copy.deepcopy(model).train()
        optimizer = torch.optim.SGD(own.parameters(), 0.02)
        for _ in range(3):
            optimizer.zero_grad()
            (shares @ (own(x) - y).square()).backward()
            optimizer.step()
        return own.eval()(x[:2])

    expected = (retrained(1 + shift) - retrained(1 - shift)) / 2e-6
    # functional_call restores the model before a checkpoint runs again.
    model[1].is_checkpointed = call is not torch.func.functional_call
    found = influence(
        lambda weights, step: problem.shares @ (call(model.train(), weights, x) - y).square(),
        *(dict(model.named_parameters()), ml.inner.SGD(0.02), 3),
        of=lambda weights: call(model.eval(), weights, x[:2]),
        by=problem.shares,
        memory=0,
    )
    assert_same(found @ shift * 1e6, expected, 1e-6)
    assert not any(b.any() for name, b in model.named_buffers() if name.endswith("mean"))


@pytest.mark.parametrize("layer", [torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(5)])
def test_a_training_that_would_differ_from_torchs_is_an_error(layer):
    problem = Problem(layer)
    torch.nn.init.zeros_(problem.model[-1].weight)  # the first loss is then the same in both modes
    with pytest.raises(ml.MetalearnError, match=r"call model\.train"):
        problem.influence(
            ml.inner.SGD(0.1), 2, of=lambda w: problem.model.eval()(problem.x, weights=w)
        )


def test_the_start_the_rule_and_the_measure_may_depend_on_it_too():
    by = torch.rand(3, dtype=torch.float64, requires_grad=True).exp()
    start, rule = {"w": by.sin(), "fixed": 2 * by}, ml.inner.SGD(0.02 * by[0], momentum=0.5)

    def loss_at(weights, step):
        return (by * (weights["w"] - weights["fixed"]).square()).sum()

    def of(weights):
        return weights["w"] @ by

    found = influence(loss_at, start, rule, 8, of=of, by=by, adapt=["w"], memory=6e4)
    assert_same(found, ml.grad(of(ml.inner.unroll(loss_at, start, rule, 8, adapt=["w"])), by))


class PeakBytes(TorchDispatchMode):
    """The most bytes that the tensors made inside the block held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in () if operator.is_view else tensors_in(result):
            if tensor.nbytes > 10_000:
                self.sizes[tensor.untyped_storage()] = tensor.nbytes
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def test_it_keeps_within_its_budget_although_later_steps_are_larger():
    x, shares = torch.randn(400, 100), torch.ones(400, requires_grad=True)
    start, rule = {"w": torch.randn(100, 100) / 10}, ml.inner.SGD(0.1, momentum=0.5)

    def loss_at(weights, step):
        rows = torch.arange(10 + 4 * step)
        return shares[rows] @ (x[rows] @ weights["w"]).tanh().square().mean(1) / len(rows)

    peaks = []
    for memory in (3e6, 1e9):
        with PeakBytes() as tracker:
            influence(
                loss_at, start, rule, 50, of=lambda w: w["w"][0, :2], by=shares, memory=memory
            )
        peaks.append(tracker.peak)
    assert 1.5e6 < peaks[0] < 3e6 < peaks[1] / 3


def test_many_values_share_one_replay_and_more_memory_saves_steps():
    problem, counts = Problem(), []
    for rows, memory in ((slice(1), 4e5), (slice(6), 4e5), (slice(6), None)):
        problem.calls, of = 0, functools.partial(problem.losses, rows=rows)
        problem.influence(RULES["momentum"], 20, of=of, memory=memory)
        counts.append(problem.calls)
    assert 1.2 * counts[0] > counts[1] > counts[2] and counts[2] < 27


@pytest.mark.parametrize("slots", [0, 1, 2, 4])
def test_the_schedule_repeats_as_few_steps_as_the_best_of_all_schedules(slots):
    @functools.cache
    def fewest(steps, free):
        if steps == 1 or not free:
            return steps * (steps - 1) // 2
        return min(at + fewest(steps - at, free - 1) + fewest(at, free) for at in range(1, steps))

    for steps in range(1, 40):
        taken = []
        schedule = Schedule(range(steps), [1] * (slots + 1))
        order = schedule.last_to_first(0, lambda part, at: taken.extend(part) or at + len(part))  # noqa: B023
        assert [(*part, at) for part, at in order] == [(n, n) for n in reversed(range(steps))]
        assert len(taken) == fewest(steps, slots)


def test_it_shows_progress_unless_told_not_to(capsys):
    for progress in (True, False):
        Problem().influence(ml.inner.SGD(0.1), 2, progress=progress)
        assert ("influence" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": torch.ones(12)}, "requires grad"),
        ({"by": torch.ones(12, requires_grad=True)}, "does not depend on by"),
        ({"of": lambda weights: dict(weights)}, "one tensor of real values"),
        ({"of": lambda weights: weights["0.bias"].detach()}, "does not depend on the weights"),
        ({"of": lambda weights: weights["0.bias"] * torch.inf}, "not finite"),
        ({"memory": "1 GB"}, "memory must be"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ml.MetalearnError, match=message):
        Problem().influence(ml.inner.SGD(0.1), 2, **options)


def test_a_loss_that_cannot_be_repeated_is_an_error_with_any_budget():
    problem = Problem()
    problem.loss_at = lambda w, step: (
        F.relu(problem.shares.sum() + np.random.rand()) * problem.losses(w).sum()
    )
    with pytest.raises(ml.MetalearnError, match="recomputed"):
        problem.influence(ml.inner.SGD(0.001), 3)


def test_a_missing_second_derivative_is_refused_with_any_budget():
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x)
        backward = staticmethod(once_differentiable(lambda ctx, gradient: gradient))

    problem = Problem()
    problem.loss_at = lambda weights, step: Square.apply(problem.shares[:5] @ weights["0.bias"])
    with pytest.raises(ml.MetalearnError, match="once_differentiable"):
        problem.influence(ml.inner.SGD(0.01), 3, memory=0)


def test_a_backward_function_that_cannot_take_a_batch_gets_one_value_at_a_time():
    class ByNumpy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: torch.from_numpy(2 * gradient.numpy()))

    problem, rule = Problem(), ml.inner.SGD(0.1)
    found = problem.influence(rule, 2, of=lambda weights: ByNumpy.apply(problem.losses(weights)))
    assert_same(found, 2 * problem.influence(rule, 2))
