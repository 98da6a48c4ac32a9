import copy

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.nn import Linear, Parameter
from torch.utils.checkpoint import checkpoint

import metalearn as ml
from benchmarks import fast_weights as benchmark
from examples import recall
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
)

SGD = ml.inner.SGD


def tokens(length=7, batch=2):
    return [torch.randn(batch, length, 3, dtype=torch.float64) for _ in range(3)]


def small_network():
    return torch.nn.Sequential(Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.GELU(), Linear(4, 3))


def layer_of(module=None, rule=None, **options):
    rule = rule or SGD(0.3, momentum=0.5)
    return ml.nn.FastWeights(module or small_network(), rule=rule, chunk=3, **options).double()


def trained_copies(module, make_optimizer, keys, values, queries, clip=None):
    """Ordinary training of a copy of the module, for each sequence."""
    outputs = []
    for sequence in zip(keys, values, queries, strict=True):
        own = copy.deepcopy(module)
        optimizer = make_optimizer([p for p in own.parameters() if p.requires_grad])
        for key, value, query in zip(*(part.split(3) for part in sequence), strict=True):
            outputs.append(own(query).detach())
            optimizer.zero_grad()
            F.mse_loss(own(key), value).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(own.parameters(), clip)
            optimizer.step()
    return torch.cat(outputs).view_as(queries)


def test_outputs_and_gradients_equal_a_plain_loop_over_sequences():
    size = "--sequences=3 --tokens=11 --chunk=4 --features 5 --rounds=1"
    assert benchmark.main(size.split())["difference"] < 1e-13


