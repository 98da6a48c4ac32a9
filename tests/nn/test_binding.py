import copy
import functools
import gc
import pickle
import queue
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import (
    assert_matches_finite_differences,
    assert_same,
    class_tasks,
    meta_gradient,
    regression_tasks,
)


def shifted(module):
    return {name: parameter + 0.1 for name, parameter in module.named_parameters()}


def tied_network():
    twice, last = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    last.weight = twice.weight
    return torch.nn.Sequential(twice, torch.nn.Tanh(), twice, last)


MODULES = {
    "tied": tied_network,
    "lstm": lambda: torch.nn.LSTM(2, 3),
    "transformer": lambda: torch.nn.TransformerEncoderLayer(2, 1, 4, dropout=0),
    "parametrized": lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)),
    "hooked": lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)).eval(),
}


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_any_module_runs_on_other_weights_and_stays_intact(make):
    module, x = make().double(), torch.randn(3, 2).double()
    reference, parameters = copy.deepcopy(module), dict(module.named_parameters())
    before = reference(x)
    for parameter in reference.parameters():
        parameter.data += 0.1
    view = ml.nn.functional(module)

    assert_same(view(x, weights=shifted(view)), reference(x))
    with ml.nn.swapped(module, shifted(module)):
        assert_same(module(x), reference(x))
    assert_same(ml.nn.materialize(module, shifted(module))(x), reference(x))

    assert_same(copy.deepcopy(view)(x), before)
    assert_same(module(x), before)
    for owner in (module, view):
        assert {n: id(p) for n, p in owner.named_parameters()} == {
            n: id(p) for n, p in parameters.items()
        }


def test_a_view_shares_its_mode_and_survives_pickling():
    module, x = tied_network(), torch.randn(2)
    view = ml.nn.functional(module)
    view.eval()
    assert not module.training
    loaded = pickle.loads(pickle.dumps(view))
    assert_same(loaded(x, weights=shifted(loaded)), view(x, weights=shifted(view)))


def test_the_parameters_return_after_an_error():
    module = torch.nn.Linear(2, 2)
    weight = module.weight
    with pytest.raises(ZeroDivisionError), ml.nn.swapped(module, shifted(module)):
        raise ZeroDivisionError
    assert module.weight is weight


def test_a_materialized_module_is_separate_and_keeps_ties():
    module = tied_network()
    fixed = ml.nn.materialize(module, dict(module.named_parameters()))
    assert fixed[3].weight is fixed[0].weight
    assert fixed[0].weight.data_ptr() != module[0].weight.data_ptr()


def test_a_tied_weight_is_given_once():
    view = ml.nn.functional(tied_network())
    with pytest.raises(ml.MetalearnError, match=r"tied to '0\.weight'"):
        view(torch.ones(2), weights=dict(view.named_parameters(remove_duplicate=False)))


def test_a_layer_that_ignores_its_fast_weight_is_named():
    class Hoarder(torch.nn.Linear):
        def forward(self, x):
            return x @ self.kept[0].T + self.bias

    layer = Hoarder(2, 2)
    layer.kept = [layer.weight]
    model = ml.nn.Sequential(layer)
    with pytest.raises(ml.MetalearnError, match=r"ignores its fast weight '0\.weight'"):
        model(torch.ones(2), weights=shifted(model))


class Watched(torch.nn.Module):
    """Calls ``check`` in the middle of each pass."""

    def __init__(self, check=lambda: None):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4)
        self.dropout, self.head = torch.nn.Dropout(), torch.nn.Linear(4, 3)
        self.check = check

    def forward(self, x):
        self.latest = self.dropout(self.norm(self.first(x)))
        self.check()
        return self.head(self.latest.tanh())


class Hooked(Watched):
    """Its hook refers to the model, so a copy would use the original's weights."""

    def __init__(self, check=lambda: None):
        super().__init__(check)
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.first.register_forward_hook(lambda layer, args, output: self.gain * output)


