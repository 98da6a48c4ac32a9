import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import optim

import metalearn as ml
from examples import prune_graph_edges
from tests.support import assert_same, gradients_of, meta_gradient, regression_tasks, tanh_network

OPTIMIZERS = [
    partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    *(optim.AdamW, optim.NAdam, optim.RMSprop, optim.Adagrad, optim.Rprop, optim.ASGD),
    *(optim.Adafactor, optim.LBFGS),
]


def train(model, optimizer, steps):
    x, y = torch.randn(2, 8, 2, generator=torch.Generator().manual_seed(1)).double()

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y[:, :1])
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def pruned(model=None, make=optim.Adam, **options):
    model = model or tanh_network()
    optimizer = make(model.parameters(), lr=0.01)
    return model, optimizer, ml.Pruner(model, optimizer, **options)


def with_values(*tensors):
    return torch.nn.ParameterList([torch.tensor([values]) for values in tensors])


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_pruned_entries_stay_zero_and_survivors_keep_learning(make):
    model, optimizer, pruner = pruned(make=make)
    train(model, optimizer, 3)
    pruner.prune(0.4)
    for _ in range(3):
        before = copy.deepcopy(model.state_dict())
        train(model, optimizer, 1)
        for name, kept in pruner.masks.items():
            parameter = model.get_parameter(name)
            assert not parameter[~kept].any()
            assert not parameter.grad[~kept].any()
            # A unit that has lost its only output has nothing left to learn.
            assert (parameter != before[name])[parameter.grad != 0].float().mean() > 0.5
            moments = [v for v in optimizer.state[parameter].values() if getattr(v, "ndim", 0) == 2]
            if make not in (optim.Rprop, optim.Adafactor):  # their state is not made of moments
                assert not any(moment[~kept].any() for moment in moments)
    assert sum(int((model.state_dict()[name] == 0).sum()) for name in pruner.masks) == 6
    assert list(model.state_dict()) == list(tanh_network().state_dict())


@pytest.mark.parametrize(
    ("scope", "expected"),
    [("global", [[0, 0, 0, 0], [5, -6, 7, 8]]), ("tensor", [[0, 0, 3, -4], [0, 0, 7, 8]])],
)
def test_the_smallest_magnitudes_go(scope, expected):
    model, _, pruner = pruned(with_values([1.0, -2, 3, -4], [5.0, -6, 7, 8]), scope=scope)
    pruner.prune(0.5)
    assert [parameter[0].tolist() for parameter in model] == expected


def test_ties_prune_the_share_asked_for_and_shares_compound():
    model, _, pruner = pruned(with_values([1.0] * 100))
    pruner.prune(0.5)
    pruner.prune(0.2, of="remaining")
    assert (pruner.sparsity, model[0].sum().item()) == (0.6, 40)
    with pytest.raises(ml.MetalearnError, match=r"60\.0%.*of='remaining'"):
        pruner.prune(0.5)


@pytest.mark.parametrize(
    "make",
    [
        *(optim.Adam, optim.NAdam, optim.Rprop, optim.ASGD),
        partial(optim.SGD, momentum=0.9, dampening=0.5),
        partial(optim.Adagrad, initial_accumulator_value=0.1),
    ],
)
def test_after_a_rewind_training_starts_afresh(make):
    model = tanh_network()
    twin = copy.deepcopy(model)
    _, optimizer, pruner = pruned(model, make, include=["*"], rewind=True)
    train(model, optimizer, 5)
    pruner.prune(0.3)
    _, twin_optimizer, twin_pruner = pruned(twin, make, include=["*"], rewind=True)
    twin_pruner.load_state_dict(pruner.state_dict())
    assert_same(model.state_dict(), twin.state_dict(), tolerance=0)
    train(model, optimizer, 2), train(twin, twin_optimizer, 2)
    assert_same(model.state_dict(), twin.state_dict())


def test_a_rewound_gate_is_exactly_zero_or_one():
    model, optimizer, pruner = pruned(with_values([1.0] * 4), rewind=True)
    (model[0] * torch.tensor([1.0, -1, 1, -1])).sum().backward()
    optimizer.step()
    pruner.prune(0.5)
    assert model[0].tolist() == [[0, 1, 0, 1]]


def test_a_replaced_parameter_stops_the_next_step():
    model, optimizer, _ = pruned()
    model[0].weight = torch.nn.Parameter(model[0].weight.detach() * 0.5)
    with pytest.raises(ml.MetalearnError, match=r"'0\.weight' was replaced.*copy_"):
        train(model, optimizer, 1)


def test_bad_arguments_are_refused():
    with pytest.raises(ml.MetalearnError, match=r"'0\.wieght'.*Did you mean '0\.weight'"):
        pruned(include=["0.wieght"])
    with pytest.raises(ml.MetalearnError, match="from 0 to 1"):
        pruned()[2].prune(50)


@pytest.mark.parametrize("execution", ["loop", "batched"])
def test_meta_training_equals_that_of_a_network_with_the_mask_built_in(execution, monkeypatch):
    maml, tasks = ml.MAML(tanh_network(), loss=F.mse_loss, lr=0.1, steps=3), regression_tasks()
    _, _, pruner = pruned(maml, include=["0.weight"])
    step = ml.MetaGradient(maml, execution=execution)
    step(tasks)
    monkeypatch.delattr("metalearn.execution.torch_internals.WeakTensorTable")  # no new trace
    pruner.prune(0.5)
    kept, reference = pruner.masks["0.weight"], tanh_network()
    reference.load_state_dict(maml.model.state_dict())
    reference[0].forward = lambda x: F.linear(x, reference[0].weight * kept, reference[0].bias)

    maml.zero_grad()
    found = step(tasks) | gradients_of(maml)

    assert_same(found, meta_gradient(ml.MAML(reference, loss=F.mse_loss, lr=0.1, steps=3), tasks))
    assert not found["model.0.weight"][~kept].any()
    for steps in (1, 2, 3):
        fast = maml.adapt(tasks.support_x[0], tasks.support_y[0], steps=steps)
        assert torch.equal(fast["0.weight"] != 0, kept)
    assert ml.check(maml, tasks.unbind(), executions=[])


def test_the_graph_example_prunes_misleading_edges_first():
    model = prune_graph_edges.main()
    is_kept = model.edge_mask != 0
    is_misleading = model.sources % 2 != model.targets % 2
    assert is_kept.float().mean().item() == pytest.approx(0.8**4, abs=0.001)
    assert is_misleading[is_kept].float().mean() < 0.2


def test_a_rewind_gives_adagrad_no_state_for_a_weight_that_it_does_not_hold():
    frozen, trained = torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2)
    optimizer = optim.Adagrad(trained.parameters())
    ml.Pruner(torch.nn.Sequential(frozen, trained), optimizer, rewind=True).prune(0.5)
    assert optimizer.state_dict()["state"].keys() == {0, 1}