class Gated(torch.nn.Module):
    """With a tied layer, a frozen one and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.gate = Linear(3, 3), Linear(3, 3).requires_grad_(False)
        self.again = self.first
        self.register_buffer("shift", torch.randn(3))

    def forward(self, x):
        return self.again(self.first(x) * F.silu(self.gate(x))) + self.shift


@pytest.mark.parametrize("make_module", [small_network, Gated])
@pytest.mark.parametrize(
    ("rule", "make_optimizer", "clip"),
    [
        (SGD(0.3, momentum=0.5), lambda p: torch.optim.SGD(p, 0.3, momentum=0.5), None),
        (ml.inner.AdamW(0.1), lambda p: torch.optim.AdamW(p, 0.1), None),
        (ml.inner.Clipped(SGD(0.3), norm=0.1), lambda p: torch.optim.SGD(p, 0.3), 0.1),
    ],
)
def test_each_sequence_trains_a_copy_of_its_own(make_module, rule, make_optimizer, clip):
    layer, inputs = layer_of(make_module(), rule), tokens(10)
    assert_same(layer(*inputs)[0], trained_copies(layer.module, make_optimizer, *inputs, clip))


class MixesRows(Linear):
    def forward(self, x):
        return super().forward(x + x.mean(0))


@pytest.mark.parametrize("module", [small_network(), MixesRows(3, 3)])
def test_an_output_depends_on_its_own_query_and_the_earlier_chunks_alone(module):
    layer = layer_of(module)
    slopes = torch.autograd.functional.jacobian(lambda *x: layer(*x)[0], tuple(tokens()))
    by_key, by_value, by_query = (slope.abs().sum((2, 5)).view(14, 14) > 0 for slope in slopes)
    chunks = torch.arange(7) // 3
    is_earlier = torch.block_diag(*[chunks[:, None] > chunks] * 2)
    assert by_key.equal(is_earlier) and by_value.equal(is_earlier)
    assert by_query.equal(torch.eye(14, dtype=torch.bool))


@pytest.mark.parametrize("sizes", [[1] * 10, [2, 5, 3], [3, 6, 1], [4, 1, 5]])
def test_pieces_equal_the_whole_in_value_and_gradient(sizes):
    layer, inputs = layer_of(rule=ml.inner.Adam([0.1, 0.2, 0.3])), tokens(10)
    (whole, end), pieces, state = layer(*inputs), [], None
    for piece in zip(*(part.split(sizes, 1) for part in inputs), strict=True):
        outputs, state = layer(*piece, state)
        pieces.append(outputs)
    assert_same((torch.cat(pieces, 1), state.weights, state.step), (whole, end.weights, 3))
    ends = torch.cat(pieces, 1), whole
    assert_same(*(ml.grad(each.square().sum(), [*layer.parameters()]) for each in ends), 1e-7)


def test_a_detached_state_is_saved_and_continues_without_the_earlier_graph(tmp_path):
    layer, first, second = layer_of(), tokens(4), tokens(5)
    outputs, state = layer(first[0].requires_grad_(), *first[1:])
    expected = layer(*second, state)[0]
    outputs.sum().backward()  # frees the first piece's graph
    state.save(tmp_path / "state.pt")
    first[0].data.zero_()
    loaded = ml.inner.State.load(tmp_path / "state.pt")
    for each in (state.detach(), loaded):
        found = layer(second[0].requires_grad_(), *second[1:], each)[0]
        found.sum().backward()
        assert_same(found, expected)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_it_adapts_alike_in_every_mode_and_when_it_is_frozen(mode, is_frozen):
    layer, inputs = layer_of(), tokens()
    expected = layer(*inputs)[0]
    layer.requires_grad_(not is_frozen)
    with mode():
        outputs, _ = layer(*(part.clone() for part in inputs))
    assert mode is torch.enable_grad or not outputs.requires_grad
    assert_same(outputs, expected)


def test_the_default_layer_trains_on_from_a_state_of_inference_mode():
    layer, first, (keys, values, queries) = (
        ml.nn.FastWeights(Linear(3, 3).double()),
        tokens(17),
        tokens(),
    )
    slopes = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            _, state = layer(*first)
        slopes.append(
            ml.grad(layer(keys, values, queries.requires_grad_(), state)[0].sum(), queries)
        )
    assert_same(*slopes)


def test_muon_orthogonalises_the_step_of_each_sequence_apart():
    module, rule = Linear(16, 16).double(), ml.inner.Muon(0.1)
    keys, values = torch.randn(2, 2, 6, 16, dtype=torch.float64)
    _, state = layer_of(module, rule)(keys, values, keys)

    def loss_at(weights, step):
        outputs = functional_call(module, weights, keys[1].split(3)[step])
        return F.mse_loss(outputs, values[1].split(3)[step])

    expected = ml.inner.unroll(loss_at, dict(module.named_parameters()), rule, 2)
    assert_same({name: weight[1] for name, weight in state.weights.items()}, expected)


def test_checkpointing_and_torch_func_give_the_same_gradient():
    layer, (keys, *others) = layer_of(), tokens()

    def total(keys):
        return layer(keys, *others)[0].square().sum()

    expected = ml.grad(total(keys.requires_grad_()), keys)
    assert_same(ml.grad(checkpoint(total, keys, use_reentrant=False), keys), expected)
    assert_same(torch.func.grad(total)(keys), expected)


def test_values_may_carry_a_weight_for_each_token_and_only_some_weights_may_adapt():
    def weighted(outputs, values):
        return (values["weight"] * (outputs - values["target"]).square().sum(1)).sum()

    layer, (keys, values, queries) = layer_of(loss=weighted, adapt=["3.*"]), tokens()
    weight = torch.tensor([[0.0], [1.0]]).expand(2, 7)
    outputs, state = layer(keys, {"target": values, "weight": weight}, queries)
    assert list(state.weights) == ["3.weight", "3.bias"]
    assert_same(outputs[0], layer.module(queries[0]))
    assert not outputs[1].allclose(layer.module(queries[1]))


class Scaled(torch.nn.Module):
    """A rule with a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.log_rate = Parameter(torch.tensor(-1.0))

    def init(self, weights):
        return {}

    def update(self, weights, gradients, state, step):
        moved = {name: weights[name] - self.log_rate.exp() * g for name, g in gradients.items()}
        return {"weights": moved, "state": state}


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (SGD(Parameter(torch.tensor(0.3))), "rule.lr"),
        (SGD([0.1, {"0.weight": Parameter(torch.tensor(0.3))}]), "rule.lr.1.0-weight"),
        (ml.inner.Clipped(Scaled(), norm=0.5), "rule.rule.log_rate"),
    ],
)
def test_the_parameters_of_a_rule_are_the_layers_own(rule, name):
    layer, inputs = layer_of(torch.nn.Sequential(Linear(3, 3, bias=False)), rule), tokens()
    assert torch.autograd.gradcheck(
        lambda value: layer(*inputs, weights={name: value})[0], layer.get_parameter(name) * 2
    )


