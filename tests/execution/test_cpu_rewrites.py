"""Each rewrite against MAML in plain torch, with the operators that show that it ran."""

from functools import cache, partial
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import metalearn as ml
from metalearn.core.kernels import exact_kernels
from metalearn.execution import torch_internals
from metalearn.execution.cpu import convolution, cpu_rewrites
from metalearn.execution.cpu.native import building
from metalearn.execution.cpu.native import convolution as operators
from tests.custom_functions import Applying
from tests.execution.references import assert_exact, batched_step, operators_in
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
    class_tasks,
    gradients_of,
    regression_tasks,
)

#: The operator that gathers a convolution's patches.
GATHER = torch_internals.SUM_ROWS.overloadpacket.__name__


def network(*body, shape):
    body = nn.Sequential(*body, nn.Flatten())
    return nn.Sequential(body, nn.Linear(body(torch.zeros(2, *shape)).shape[1], 3)).double()


def classifier(*body, shape, norm="transductive", **options):
    return ml.MAML(network(*body, shape=shape), loss=F.cross_entropy, lr=0.1, norm=norm, **options)


def assert_exact_layers(*body, shape, count=2, shots=1, **options):
    tasks = class_tasks(shape, count=count, shots=shots)
    return assert_exact(network(*body, shape=shape), F.cross_entropy, tasks, **options)


def is_rewritten(layer):
    """Padding that is wider on one side is left to torch."""
    reach = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
    return layer.padding != "same" or not any(length % 2 for length in reach)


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
        body = lead, nn.Tanh(), layer, nn.Tanh()
        ran = assert_exact_layers(*body, shape=shape, steps=steps, chunk_size=chunk_size)
    assert (GATHER in ran) == as_patches
    assert ("convolution" in ran) != (as_patches and layer.groups == 1 and is_rewritten(layer))


CAPABILITIES = {"AVX512": ["AVX2", "AVX512"], "AVX2": ["AVX2"]}.get(
    torch.backends.cpu.get_cpu_capability(), []
)


KERNELS = {name: cache(building._kernel_or_none.__wrapped__) for name in CAPABILITIES}
needs_kernel = pytest.mark.skipif(not CAPABILITIES, reason="the C++ kernels are for x86-64")


def use_kernels_for(capability, patch):
    patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    patch.setattr(building, "_kernel_or_none", KERNELS[capability])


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
    before = torch.get_num_threads()
    operators._table_for.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        use_kernels_for(capability, patch)
        patch.setattr(operators, "_FEWEST_PRODUCTS", 0)
        patch.setattr(convolution, "_MOST_EXPANSION", 10**6)
        patch.setattr(operators, "_SLAB_ROWS", slab_rows)
        body = type(layer)(shape[0], shape[0], 1), nn.Tanh(), layer, nn.Tanh()
        torch.set_num_threads(threads)
        try:
            ran = assert_exact_layers(
                *body, shape=shape, count=3, steps=steps, chunk_size=chunk_size
            )
        finally:
            torch.set_num_threads(before)
    assert "convolve" in ran and GATHER not in ran
    assert ("convolution" in ran) != is_rewritten(layer)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_native_convolution_in_float32(capability, monkeypatch):
    use_kernels_for(capability, monkeypatch)
    x, weight = torch.randn(5, 20, 9, 9), torch.randn(115, 20, 3, 3)
    found = []

    def convolve(dtype):
        leaves = [x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_()]
        output = F.conv2d(*leaves, stride=2, padding=1)
        found.append([t.double() for t in (output, *ml.grad(output.square().mean(), leaves))])

    convolve(torch.float64)
    with cpu_rewrites():
        assert len(operators_in(lambda: convolve(torch.float32))["convolve"]) == 3
    assert_same(*found, 1e-4)


