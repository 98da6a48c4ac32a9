"""Each fast path against the loop, which runs torch's own kernels."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import metalearn as ml
from metalearn.core.kernels import exact_kernels
from metalearn.core.modes import InterceptOperators
from metalearn.execution import torch_internals
from metalearn.execution.cpu import convolution, cpu_rewrites
from metalearn.execution.cpu.native import building, operators, tables
from tests.custom_functions import Applying
from tests.support import assert_matches_loop, assert_same, class_tasks, regression_tasks


def classifier(*body, shape, **options):
    body = nn.Sequential(*body, nn.Flatten())
    head = nn.Linear(body(torch.zeros(2, *shape)).shape[1], 3)
    return ml.MAML(nn.Sequential(body, head).double(), loss=F.cross_entropy, lr=0.1, **options)


@st.composite
def convolutions(draw, groups=(1, 1, 2), channels=None):
    axes, groups = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from(groups))
    inputs, outputs = (2, 4) if channels is None else (min(draw(channels), 13), draw(channels))

    def for_each_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    stride = for_each_axis(1, 3)
    padding = draw(st.sampled_from([for_each_axis(0, 2), "same" if max(stride) == 1 else "valid"]))
    layer = getattr(nn, f"Conv{axes}d")(
        inputs,
        outputs,
        for_each_axis(1, 3),
        stride,
        padding,
        for_each_axis(1, 2),
        groups,
        draw(st.booleans()),
    )
    return layer, (inputs, *for_each_axis(5, 7))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("as_patches", [True, False])
@given(case=convolutions(), steps=st.integers(1, 3), chunk_size=st.integers(1, 2))
def test_convolutions(as_patches, case, steps, chunk_size):
    layer, shape = case
    lead = type(layer)(2, 2, 1)  # so that the layer's input needs a gradient
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_MOST_EXPANSION", 10**6 * as_patches)
        patch.setattr(convolution, "_FEW_VALUES", 0)
        maml = classifier(lead, nn.Tanh(), layer, nn.Tanh(), shape=shape, steps=steps)
        assert_matches_loop(maml, class_tasks(shape, count=2, shots=1), chunk_size=chunk_size)


CAPABILITIES = {"AVX512": ["AVX2", "AVX512"], "AVX2": ["AVX2"]}.get(
    torch.backends.cpu.get_cpu_capability(), []
)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("capability", CAPABILITIES)
@given(
    case=convolutions(groups=[1], channels=st.sampled_from([1, 3, 8, 13, 16, 56])),
    steps=st.integers(1, 2),
    chunk_size=st.integers(1, 3),
    threads=st.integers(1, 3),
    slab_rows=st.sampled_from([7, 384]),
)
def test_the_native_convolution(capability, case, steps, chunk_size, threads, slab_rows):
    layer, shape = case
    calls, before, call = [], torch.get_num_threads(), operators._call
    operators._table_for.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        patch.setattr(operators, "_capability", lambda: capability)
        patch.setattr(operators, "_FEWEST_PRODUCTS", 0)
        patch.setattr(operators, "_call", lambda *args: calls.append(call(*args)))
        patch.setattr(convolution, "_MOST_EXPANSION", 10**6)
        patch.setattr(tables, "_SLAB_ROWS", slab_rows)
        lead = type(layer)(shape[0], shape[0], 1)
        maml = classifier(lead, nn.Tanh(), layer, nn.Tanh(), shape=shape, steps=steps)
        torch.set_num_threads(threads)
        try:
            assert_matches_loop(maml, class_tasks(shape, count=3, shots=1), chunk_size=chunk_size)
        finally:
            torch.set_num_threads(before)
    assert calls


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_native_convolution_in_float32(capability, monkeypatch):
    monkeypatch.setattr(operators, "_capability", lambda: capability)
    x, weight = torch.randn(5, 20, 9, 9), torch.randn(115, 20, 3, 3)
    found = []
    for context in (cpu_rewrites(), nullcontext()):
        leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
        with context, exact_kernels():
            output = F.conv2d(*leaves, stride=2, padding=1)
        found.append([output, *ml.grad(output.square().mean(), leaves)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_without_a_compiler_torch_convolves(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setattr(building, "built_kernel", building.built_kernel.__wrapped__)
    monkeypatch.setattr(operators, "_FEWEST_PRODUCTS", 0)
    monkeypatch.delattr(operators, "_call")
    maml = classifier(nn.Conv2d(1, 2, 2), nn.Tanh(), shape=(1, 4, 4))
    assert_matches_loop(maml, class_tasks((1, 4, 4)))


def test_operands_that_do_not_fit_never_reach_the_native_kernel():
    with cpu_rewrites(), exact_kernels(), pytest.raises(RuntimeError, match="channels"):
        F.conv2d(torch.randn(5, 8, 9, 9), torch.randn(64, 16, 3, 3), stride=2)


@given(
    width=st.sampled_from([4, 6]),
    norm_first=st.booleans(),
    bias=st.booleans(),
    dropout=st.sampled_from([0.0, 0.2]),
    steps=st.integers(1, 3),
)
def test_layer_norm_and_attention(width, norm_first, bias, dropout, steps):
    layer = nn.TransformerEncoderLayer(
        width, 2, 5, dropout, "gelu", batch_first=True, norm_first=norm_first, bias=bias
    )
    ending = nn.LayerNorm(width, elementwise_affine=False), nn.ReLU(inplace=True)
    maml = classifier(layer, *ending, shape=(3, width), steps=steps)
    assert_matches_loop(maml, class_tasks((3, width), count=2))


@pytest.mark.parametrize("picks", [(0, 1, 2), (2, 0, 1), (0, 0, 2), (0, 1), (0, -2, -1)])
def test_selections_along_one_axis(picks):
    mix = Applying(lambda x: sum((x[:, at] * (2 + n)).sin() for n, at in enumerate(picks)))
    maml = classifier(nn.Linear(4, 4), mix, shape=(3, 4), steps=2)
    assert_matches_loop(maml, class_tasks((3, 4), count=2))


def test_batch_norm_over_many_rows():
    body = nn.Conv2d(1, 2, 1), nn.Tanh(), nn.BatchNorm2d(2), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
    assert_matches_loop(classifier(*body, shape=(1, 40, 40)), class_tasks((1, 40, 40), count=2))


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_a_large_convolution_of_one_channel(chunk_size, monkeypatch):
    monkeypatch.setattr(convolution, "_FEW_VALUES", 0)
    body = nn.Conv2d(1, 1, 1), nn.Tanh(), nn.Conv2d(1, 3, 3, padding=1), nn.Tanh()
    maml = classifier(*body, shape=(1, 5, 5), steps=2)
    assert_matches_loop(maml, class_tasks((1, 5, 5), count=2), chunk_size=chunk_size)


@given(
    window=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    stride=st.sampled_from([None, None, 1]),
    ceil_mode=st.sampled_from([False, False, True]),
    affine=st.booleans(),
    norm=st.sampled_from(["transductive", "support"]),
)
def test_batch_norm_and_pooling(window, stride, ceil_mode, affine, norm):
    pool = nn.MaxPool2d(window, stride, ceil_mode=ceil_mode)
    body = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2, affine=affine), nn.ReLU(), pool
    maml = classifier(*body, shape=(1, 8, 6), norm=norm)
    assert_matches_loop(maml, class_tasks((1, 8, 6), count=2))


class Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("place", [1, 2, 3])
@pytest.mark.parametrize(
    "between",
    [
        nn.ReLU(inplace=True),
        Applying(Rectify.apply),
        Applying(lambda x: x.mul_(2)),
        Applying(lambda x: x.view(len(x), -1).view(x.shape)),
    ],
    ids=["relu", "custom backward", "multiply", "view"],
)
def test_what_comes_between_fused_layers_is_honoured(between, place):
    body = [nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)]
    body.insert(place, between)
    assert_matches_loop(classifier(*body, shape=(1, 5, 5)), class_tasks((1, 5, 5), count=2))


def test_a_write_through_data_between_fused_layers_is_refused():
    clip = Applying(lambda x: (x.data.clamp_(-0.3, 0.3), x)[1])
    maml = classifier(nn.Conv2d(1, 2, 2), clip, nn.BatchNorm2d(2), shape=(1, 3, 3))
    with pytest.raises(ml.MetalearnError, match=r"\.data"):
        assert_matches_loop(maml, class_tasks((1, 3, 3)))


def test_pooling_breaks_ties_and_passes_nan_as_torch_does():
    x = torch.randint(2, (2, 2, 6, 6)).double()
    x[0, 0, 0, 1] = torch.nan
    x.requires_grad_()
    with cpu_rewrites():
        ours = ml.nn.functional(nn.MaxPool2d(2))(x)
    theirs = F.max_pool2d(x, 2)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert_same(ml.grad(ours, x), ml.grad(theirs, x))


def wide_network(width=48, bias=True):
    layers = nn.Linear(64, width, bias), nn.Tanh(), nn.Linear(width, 40, bias), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(40, 1)).double()


@given(
    width=st.integers(20, 90),
    shots=st.integers(1, 6),
    steps=st.integers(1, 4),
    bias=st.booleans(),
    first_order=st.booleans(),
)
def test_dense_layers_of_low_rank(width, shots, steps, bias, first_order):
    model = wide_network(width, bias)
    maml = ml.MAML(model, loss=F.mse_loss, lr=0.1, steps=steps, first_order=first_order)
    assert_matches_loop(maml, regression_tasks(features=64, shots=shots))


class Squashed(ml.inner.SGD):
    def update(self, weights, gradients, state, step):
        return super().update(weights, {n: g.tanh() for n, g in gradients.items()}, state, step)


@pytest.mark.parametrize(("rule", "forms_copies"), [(ml.inner.SGD, False), (Squashed, True)])
def test_a_tasks_own_matrix_is_formed_only_if_the_rule_is_not_linear(rule, forms_copies):
    class Custom(ml.Algorithm):
        def adapt(self, x, y, *, steps=None, ways=None):
            start = dict(self.model.named_parameters())
            return ml.inner.unroll(lambda w, _: self.loss(w, x, y), start, rule(0.1), 1)

    algorithm, tasks = (
        Custom(wide_network(), loss=F.mse_loss),
        regression_tasks(features=64, shots=2),
    )
    assert_matches_loop(algorithm, tasks)
    step, sizes = ml.MetaGradient(algorithm, execution="batched"), set()
    step(tasks), step(tasks)

    def note_size(operator, args, kwargs):
        result = operator(*args, **kwargs)
        sizes.add(operator.is_view or not torch.is_tensor(result) or result.numel())
        return result

    with InterceptOperators(note_size):
        step(tasks)
    assert (3 * 64 * 48 in sizes) == forms_copies


def test_what_is_compiled_does_not_grow_with_the_inner_steps(monkeypatch, tmp_path):
    def nodes_to_compile(steps):
        sizes = []
        monkeypatch.setenv("METALEARN_CACHE", str(tmp_path / str(steps)))
        monkeypatch.setattr(torch_internals, "save_compiled", lambda program, path: path.touch())
        monkeypatch.setattr(
            torch_internals,
            "compile_graph",
            lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph,
        )
        body = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(0.1)
        maml = classifier(*body, shape=(1, 5, 5), steps=steps)
        assert_matches_loop(maml, class_tasks((1, 5, 5)), "compiled")
        return sum(sizes)

    assert 0 < nodes_to_compile(9) <= nodes_to_compile(3)
