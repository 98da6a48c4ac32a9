"""The compiler's process, the switch of ``auto`` to compiled code, and lanes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import metalearn as ml
from metalearn.core.files import cache_folder
from metalearn.execution import compiling, costs, torch_internals
from metalearn.execution.cpu.native import runtime
from metalearn.execution.graph.program import StagedGraph
from tests.support import (
    assert_matches_loop,
    assert_same,
    class_tasks,
    gradients_of,
    meta_gradient,
    regression_tasks,
    small_convnet,
    tanh_network,
)


@pytest.fixture
def lanes_always(monkeypatch, two_threads):
    """Returns the name of the thread of each chunk, and the threads that torch had there."""
    seen, run = [], StagedGraph.run

    def noted(*arguments):
        seen.append((threading.current_thread().name, torch.get_num_threads()))
        return run(*arguments)

    monkeypatch.setattr(costs.Costs, "arithmetic_seconds", lambda *_: 1.0)
    monkeypatch.setattr(StagedGraph, "run", noted)
    return seen


def test_compiled_code_agrees_in_lanes_follows_the_rate_and_is_cached(monkeypatch, lanes_always):
    model = small_convnet().insert(3, torch.nn.Dropout(0.2))
    model[0].bias.requires_grad_(False)
    maml = ml.MAML(model.insert(3, torch.nn.MaxPool2d(1)), loss=F.cross_entropy, lr=0.3)
    tasks, step = class_tasks((1, 4, 4), count=4), ml.MetaGradient(maml, execution="compiled")

    def assert_step_matches_loop():
        expected = meta_gradient(maml, tasks)
        maml.zero_grad()
        assert_same(step(tasks) | gradients_of(maml), expected)

    assert_step_matches_loop()
    monkeypatch.delattr(compiling, "_start_worker")
    with monkeypatch.context() as patch:
        patch.delattr(torch_internals, "WeakTensorTable")  # which every trace needs
        maml.lr = 0.05
        torch.optim.SGD(maml.parameters(), lr=0.1).step()
        assert_step_matches_loop()
    assert_matches_loop(maml, class_tasks((1, 4, 4), count=4), "compiled")
    assert {threads for _, threads in lanes_always} == {1}


@settings(max_examples=200)
@given(
    lead=st.sampled_from([(), (1,), (3,)]),
    sizes=st.tuples(st.integers(0, 20), st.integers(0, 20), st.integers(0, 120)),
    layouts=st.tuples(*[st.sampled_from(["rows", "columns", "gaps", "shared"])] * 2),
)
def test_the_small_product_of_compiled_code(lead, sizes, layouts):
    def operand(layout, rows, columns):
        return {
            "rows": torch.randn(*lead, rows, columns),
            "columns": torch.randn(*lead, columns, rows).mT,
            "gaps": torch.randn(*lead, 2 * rows, 3 * columns)[..., ::2, ::3],
            "shared": torch.randn(columns).expand(*lead, rows, columns),
        }[layout]

    runtime.load_runtime(cache_folder() / "compiled")
    left, right = operand(layouts[0], *sizes[:2]), operand(layouts[1], *sizes[1:])
    expected = (left.double() @ right.double()).float()
    torch.testing.assert_close(runtime.PRODUCT(left, right), expected)


@pytest.mark.parametrize(("chunk_size", "in_lanes"), [(None, True), (2, True), (1, False)])
def test_lanes_keep_the_answer_the_limit_and_torchs_threads(chunk_size, in_lanes, lanes_always):
    maml = ml.MAML(tanh_network(torch.nn.Dropout(0.3)), loss=F.mse_loss, steps=3)
    assert_matches_loop(maml, regression_tasks(8), chunk_size=chunk_size)
    assert {name.startswith("metalearn") for name, _ in lanes_always} == {in_lanes}
    assert {threads for _, threads in lanes_always} == {1}  # without lanes, as the tasks are small
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


@pytest.mark.parametrize("execution", ["batched", "compiled"])
@pytest.mark.parametrize("slow_to_dispatch", ["batched", "compiled"])
def test_each_execution_gets_lanes_by_its_own_costs(
    execution, slow_to_dispatch, compiled_graphs, lanes_always, monkeypatch
):
    slow = costs._ON_CPU[slow_to_dispatch]._replace(per_operator=1.0)
    monkeypatch.setitem(costs._ON_CPU, slow_to_dispatch, slow)
    maml = ml.MAML(tanh_network(), loss=F.mse_loss)
    assert_matches_loop(maml, regression_tasks(8), execution)
    in_lanes = {name.startswith("metalearn") for name, _ in lanes_always}
    assert in_lanes == {execution != slow_to_dispatch}


def test_auto_switches_at_one_call_whether_cached_or_resumed(compiled_graphs, monkeypatch):
    monkeypatch.setattr(costs, "calls_while_compiling", lambda *_: 4)
    maml, tasks = ml.MAML(tanh_network(), loss=F.mse_loss), regression_tasks(16)

    def calls_of_compiled_code(resumed_at=None):
        step, used = ml.MetaGradient(maml, expected_calls=10**6), []
        for call in range(1, 7):
            if call == resumed_at:
                state, step = step.state_dict(), ml.MetaGradient(maml, expected_calls=10**6)
                step.load_state_dict(state)
            hooks = [
                graph.register_forward_hook(lambda *_, call=call: used.append(call))
                for graph in compiled_graphs
            ]
            step(tasks)
            assert len(compiled_graphs) == 1  # from the first call on
            for hook in hooks:
                hook.remove()
        return used

    assert calls_of_compiled_code() == calls_of_compiled_code() == [5, 6]
    assert calls_of_compiled_code(resumed_at=3) == [5, 6]


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["support", "transductive"])
def test_large_layers_compile_in_float32_and_repeat_bit_for_bit(norm, two_threads):
    model = ml.models.Conv4((1, 36, 36), 3, channels=8)
    maml, tasks = ml.MAML(model, loss=F.cross_entropy, norm=norm), class_tasks((1, 36, 36), shots=9)
    found, again = (meta_gradient(maml, tasks.to(dtype=torch.float32), "compiled") for _ in "12")
    assert_same(found, again, 0)
    expected = meta_gradient(maml.double(), tasks)
    assert_same({name: value.double() for name, value in found.items()}, expected, 1e-3)


@pytest.mark.slow
def test_a_compiled_embedding_repeats_bit_for_bit(two_threads):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 16), torch.nn.Tanh(), torch.nn.Flatten())
    maml = ml.MAML(model.append(torch.nn.Linear(16 * 500, 3)), loss=F.cross_entropy)
    tasks = [ml.Task(*[torch.randint(5, (30, 500)), torch.arange(30) % 3] * 2, ways=3)]
    first, *others = (meta_gradient(maml, tasks, "compiled") for _ in range(4))
    assert_same(others, [first] * 3, 0)


@pytest.mark.slow
def test_a_compiler_that_fails_is_reported(monkeypatch, tmp_path):
    compiling.compiler_description()
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("METALEARN_CACHE", str(tmp_path))
    with pytest.raises(ml.MetalearnError, match="the compiler failed"):
        meta_gradient(ml.MAML(tanh_network(), loss=F.mse_loss), regression_tasks(), "compiled")
