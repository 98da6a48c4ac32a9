import json
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.core.targets import Classes
from metalearn.evaluation.verdicts import as_text, paired_differences
from tests.support import class_tasks, regression_tasks, small_convnet, tanh_network


@pytest.mark.parametrize("execution", ["loop", "batched"])
@pytest.mark.parametrize("norm", ["transductive", "support"])
def test_scores_by_step_equal_adapting_for_that_many_steps(norm, execution):
    maml = ml.MAML(small_convnet(), loss=F.cross_entropy, lr=0.3, eval_steps=3, norm=norm)
    tasks = class_tasks((1, 4, 4), count=4)
    with torch.inference_mode():
        found = ml.evaluate(maml, tasks, execution=execution)
    for steps in range(4):
        scores = [
            maml.predict(task.query_x, maml.adapt(task.support_x, task.support_y, steps=steps))
            for task in tasks.unbind()
        ]
        losses = torch.stack(list(map(F.cross_entropy, scores, tasks.query_y)))
        right = (torch.stack(scores).argmax(2) == tasks.query_y).double()
        assert found.loss.by_step[steps] == pytest.approx(losses.mean().item(), abs=1e-9)
        assert found.accuracy.by_step[steps] == pytest.approx(right.mean().item())
    assert (found.tasks, found.loss.mean) == (4, found.loss.by_step[3])
    assert found.loss.ci95 == pytest.approx(1.96 * losses.std().item() / 2)


def test_each_modules_mode_is_left_as_it_was():
    maml = ml.MAML(tanh_network(), loss=F.mse_loss)
    maml.model[0].eval()
    ml.evaluate(maml, regression_tasks())
    assert [layer.training for layer in maml.model] == [False, True, True]
    assert all(parameter.grad is None for parameter in maml.parameters())


def test_a_closed_form_method_has_two_entries():
    class MeanShift(ml.Algorithm):
        def adapt(self, x, y, *, steps=None, ways=None):
            weights = dict(self.model.named_parameters())
            shift = 0 if steps == 0 else (y - self.predict(x, weights)).mean()
            return weights | {"2.bias": weights["2.bias"] + shift}

    algorithm, task = MeanShift(tanh_network(), loss=F.mse_loss), regression_tasks().unbind()[0]
    before = F.mse_loss(algorithm.model(task.query_x), task.query_y)
    found = ml.evaluate(algorithm, [task])
    assert found.loss.by_step == pytest.approx([before.item(), algorithm(task).item()])
    assert found.loss.ci95 is None


def test_the_best_rival_is_the_one_with_the_best_mean_over_groups():
    groups, own = torch.tensor([0.0, 0, 0, 1]), torch.zeros(4)
    others = {"by draws": torch.tensor([0.0, 0, 0, 5]), "by groups": torch.full((4,), 2.0)}
    found = paired_differences(own, others, groups, "loss")
    assert [each["mean"] for each in found["against"].values()] == [2.5, 2.0]
    assert found["best_other"] == "by groups"


@pytest.mark.parametrize(
    ("gains", "ci95", "verdict"),
    [
        ([0.1, 0.1], None, "a verdict needs 5 test classes"),
        ([0.5, 0, 0, 0, 0], 2.7764 * 0.1, "no clear difference"),
        ([0.08, 0.09, 0.1, 0.11, 0.12], 2.7764 * 0.005**0.5 / 10, "meta-learning is better"),
    ],
)
def test_many_tasks_of_the_same_classes_are_no_more_evidence_than_those_classes(
    gains, ci95, verdict
):
    classes = torch.stack([torch.randperm(len(gains)) for _ in range(200)])
    own = F.pad(torch.tensor(gains)[classes], (1, 0), value=0.1)
    found = paired_differences(own, {"other": 0 * own}, None, "accuracy", classes)
    difference = found["against"]["other"]["difference"]
    assert difference == {"mean": pytest.approx(0.1), "ci95": ci95 and pytest.approx(ci95, 1e-3)}
    assert found["classes"] == len(gains) and as_text(found).endswith(f"other: {verdict}.")