ALGORITHMS = [ml.MAML, ml.ANIL, ml.CAVIA, ml.ProtoNet, ml.ProtoMAML, ml.MAMLPlusPlus]


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_the_model_is_untouched_even_during_a_call(kind):
    snapshots, hidden = [], queue.SimpleQueue()  # in which the audit cannot find the model

    def snapshot():
        hidden.put(model := hidden.get())
        tables = (vars(part).items() for part in model.modules())
        snapshots.append(
            [
                (n, [*map(id, v.values())] if isinstance(v, dict) else id(v))
                for t in tables
                for n, v in t
            ]
        )

    hidden.put(model := Watched(snapshot).double())
    algorithm, tasks = kind(model, loss=F.cross_entropy), class_tasks((2,))
    snapshot()
    ml.MetaGradient(algorithm, execution="loop")(tasks)
    ml.evaluate(algorithm, tasks, execution="loop")
    assert len(snapshots) > 10 and all(each == snapshots[0] for each in snapshots)


@pytest.mark.parametrize("network", [Watched, Hooked])
@pytest.mark.parametrize("kind", [ml.MAML, ml.ProtoNet])
def test_threads_that_share_a_learner_get_their_own_answers(kind, network):
    model = network(lambda: time.sleep(0.001)).double()
    algorithm, parameters = kind(model, loss=F.cross_entropy), list(model.parameters())

    def answer(task):
        if task.key % 2:  # in eval mode, while other threads use dropout
            return ml.evaluate(algorithm, [task], execution="loop").per_task
        return algorithm(task)

    tasks = class_tasks((2,), count=16).unbind()
    expected, random_state = list(map(answer, tasks)), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(answer, tasks)), expected)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.training and torch.equal(torch.get_rng_state(), random_state)


def test_threads_leave_torchs_kernel_switches_as_they_were():
    layers, x = [ml.nn.functional(MODULES[n]()) for n in ("lstm", "transformer")], torch.ones(50, 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda layer: layer(x, weights=shifted(layer)), layers * 20))
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled
    assert torch.backends.cuda.flash_sdp_enabled()


class Aliased(torch.nn.Module):
    def __init__(self, way):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.run = {
            "list": [self.layer],
            "method": [self.layer.forward],
            "closure": [lambda x: self.layer(x)],
            "partial": [functools.partial(torch.nn.Module.__call__, self.layer)],
        }[way]

    def forward(self, x):
        return self.run[0](x)


@pytest.mark.parametrize("way", ["list", "method", "closure", "partial"])
def test_a_layer_that_is_reached_by_another_reference_gets_its_fast_weights(way):
    model, x = ml.nn.functional(Aliased(way)), torch.randn(3, 2)
    weights = shifted(model)
    for _ in range(3):  # the third call is not audited
        assert_same(model(x, weights=weights), F.linear(x, *weights.values()))


def test_a_loss_may_read_what_forward_left_in_an_attribute():
    model, tasks = Watched().double(), class_tasks((2,))

    def objective(bound, x, y, extras):
        return F.cross_entropy(bound(x), y) + bound.latest.square().mean()

    def loss(prediction, y):
        return F.cross_entropy(prediction, y) + model.latest.square().mean()

    given, closing = ml.MAML(model, objective=objective), ml.MAML(model, loss=loss)
    assert_matches_finite_differences(given, tasks.unbind()[0])
    assert_same(meta_gradient(closing, tasks), meta_gradient(given, tasks))


def test_only_calls_1_2_4_and_so_on_are_watched():
    modes = []

    class Probe(ml.nn.Linear):
        def forward(self, x):
            modes.append(torch._C._len_torch_function_stack())
            return super().forward(x)

    layer = Probe(2, 2)
    for _ in range(9):
        layer(torch.ones(2), weights=shifted(layer))
    layer.register_forward_hook(lambda *args: None)  # a new form of the model
    layer(torch.ones(2), weights=shifted(layer))
    assert modes == [2, 2, 1, 2, 1, 1, 1, 2, 1, 2]


class Merging(torch.nn.Linear):
    """Adds its adapter to its weight in eval mode, and takes it out again for training."""

    is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -1 if mode else 1
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight + (not self.is_merged), self.bias)


