"""Holding a fast path to plain torch, and seeing which operators it ran."""

import copy
from collections import defaultdict

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import metalearn as ml
from metalearn.core.modes import InterceptOperators
from metalearn.core.task import listed
from metalearn.core.trees import tensors_in
from tests.support import assert_same, gradients_of, plain_maml


def plain_gradient(model, loss, tasks, lr, steps, first_order=False):
    """MAML's meta-gradient, one task after another, on torch's own kernels."""
    model = copy.deepcopy(model)
    model.zero_grad()
    with sdpa_kernel(SDPBackend.MATH):
        losses = [plain_maml(model, loss, task, lr, steps, first_order) for task in listed(tasks)]
    torch.stack(losses).mean().backward()
    return gradients_of(model)


def operators_in(function):
    """The sizes of the results of each operator that a call runs, by the operator's name."""
    sizes = defaultdict(list)

    def note(operator, args, kwargs):
        result = operator(*args, **kwargs)
        if not operator.is_view:
            sizes[operator.overloadpacket.__name__] += [t.numel() for t in tensors_in(result)]
        return result

    with InterceptOperators(note):
        function()
    return dict(sizes)


def batched_step(algorithm, tasks, **options):
    """Set the gradients, and return the operators of a step that runs only the traced graph."""
    step = ml.MetaGradient(algorithm, execution="batched", **options)
    step(tasks), step(tasks)  # these also run the code, to compare
    algorithm.zero_grad()
    return operators_in(lambda: step(tasks))


def assert_exact(model, loss, tasks, *, lr=0.1, steps=1, first_order=False, **options):
    """Batched MAML equals plain torch in float64. Returns the operators that it ran."""
    settings = {"lr": lr, "steps": steps, "first_order": first_order}
    expected = plain_gradient(model.double(), loss, tasks, **settings)
    ran = batched_step(ml.MAML(model, loss=loss, norm="transductive", **settings), tasks, **options)
    assert_same(gradients_of(model), expected)
    return ran
