import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
    meta_gradient,
    regression_tasks,
    tanh_network,
)


def moved(algorithm, task):
    weights = algorithm.adapt(task.support_x, task.support_y)
    return [n for n, p in algorithm.model.named_parameters() if not torch.equal(weights[n], p)]


def test_what_does_not_adapt_still_trains_unless_it_is_frozen():
    maml = ml.MAML(tanh_network(), loss=F.mse_loss, steps=3, adapt=["2.*"], freeze=["*.bias"])
    tasks = regression_tasks()
    assert moved(maml, tasks.unbind()[0]) == ["2.weight"]
    found = meta_gradient(maml, tasks)
    assert [name for name in found if found[name] is None] == ["model.0.bias", "model.2.bias"]
    assert_matches_finite_differences(maml, tasks.unbind()[0])
    for execution in ("loop", "batched"):
        assert_matches_loop(maml, tasks, execution, recompute=True)


def test_only_the_listed_groups_learn_their_rates():
    rates = {"0.bias": 0.3, "0.*": 0.2}
    maml = ml.MAML(tanh_network(), loss=F.mse_loss, lr=0.1, rates=rates, learn_rates=["0.*"])
    maml.rate_groups.offsets.data += 0.5
    found = {name: torch.as_tensor(rate).item() for name, rate in maml.rates().items()}
    assert found == pytest.approx({"0.weight": 0.7, "0.bias": 0.3, "2.weight": 0.1, "2.bias": 0.1})


class LearntLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = tanh_network()

    def forward(self, prediction, y):
        return self.network(torch.cat([prediction, y], 1)).square().mean()


def test_a_support_loss_may_differ_or_be_learnt():
    model, tasks = tanh_network(), regression_tasks()
    task = tasks.unbind()[0]
    robust = ml.MAML(model, loss=F.mse_loss, support_loss=F.l1_loss)
    weights = ml.MAML(model, loss=F.l1_loss).adapt(task.support_x, task.support_y)
    assert_same(robust(task), F.mse_loss(model(task.query_x, weights=weights), task.query_y))
    learnt = ml.MAML(model, loss=F.mse_loss, support_loss=LearntLoss(), lr=0.5, steps=2)
    assert_matches_finite_differences(learnt, task)
    assert all(parameter.grad.any() for parameter in learnt.support_loss.parameters())
    assert_matches_loop(learnt, tasks)


def test_a_truncated_gradient_is_declared_and_the_same_in_every_execution():
    maml, tasks = ml.MAML(tanh_network(), loss=F.mse_loss, steps=4, truncate=2), regression_tasks()
    report = ml.check(maml, tasks.unbind(), executions=["batched"])
    assert (report.ok, report.declared) == (True, ["truncation"])
    assert_matches_loop(maml, tasks, recompute=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapt": ["head.*"]}, "adapt has 'head.*', which matches no parameter"),
        ({"freeze": ["0"]}, "Did you mean '0.*'"),
        ({"rates": {"0.wieght": 0.1}}, "Did you mean '0.weight'"),
        ({"rates": {"0.*": 0.1, "0.bias": 0.2}}, "Put it first"),
        ({"learn_rates": ["0.*"]}, "learn_rates cannot be"),
        ({"rule": "adm"}, "Did you mean 'adam'"),
        ({"rule_options": {"momentun": 0.9}}, "Did you mean 'momentum'"),
        ({"rule_options": {"nesterov": True}}, "needs a momentum"),
        ({"rule": "adam", "rule_options": {"betas": [1, 0]}}, "betas must be"),
        ({"clip_norm": 0}, "clip_norm must be"),
        ({"support_loss": LearntLoss(), "first_order": True}, "second-order term"),
    ],
)
def test_a_bad_setting_is_refused(options, message):
    with pytest.raises(ml.MetalearnError) as refusal:
        ml.MAML(tanh_network(), loss=F.mse_loss, **options)
    assert message in str(refusal.value)


class Counting(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return super().forward(x)


class Backbone(torch.nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.trunk = torch.nn.Sequential(Counting(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 2))
        self.head, self.wiring = torch.nn.Linear(2, 1), wiring

    def forward(self, x):
        return self.wiring(self, x)


def with_hook(model, x):
    seen = []
    with model.trunk[0].register_forward_hook(lambda *args: seen.append(args[-1])):
        features = model.trunk(x)
    return model.head(features + seen[0])


WIRINGS = {
    "plain": (lambda model, x: model.head(model.trunk(2 * x)), 1),
    "in place": (lambda model, x: model.head(model.trunk(x).add_(1)), 1),
    "twice": (lambda model, x: model.head(model.trunk(x) + model.trunk(-x)), 2),
    "after the head": (lambda model, x: model.trunk(model.head(x).expand(-1, 2))[:, :1], 4),
    "after dropout": (lambda model, x: model.head(model.trunk(F.dropout(x))), 4),
    "with a hook": (with_hook, 4),
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_a_trunk_that_does_not_adapt_runs_once_if_that_changes_nothing(wiring, monkeypatch):
    function, calls = WIRINGS[wiring]
    model, tasks = Backbone(function).double(), regression_tasks()
    reusing = ml.MAML(model, loss=F.mse_loss, steps=4, adapt=["head.*"])
    # The audit makes a pass of its own, so let it run only here.
    monkeypatch.setattr("metalearn.nn.audit.is_due", lambda call: call == 1)
    monkeypatch.setattr("metalearn.learner.algorithm.forget_audits", lambda *models: None)
    reusing.adapt(tasks.support_x[0], tasks.support_y[0]), ml.evaluate(reusing, tasks)
    Counting.calls = 0
    reusing.adapt(tasks.support_x[0], tasks.support_y[0])
    assert Counting.calls == calls
    plain = ml.MAML(
        model, objective=lambda m, x, y, _: F.mse_loss(m(x), y), steps=4, adapt="head.*"
    )
    for execution in ("loop", "batched"):
        assert_same(meta_gradient(reusing, tasks, execution), meta_gradient(plain, tasks))
    Counting.calls = 0
    by_step = ml.evaluate(reusing, tasks, execution="loop").loss.by_step
    assert Counting.calls == 3 * (2 * calls if calls < 4 else 9)
    assert_same(by_step, ml.evaluate(plain, tasks, execution="loop").loss.by_step)
