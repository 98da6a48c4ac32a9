import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import metalearn as ml
from tests.support import assert_matches_loop, assert_same, regression_tasks, tanh_network

EXECUTIONS = pytest.mark.parametrize("execution", ["loop", "batched"])


def peak_bytes(function):
    """The most tensor memory that a warmed-up call holds at once."""
    function(), function()
    with profile(profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def deep_learner(steps):
    model = tanh_network(torch.nn.Tanh(), torch.nn.Linear(16, 16), width=16)
    return ml.MAML(model, loss=F.mse_loss, steps=steps)


@EXECUTIONS
def test_recompute_gives_the_same_gradient_with_dropout_and_a_learnt_rate(execution):
    rate = torch.nn.Parameter(torch.tensor(0.1).double())
    model = tanh_network(ml.nn.BatchNorm1d(5), torch.nn.Dropout(0.3))
    maml = ml.MAML(model, loss=F.mse_loss, lr=rate, steps=4, norm="support")
    assert_matches_loop(maml, regression_tasks(), execution, recompute=True)
    assert rate.grad.abs() > 0


@EXECUTIONS
def test_with_recompute_memory_hardly_grows_with_the_steps(execution):
    tasks = regression_tasks(1, shots=1000)

    def peak(steps, recompute):
        step = ml.MetaGradient(deep_learner(steps), execution=execution, recompute=recompute)
        return peak_bytes(lambda: step(tasks))

    assert peak(12, True) < 1.2 * peak(3, True)
    assert peak(12, False) > 2 * peak(12, True)


@EXECUTIONS
def test_memory_does_not_grow_with_the_meta_batch(execution):
    step = ml.MetaGradient(deep_learner(1), execution=execution, chunk_size=2)
    few, many = regression_tasks(4, shots=1000), regression_tasks(40, shots=1000)
    assert peak_bytes(lambda: step(many)) < 1.1 * peak_bytes(lambda: step(few))


def test_evaluation_memory_grows_neither_with_tasks_nor_with_steps():
    def peak(count, steps):
        maml, tasks = deep_learner(steps), regression_tasks(count, shots=1000)
        return peak_bytes(lambda: ml.evaluate(maml, tasks, execution="loop"))

    assert peak(8, 12) < 1.1 * peak(2, 2)


def test_an_outer_step_leaves_no_graph_behind():
    maml = deep_learner(2)
    metrics = ml.MetaGradient(maml, execution="loop")(regression_tasks())
    kept = [*metrics.values(), *(parameter.grad for parameter in maml.parameters())]
    assert_same([tensor.requires_grad for tensor in kept], [False] * 7)