@pytest.mark.parametrize("execution", ["loop", "batched"])
def test_a_runs_comparison_has_intervals_over_its_held_out_classes(execution, tmp_path):
    y = torch.arange(150) % 15
    x = (0.1 + y % 3)[:, None] * torch.randn(150, 4) + torch.randn(15, 4)[y]
    tasks = ml.tasks.Labelled(x, y)
    protonet = ml.ProtoNet(ml.models.MLP(4, 5), loss=F.cross_entropy)
    options = {"steps": 1, "val_tasks": 2, "test_tasks": 30, "execution": execution}
    optimizer = torch.optim.SGD(protonet.parameters(), 0.01)
    ml.Trainer(protonet, tasks, optimizer, run_dir=tmp_path, compare=True, **options).fit()
    right, drawn = defaultdict(list), defaultdict(int)
    for task in tasks.sample("test", range(30)):
        answers = protonet.predict(task.query_x, protonet.adapt_to(task)).argmax(1)
        for label, name in enumerate(task.extras["classes"].tolist()):
            right[name] += (answers == label)[task.query_y == label].tolist()
            drawn[name] += int((answers == label)[task.query_y != label].sum())
    shares = torch.tensor(list(right.values())).double().mean(1)
    parts = shares - torch.tensor([drawn[name] / len(right[name]) for name in right])
    found = json.loads((tmp_path / "results.json").read_text())["comparison"]
    expected = {"mean": shares.mean().item(), "ci95": 2.7764 * parts.std().item() / 5**0.5}
    assert found["classes"] == 5 and found["meta_learned"] == pytest.approx(expected, 1e-3)


def test_the_interval_of_a_difference_covers_the_difference_on_new_classes():
    y, target = torch.arange(50) % 5, Classes()

    def scores(means, classes):
        """Two learners take the nearest prototype, each by some of the features."""
        queries = means[classes[:, y]] + 0.6 * torch.randn(len(classes), len(y), 8)
        prototypes = means[classes] + 0.3 * torch.randn(*classes.shape, 8)
        for part in (slice(6), slice(4, 8)):
            outputs = -torch.cdist(queries[..., part], prototypes[..., part])
            whole = torch.vmap(target.comparison_score, (0, None))(outputs, y)
            by_class = torch.vmap(target.scores_by_class, (0, None))(outputs, y)
            yield torch.column_stack([whole, by_class])

    own, other = scores(torch.randn(20_000, 8), torch.arange(20_000).view(-1, 5))
    truth, covered = (own - other)[:, 0].mean(), 0
    for _ in range(150):
        classes = torch.rand(100, 10).argsort()[:, :5]
        own, other = scores(torch.randn(10, 8), classes)
        found = paired_differences(own, {"other": other}, None, "accuracy", classes)
        difference = found["against"]["other"]["difference"]
        covered += abs(difference["mean"] - truth) <= difference["ci95"]
    assert covered >= 0.93 * 150


def test_tasks_with_different_numbers_of_classes_are_compared(tmp_path):
    y = torch.arange(400) % 40
    tasks = ml.tasks.Labelled(torch.randn(400, 4) + torch.randn(40, 4)[y], y, variable=True)
    protonet = ml.ProtoNet(ml.models.MLP(4, 5), loss=F.cross_entropy)
    options = {"steps": 1, "meta_batch": 2, "val_tasks": 2, "test_tasks": 8, "compare": True}
    optimizer = torch.optim.SGD(protonet.parameters(), 0.01)
    test = ml.Trainer(protonet, tasks, optimizer, run_dir=tmp_path, **options).fit().accuracy
    found = json.loads((tmp_path / "results.json").read_text())["comparison"]
    assert found["classes"] == 8 and found["meta_learned"]["mean"] == pytest.approx(test.mean)
    assert found["meta_learned"]["ci95"] > test.ci95 - 1e-6


def test_a_model_that_gives_losses_only_in_training_mode_is_told_what_to_change():
    def objective(model, x, y, extras):
        return {True: F.mse_loss(model(x), y)}[model.training]

    with pytest.raises(ml.InputError, match=r"call model\.train\(\)"):
        ml.evaluate(ml.MAML(tanh_network(), objective=objective), regression_tasks())