class Reader(torch.nn.Module):
    def __init__(self, module=None):
        super().__init__()
        self.project, self.head = Linear(2, 9), Linear(3, 1)
        rule = SGD(Parameter(torch.tensor(0.3)), momentum=0.5)
        self.memory = ml.nn.FastWeights(module or Linear(3, 3), rule=rule, chunk=2)

    def forward(self, x):
        return self.head(self.memory(*self.project(x).chunk(3, -1))[0])


def sequence_tasks():
    fields = (torch.randn(3, 2, 5, width, dtype=torch.float64) for width in (2, 1, 2, 1))
    return ml.Task(*fields, key=torch.arange(3))


@pytest.mark.parametrize("adapt", [None, "head.*", "project.*", "memory.rule.lr"])
def test_maml_gets_the_exact_gradient_whichever_weights_adapt(adapt):
    model, task = Reader().double(), sequence_tasks().unbind()[0]
    maml = ml.MAML(model, loss=F.mse_loss, lr=0.1, steps=2, adapt=adapt)
    weights, parameters = dict(model.named_parameters()), [*model.parameters()]
    for _ in range(2):
        loss = F.mse_loss(functional_call(model, weights, task.support_x), task.support_y)
        moving = {name: weights[name] for name in maml.adapting_parameters()}
        found = ml.grad(loss, moving, create_graph=True)
        weights |= {name: weights[name] - 0.1 * gradient for name, gradient in found.items()}
    expected = F.mse_loss(functional_call(model, weights, task.query_x), task.query_y)
    assert_same(ml.grad(maml(task), parameters), ml.grad(expected, parameters))
    assert_same(ml.evaluate(maml, [task], execution="loop").loss.mean, expected.item())
    if adapt is None:
        assert_matches_finite_differences(maml, task, entries=1)


@pytest.mark.parametrize(("execution", "recompute"), [("loop", True), ("batched", False)])
def test_maml_gets_the_same_gradient_from_each_execution(execution, recompute):
    module = torch.nn.Sequential(torch.nn.Dropout(0.2), Linear(3, 3))
    maml = ml.MAML(Reader(module).double(), loss=F.mse_loss, lr=0.1)
    assert_matches_loop(maml, sequence_tasks(), execution, recompute=recompute)


def test_torch_compile_takes_it_as_one_graph():
    layer, inputs = layer_of(Linear(3, 3), SGD(Parameter(torch.tensor(0.3)))), tokens(3)

    def results(run):
        outputs, _ = run(*inputs, layer(*(part[:, :1] for part in inputs))[1])
        return outputs, ml.grad(outputs.square().sum(), [*layer.parameters()])

    assert_same(results(torch.compile(layer, backend="aot_eager", fullgraph=True)), results(layer))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layer_of(torch.nn.BatchNorm1d(3)), "layer norm"),
        (lambda: layer_of(rule="sgd"), r"ml\.inner\.SGD"),
        (lambda: layer_of(adapt=["0.wieght"]), r"Did you mean '0\.weight'"),
        (lambda: layer_of(Linear(3, 3).requires_grad_(False)), "adapt="),
        (lambda: layer_of()(*tokens()[:2], tokens(6)[0]), r"\(2, 6, 3\)"),
        (lambda: layer_of()(x := tokens()[0], x[..., :1], x), "would be broadcast"),
        (lambda: layer_of()(*tokens(), layer_of()(*tokens(batch=3))[1]), "same 2 sequences"),
        (lambda: layer_of()(*tokens(), layer_of(rule=ml.inner.Adam(1))(*tokens())[1]), "rule Adam"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ml.InputError, match=message):
        mistake()


def test_the_example_recalls_more_pairs_than_it_was_trained_on():
    results = recall.main(["--steps=25", "--gru-steps=2", "--test=20"])
    assert results["FastWeights"][8] > 0.8 and results["FastWeights"][32] > 0.5 > results["GRU"][8]