def test_without_a_compiler_torch_convolves(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    for name in ("_kernel_or_none", "compiler_description"):
        monkeypatch.setattr(building, name, getattr(building, name).__wrapped__)
    monkeypatch.setattr(operators, "_FEWEST_PRODUCTS", 0)
    ran = assert_exact_layers(nn.Conv2d(1, 2, 2), nn.MaxPool2d(2), shape=(1, 4, 4))
    assert GATHER in ran and not {"convolve", "pool"} & ran.keys()


def test_a_damaged_kernel_is_built_again(monkeypatch, tmp_path):
    builds = []
    building.compiler_description()
    monkeypatch.setattr(
        building.subprocess, "run", lambda line, **_: builds.append(line[-1].write_text("code"))
    )
    build = partial(building.built, [], [], tmp_path)
    assert build() == build() and len(builds) == 1
    build().write_text("coda")
    assert build().read_text() == "code"


def test_operands_that_do_not_fit_never_reach_the_native_kernel():
    with cpu_rewrites(), exact_kernels(), pytest.raises(RuntimeError, match="channels"):
        F.conv2d(torch.randn(5, 8, 9, 9), torch.randn(64, 16, 3, 3), stride=2)


@pytest.mark.parametrize(
    ("width", "norm_first", "bias", "steps"), [(4, True, False, 1), (6, False, True, 3)]
)
def test_layer_norm_and_attention(width, norm_first, bias, steps):
    layer = nn.TransformerEncoderLayer(
        width, 2, 5, 0.0, "gelu", batch_first=True, norm_first=norm_first, bias=bias
    )
    ending = nn.LayerNorm(width, elementwise_affine=False), nn.ReLU(inplace=True)
    assert_exact_layers(layer, *ending, shape=(3, width), steps=steps)


def test_attention_with_dropout():
    layer = nn.TransformerEncoderLayer(4, 2, 5, 0.2, "gelu", batch_first=True)
    maml, tasks = classifier(layer, shape=(3, 4)), class_tasks((3, 4), count=1)
    batched_step(maml, tasks)
    found = gradients_of(maml)
    assert_matches_finite_differences(maml, tasks.unbind()[0], entries=1)
    assert_same(found, gradients_of(maml))


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_a_large_convolution_of_one_channel(chunk_size, monkeypatch):
    monkeypatch.setattr(convolution, "_FEW_VALUES", 0)
    body = nn.Conv2d(1, 1, 1), nn.Tanh(), nn.Conv2d(1, 3, 3, padding=1), nn.Tanh()
    ran = assert_exact_layers(*body, shape=(1, 5, 5), steps=2, chunk_size=chunk_size)
    assert "convolution" in ran


@pytest.mark.parametrize("capability", CAPABILITIES)
@given(
    window=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    stride=st.sampled_from([None, None, 1]),
    ceil_mode=st.sampled_from([False, False, True]),
    affine=st.booleans(),
    channels=st.sampled_from([11, 2, 8]),
)
def test_batch_norm_and_pooling(capability, window, stride, ceil_mode, affine, channels):
    pool = nn.MaxPool2d(window, stride, ceil_mode=ceil_mode)
    norm = nn.BatchNorm2d(channels, affine=affine)
    if affine:
        nn.init.normal_(norm.weight)  # with a negative scale, the least value wins
    with pytest.MonkeyPatch.context() as patch:
        use_kernels_for(capability, patch)
        ran = assert_exact_layers(nn.Conv2d(1, channels, 2), norm, nn.ReLU(), pool, shape=(1, 8, 6))
    is_tiling = (stride is None or window == (1, 1)) and not ceil_mode
    assert ("max_pool2d_with_indices" in ran) != is_tiling
    # When the layers are fused, the ReLU comes after the pooling.
    positions = (7 // window[0]) * (5 // window[1]) if is_tiling else 7 * 5
    assert set(ran["relu"]) == {2 * 3 * channels * positions}


@needs_kernel
@pytest.mark.parametrize("norm", ["support", "frozen", "running"])
def test_stored_statistics_are_fused_with_pooling_too(norm):
    body = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)
    maml, tasks = (
        classifier(*body, shape=(1, 8, 6), norm=norm).eval(),
        class_tasks((1, 8, 6), count=1),
    )
    ran, found = batched_step(maml, tasks), gradients_of(maml)
    assert_matches_finite_differences(maml, tasks.unbind()[0], entries=2)
    assert_same(found, gradients_of(maml))
    assert "max_pool2d_with_indices" not in ran and set(ran["relu"]) == {6 * 2 * 3 * 2}


class Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@needs_kernel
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
    assert "max_pool2d_with_indices" not in assert_exact_layers(*body, shape=(1, 5, 5))


def test_a_write_through_data_between_fused_layers_is_refused():
    clip = Applying(lambda x: (x.data.clamp_(-0.3, 0.3), x)[1])
    maml = classifier(nn.Conv2d(1, 2, 2), clip, nn.BatchNorm2d(2), shape=(1, 3, 3))
    with pytest.raises(ml.MetalearnError, match=r"\.data"):
        assert_matches_loop(maml, class_tasks((1, 3, 3)))


@needs_kernel
def test_pooling_breaks_ties_and_passes_nan_as_torch_does():
    x = torch.randint(2, (2, 9, 7, 6)).double()
    x[0, 0, 0, 1] = torch.nan
    x.requires_grad_()
    with cpu_rewrites():
        ours = ml.nn.functional(nn.MaxPool2d(2))(x)
        assert "pool" in operators_in(lambda: F.max_pool2d(x, 2))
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
    model, tasks = wide_network(width, bias), regression_tasks(features=64, shots=shots)
    ran = assert_exact(model, F.mse_loss, tasks, steps=steps, first_order=first_order)
    if shots * steps <= 2:  # with more, the factors may be too wide to be worth keeping
        assert 3 * 64 * width not in chain(*ran.values())


class Squashed(ml.inner.SGD):
    def update(self, weights, gradients, state, step):
        return super().update(weights, {n: g.tanh() for n, g in gradients.items()}, state, step)


@pytest.mark.parametrize(("rule", "forms_copies"), [(ml.inner.SGD, False), (Squashed, True)])
def test_a_tasks_own_matrix_is_formed_only_if_the_rule_is_not_linear(rule, forms_copies):
    class Custom(ml.Algorithm):
        def adapt(self, x, y, *, steps=None, ways=None):
            start = dict(self.model.named_parameters())
            return ml.inner.unroll(lambda w, _: self.loss(w, x, y), start, rule(0.1), 1)

    algorithm = Custom(wide_network(), loss=F.mse_loss)
    tasks = regression_tasks(count=1, features=64, shots=2)
    batch = ml.Task.stack(3 * tasks.unbind())
    ran, found = batched_step(algorithm, batch), gradients_of(algorithm)
    assert_matches_finite_differences(algorithm, tasks.unbind()[0], entries=1)
    assert_same(found, gradients_of(algorithm))
    assert (3 * 64 * 48 in chain(*ran.values())) == forms_copies


def test_what_is_compiled_does_not_grow_with_the_inner_steps(
    compiled_graphs, monkeypatch, tmp_path
):
    def nodes_to_compile(steps):
        compiled_graphs.clear()
        monkeypatch.setenv("METALEARN_CACHE", str(tmp_path / str(steps)))
        body = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(0.1)
        maml = classifier(*body, shape=(1, 5, 5), steps=steps)
        assert_matches_loop(maml, class_tasks((1, 5, 5)), "compiled")
        return sum(len(module.graph.nodes) for module in compiled_graphs)

    assert 0 < nodes_to_compile(9) <= nodes_to_compile(3)
