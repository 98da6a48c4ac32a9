"""Models, losses and tasks as other people write them: the exact gradient, or a clear error."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import metalearn as ml
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
    class_tasks,
    gradients_of,
    meta_gradient,
    regression_tasks,
    tanh_network,
)

executions = pytest.mark.parametrize("execution", ["loop", "batched"])


class Checkpointed(nn.Sequential):
    reentrant = None

    def forward(self, x):
        if self.reentrant is None:
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@executions
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant, recompute, execution):
    block = Checkpointed(nn.Linear(5, 5), nn.LayerNorm(5), nn.Dropout(0.3), nn.BatchNorm1d(5))
    maml, tasks = ml.MAML(tanh_network(block), loss=F.mse_loss, lr=0.1, steps=3), regression_tasks()
    expected = meta_gradient(maml, tasks), ml.evaluate(maml, tasks).per_task
    block.reentrant = reentrant
    found = meta_gradient(maml, tasks, execution, recompute=recompute)
    assert_same((found, ml.evaluate(maml, tasks, execution=execution).per_task), expected)


def test_checkpointing_still_saves_memory():
    block = Checkpointed(*(m for _ in range(4) for m in (nn.Linear(5, 5), nn.Tanh())))
    maml, task = ml.FOMAML(tanh_network(block), loss=F.mse_loss), regression_tasks().unbind()[0]

    def saved_tensors():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            maml(task)
        return len(saved)

    without = saved_tensors()
    block.reentrant = False
    assert saved_tensors() < without / 2


@executions
def test_tensors_outside_the_algorithm_get_the_gradient_of_backward(execution):
    encoder, raw = nn.Linear(2, 2).double(), regression_tasks()
    scale, shift = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (0.7, 0.2))
    maml = ml.MAML(tanh_network(), loss=lambda p, y: F.mse_loss(scale * p, y), lr=0.1, steps=2)
    leaves = [*encoder.parameters(), scale, shift, *maml.parameters()]

    def tasks():
        support, query = encoder(raw.support_x), encoder(raw.query_x)
        return ml.Task(support, raw.support_y + shift, query, raw.query_y)

    expected = torch.autograd.grad(sum(map(maml, tasks().unbind())) / 3, leaves)
    ml.MetaGradient(maml, execution=execution)(tasks())
    assert_same(tuple(leaf.grad for leaf in leaves), expected)


class LearntRule(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.1, dtype=torch.float64))

    def init(self, weights):
        return {}

    def update(self, weights, gradients, state, step):
        moved = {name: weights[name] - self.rate * g.tanh() for name, g in gradients.items()}
        return {"weights": moved, "state": state}


def test_the_parameters_of_an_update_rule_are_learnt():
    maml, tasks = ml.MAML(tanh_network(), loss=F.mse_loss, rule=LearntRule()), regression_tasks()
    assert_matches_finite_differences(maml, tasks.unbind()[0])
    assert_matches_loop(maml, tasks)
    assert maml.finished_rule.rate.grad.abs() > 0


@executions
def test_an_objective_sees_the_fast_weights_in_layers_and_parameters(execution):
    def whole(model, x, y, extras):
        weights = model.weights
        return (
            F.mse_loss(model(x), y)
            + sum(w.square().sum() for w in weights.values())
            + weights["0.bias"].sum()
        )

    def in_parts(model, x, y, extras):
        fit = F.mse_loss(model[1:](model[0](x)), y)
        return fit + sum(p.square().sum() for p in model.parameters()) + model[0].bias.sum()

    model, tasks = tanh_network(), regression_tasks()
    expected = meta_gradient(ml.MAML(model, objective=whole, steps=3), tasks)
    assert_same(
        meta_gradient(ml.MAML(model, objective=in_parts, steps=3), tasks, execution), expected
    )


@executions
def test_a_proximal_term_reads_the_start_weights(execution):
    network, task = tanh_network(), regression_tasks().unbind()[0]

    def proximal(model, x, y, extras):
        start = model.start_weights
        distance = sum((w - start[name]).square().sum() for name, w in model.weights.items())
        return F.mse_loss(model(x), y) + distance

    start = weights = dict(network.named_parameters())
    for _ in range(3):
        fit = F.mse_loss(functional_call(network, weights, task.support_x), task.support_y)
        found = torch.autograd.grad(fit, [*weights.values()], create_graph=True)
        weights = {
            name: w - 0.1 * (gradient + 2 * (w - start[name]))
            for (name, w), gradient in zip(weights.items(), found, strict=True)
        }
    F.mse_loss(functional_call(network, weights, task.query_x), task.query_y).backward()
    expected = gradients_of(network)
    maml = ml.MAML(network, loss=F.mse_loss, support_objective=proximal, lr=0.1, steps=3)
    meta_gradient(maml, [task], execution)
    assert_same(gradients_of(network), expected)


def test_a_penalty_on_the_weights_leaves_out_the_support_statistics():
    seen = []

    def objective(model, x, y, extras):
        seen.append((set(model.weights), set(model.start_weights)))
        return F.mse_loss(model(x), y)

    network = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    task, names = ml.tasks.Sinusoids().task("train", 0), set(dict(network.named_parameters()))
    loss = ml.MAML(network, objective=objective)(task)
    assert seen and all(each == (names, names) for each in seen)
    torch.testing.assert_close(loss, ml.MAML(network, loss=F.mse_loss)(task))


@pytest.mark.parametrize("kind", ["loss", "objective"])
def test_a_penalty_on_the_original_models_parameters_is_refused_at_every_call(kind):
    network, task = tanh_network(), regression_tasks().unbind()[0]

    def loss(prediction, y):
        return F.mse_loss(prediction, y) + sum(p.square().sum() for p in network.parameters())

    functions = {"loss": loss, "objective": lambda model, x, y, extras: loss(model(x), y)}
    maml = ml.MAML(network, **{kind: functions[kind]})
    for _ in range(4):
        with pytest.raises(ml.MetalearnError, match=r"model\.weights.*model\.start_weights"):
            maml(task)


@executions
@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_advances_once_for_each_outer_step(wrap, execution):
    def build():
        torch.manual_seed(0)
        model = tanh_network(wrap(nn.Linear(5, 5)))
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        return model

    model, plain, tasks = build(), build(), regression_tasks()
    step = ml.MetaGradient(ml.MAML(model, loss=F.mse_loss, steps=2), execution=execution)
    for _ in range(3):
        step(tasks), plain(tasks.support_x[0])
        assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("ignored", [-100, 255, 2])
def test_accuracy_counts_only_the_labels_that_the_loss_counts(ignored):
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = 10 * torch.eye(3)
    x, y = torch.eye(3)[[0, 1, 0, 1, 0]], torch.tensor([0, 1, 1, ignored, ignored])
    maml = ml.MAML(model, loss=partial(F.cross_entropy, ignore_index=ignored), lr=0)
    assert ml.MetaGradient(maml)([ml.Task(x, y, x, y)])["accuracy"] == pytest.approx(2 / 3)


def test_accuracy_finds_the_axis_of_the_classes():
    model, tags = nn.Linear(3, 3, bias=False), torch.randint(3, (8, 3))
    model.weight.data = 10 * torch.eye(3)
    x = F.one_hot(tags, 3).float()
    maml = ml.MAML(model, loss=lambda p, y: F.cross_entropy(p.flatten(0, 1), y.flatten()))
    assert ml.MetaGradient(maml)([ml.Task(x, tags, x, tags)])["accuracy"] == 1


def test_a_step_that_is_not_the_same_when_recomputed_is_refused():
    draws = random.Random(0)
    maml = ml.MAML(tanh_network(), loss=lambda p, y: draws.random() * F.mse_loss(p, y))
    with pytest.raises(ml.MetalearnError, match="recompute"):
        meta_gradient(maml, regression_tasks(), recompute=True)


class MeanOfTokens(nn.Module):
    def forward(self, x):
        return x.mean(1)


@executions
@pytest.mark.parametrize("sparse", [False, True])
def test_sparse_embeddings_and_bags_get_the_gradient_of_a_dense_embedding(sparse, execution):
    def gradient(execution, *first):
        model = nn.Sequential(nn.Sequential(*first), nn.Tanh(), nn.Linear(4, 2)).double()
        torch.manual_seed(0)
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        x, y = torch.randint(7, (2, 2, 5, 3)), torch.randint(2, (2, 2, 5))
        maml = ml.MAML(model, loss=F.cross_entropy, lr=0.1)
        return meta_gradient(maml, ml.Task(x[0], y[0], x[1], y[1]), execution)

    expected = gradient("loop", nn.Embedding(7, 4), MeanOfTokens())
    assert_same(gradient(execution, nn.EmbeddingBag(7, 4, sparse=sparse)), expected)
    assert_same(gradient(execution, nn.Embedding(7, 4, sparse=sparse), MeanOfTokens()), expected)


class Graph(nn.Linear):
    def forward(self, x, links):
        return links @ super().forward(x)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_adjacency_gives_the_results_of_a_dense_one(layout):
    maml, found = ml.MAML(Graph(3, 1).double(), loss=F.mse_loss), []
    features, y, links = (torch.randn(5, width, dtype=torch.float64) for width in (3, 1, 5))
    for each in (torch.clone, layout):
        x = {"x": features, "links": each(links.relu())}
        tasks = [ml.Task(x, y, x, y)] * 2
        found.append((meta_gradient(maml, tasks, "auto"), ml.evaluate(maml, tasks).per_task))
    assert_same(*found)


class Fourier(nn.Linear):
    def __init__(self):
        super().__init__(8, 1, dtype=torch.float64)
        self.modes = nn.Parameter(torch.randn(5, dtype=torch.complex128))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.modes))


@pytest.mark.parametrize("options", [{}, {"rule": "adam"}, {"clip_norm": 0.1}])
def test_complex_weights_have_exact_gradients(options):
    maml, tasks = ml.MAML(Fourier(), loss=F.mse_loss, **options), regression_tasks(features=8)
    report = ml.check(maml, tasks.unbind(), executions=["batched"])
    assert report.ok and report.difference_error < 1e-4, report


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_keeps_its_parameters():
    model = torch.jit.script(nn.Linear(2, 1).double())
    before = list(model.parameters())
    with pytest.raises(ml.MetalearnError, match=r"(?i)script"):
        ml.MAML(model, loss=F.mse_loss)(regression_tasks().unbind()[0])
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def test_an_operator_without_a_second_derivative_is_named():
    def ctc(scores, y):
        return F.ctc_loss(scores.log_softmax(-1), y, [6, 6], [2, 2])

    x, y = torch.randn(6, 2, 3), torch.randint(1, 4, (2, 2))
    with pytest.raises(ml.MetalearnError, match=r"(?is)ctc.*first_order"):
        ml.MetaGradient(ml.MAML(nn.Linear(3, 4), loss=ctc))([ml.Task(x, y, x, y)])


def test_other_inputs_and_rules_are_told_what_to_use():
    graph = SimpleNamespace(x=torch.randn(4, 3))
    with pytest.raises(ml.MetalearnError, match="dict"):
        ml.Task(graph, graph.x, graph, graph.x)
    with pytest.raises(ml.MetalearnError, match="adam"):
        ml.MAML(nn.Linear(1, 1), loss=F.mse_loss, rule=torch.optim.Adam)


def test_a_tuple_is_spread_over_the_arguments_of_forward():
    maml, x = ml.MAML(Graph(3, 1), loss=F.mse_loss), (torch.randn(4, 3), torch.eye(4))
    assert_same(maml.predict(x, dict(maml.model.named_parameters())), maml.model(*x))


@pytest.mark.parametrize("result", [{}, 0.5, torch.ones(4)])
def test_a_loss_that_is_no_scalar_tensor_is_named(result):
    maml = ml.MAML(tanh_network(), loss=lambda prediction, y: result)
    with pytest.raises(ml.InputError, match="The loss 'loss' must be a scalar tensor"):
        maml(regression_tasks().unbind()[0])


def test_extras_are_taken_or_asked_for():
    maml = ml.MAML(tanh_network(), objective=lambda m, x, y, e: e["scale"] * F.mse_loss(m(x), y))
    task, weights = regression_tasks().unbind()[0], dict(maml.model.named_parameters())
    with pytest.raises(ml.MetalearnError, match="extras="):
        maml.loss(weights, task.query_x, task.query_y)
    found = maml.loss(weights, task.query_x, task.query_y, extras={"scale": 2})
    assert_same(found, 2 * F.mse_loss(maml.model(task.query_x), task.query_y))


def test_auto_names_the_line_that_keeps_it_in_the_loop():
    def branching(prediction, y):
        return F.mse_loss(prediction, y) if y.sum() > 0 else F.l1_loss(prediction, y)

    step = ml.MetaGradient(ml.MAML(tanh_network(), loss=branching), expected_calls=10_000)
    step(regression_tasks(count=8))
    assert f"{__file__}, line {branching.__code__.co_firstlineno + 1}" in step.reason


def test_an_attribute_that_forces_a_new_trace_at_each_call_is_named(caplog):
    maml = ml.MAML(tanh_network(), loss=F.mse_loss)
    step, tasks = ml.MetaGradient(maml, execution="batched"), regression_tasks()
    for maml.calls in range(8):
        step(tasks)
    assert sum("calls" in message for message in caplog.messages) == 1


def test_a_head_wider_than_the_ways_has_one_accuracy_however_the_loss_is_written():
    model, tasks = nn.Linear(4, 30).double(), class_tasks((4,))
    model.bias.data[3:] += 10  # an output beyond the ways is always the largest

    def by_hand(scores, y):
        return -scores[:, :3].log_softmax(1).gather(1, y[:, None]).mean()

    losses = F.cross_entropy, by_hand
    usual, own = (ml.evaluate(ml.MAML(model, loss=f, lr=0.5), tasks).per_task for f in losses)
    right = model(tasks.query_x)[..., :3].argmax(2) == tasks.query_y
    assert_same(own, usual)
    assert_same(own["accuracy"][:, 0], right.double().mean(1))


def test_an_objective_may_turn_an_adapter_off_as_peft_does():
    def objective(model, x, y, extras):
        model[0].requires_grad_(False), model[0].requires_grad_(True)
        return F.mse_loss(model(x), y)

    model, tasks = tanh_network(), regression_tasks()
    expected = meta_gradient(ml.MAML(model, loss=F.mse_loss), tasks)
    assert_same(meta_gradient(ml.MAML(model, objective=objective), tasks), expected)


def test_a_tensor_that_joins_the_loss_between_audits_gets_its_gradient():
    shift, tasks = torch.zeros((), dtype=torch.float64), regression_tasks()
    maml = ml.MAML(tanh_network(), loss=lambda p, y: F.mse_loss(p + shift, y))
    step = ml.MetaGradient(maml, execution="loop")
    step(tasks), step(tasks), shift.requires_grad_(), step(tasks)
    assert_same(shift.grad, ml.grad(sum(map(maml, tasks.unbind())) / 3, shift))
