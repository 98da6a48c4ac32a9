import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score

from metalearn.core.targets import Classes, Values, stored_target, target_of
from metalearn.core.targets.base import Answers, Examples


@pytest.mark.parametrize("target", [Classes(), Values()])
def test_a_run_stores_its_kind_of_target(target):
    assert stored_target({"inputs": {}, **target.describe()}) == target


def test_integers_without_ways_count_as_classes_only_if_an_accuracy_was_measured():
    target = target_of(torch.tensor([3, 0, 7]))
    assert target.reported(["loss"]).comparison_metric == "squared_error"
    assert target.reported(["loss", "accuracy"]).comparison_metric == "accuracy"


def test_a_support_set_names_its_classes_after_the_known_ones():
    target, y = Classes().read_support(["owl", "cat", "dog"], ["dog", "cat"], torch.neg)
    assert (target.names, target.ways, y.tolist()) == (["dog", "cat", "owl"], 3, [2, 1, 0])
    answers = Answers(target.decode(5 * torch.eye(3), 1.0, torch.neg))
    assert target.prediction_fields(answers)["labels"] == ["dog", "cat", "owl"]
    assert target.score_answers(answers, ["dog", "owl", "owl"])["accuracy"] == pytest.approx(2 / 3)


def test_delta_auprc_agrees_with_scikit_learn_on_tied_scores():
    generator = torch.Generator().manual_seed(0)
    odds, y = (torch.randint(high, (40,), generator=generator) for high in (6, 2))
    outputs = torch.stack([0 * odds, odds], 1).double()
    found = Classes(2).ranking_metrics(outputs, y, torch.tensor(1))["delta_auprc"]
    assert found.item() == pytest.approx(
        average_precision_score(y, odds) - y.double().mean().item()
    )


def test_the_ridge_baseline_agrees_with_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    task = Examples(*(torch.randn(9, n, generator=generator).double() for n in (3, 2, 3, 2)))
    support_x, support_y, query_x, query_y = (tensor.numpy() for tensor in task)
    expected = np.square(Ridge(0.7).fit(support_x, support_y).predict(query_x) - query_y).mean()
    ridge = Values().baselines("inputs", task.support_y)["ridge"]
    assert ridge.score(task, 0.7).item() == pytest.approx(expected)