@pytest.mark.parametrize("is_copyable", [True, False])
def test_evaluation_leaves_a_layer_that_merges_its_weights_in_eval_mode(is_copyable):
    model, tasks = Merging(2, 3).double(), class_tasks((2,))
    model.itself = [] if is_copyable else [model]
    maml, before = ml.MAML(model, loss=F.cross_entropy), model.weight.clone()
    found = ml.evaluate(maml, tasks).per_task["loss"][:, -1]
    assert_same(model.weight, before)
    assert_same(found, torch.stack(list(map(maml, tasks.unbind()))))


def test_a_pass_leaves_no_cycle_that_holds_the_fast_weights():
    maml, task = (
        ml.ProtoMAML(Watched().double(), loss=F.cross_entropy),
        class_tasks((2,)).unbind()[0],
    )
    for _ in range(2):
        maml(task)
    gc.disable()
    try:
        weights = maml.adapt(task.support_x, task.support_y)
        reference = weakref.ref(weights["first.weight"])
        del weights
        assert reference() is None
    finally:
        gc.enable()


def test_a_call_with_weights_compiles_as_one_graph():
    model, x = ml.nn.Sequential(ml.nn.Linear(2, 3), ml.nn.BatchNorm1d(3)), torch.randn(4, 2)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same(compiled(x, weights=shifted(model)), model(x, weights=shifted(model)), 1e-6)
    assert not model[1].running_mean.any()


class Awkward(torch.nn.Module):
    """A prompt, a body and a head, in ways that a copy or a reused trunk could get wrong."""

    def __init__(self, way):
        super().__init__()
        self.body, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        self.prompt, self.way = torch.nn.Parameter(torch.ones(1)), way
        self.gains = {self.body: 2.0} if way == "keyed by layer" else {}

    def forward(self, x):
        x = x.clone()
        if self.way == "write through a view":
            x[:, :1] = self.prompt
        elif self.way == "added":
            x = x + self.prompt
        return self.head(self.gains.get(self.body, 1.0) * self.body(x).tanh())


class Lazy(Awkward):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.randn(2, 2, dtype=x.dtype)
        return super().forward(x @ self.table)


def adapted_by_hand(model, task, names):
    weights = dict(model.named_parameters())
    for _ in range(3):
        loss = F.mse_loss(
            torch.func.functional_call(model, weights, task.support_x), task.support_y
        )
        found = torch.autograd.grad(loss, [weights[n] for n in names], materialize_grads=True)
        weights |= {name: weights[name] - 0.1 * g for name, g in zip(names, found, strict=True)}
    return weights


@pytest.mark.parametrize(
    ("kind", "way"), [(Awkward, "write through a view"), (Awkward, "keyed by layer"), (Lazy, "")]
)
def test_an_awkward_model_adapts_as_in_a_plain_loop(kind, way):
    model, task, names = kind(way).double(), regression_tasks().unbind()[0], ["prompt", "head.bias"]
    maml = ml.MAML(model, loss=F.mse_loss, lr=0.1, steps=3, adapt=names)
    assert_same(maml.adapt(task.support_x, task.support_y), adapted_by_hand(model, task, names))


def test_a_setting_that_changes_between_audits_is_noticed_at_the_next_call():
    model, task, names = (
        Awkward("").double(),
        regression_tasks().unbind()[0],
        ["prompt", "head.bias"],
    )
    maml = ml.MAML(model, loss=F.mse_loss, lr=0.1, steps=3, adapt=names)
    for model.way in ["", "", "", "", "", "added"]:  # the body then depends on an adapting weight
        found = maml.adapt(task.support_x, task.support_y)
    assert_same(found, adapted_by_hand(model, task, names))


def test_a_hook_may_file_activations_under_its_layer():
    model, seen, task = Awkward("").double(), {}, regression_tasks().unbind()[0]
    model.body.register_forward_hook(lambda layer, x, output: seen.update({layer: output}))
    maml = ml.MAML(model, loss=lambda p, y: F.mse_loss(p, y) + seen[model.body].square().mean())
    assert_matches_finite_differences(maml, task)
    assert list(seen) == [model.body]
