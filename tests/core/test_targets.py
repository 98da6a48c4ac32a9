import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score

from metalearn.core.targets import Classes, Values, stored_target, target_of
from metalearn.core.targets.base import Answers


@pytest.mark.parametrize("target", [Classes(), Values()])
def test_a_run_stores_its_kind_of_target(target):
    assert stored_target({"inputs": {}, **target.describe()}) == target


def test_a_stored_run_takes_integers_without_ways_for_amounts():
    y = torch.tensor([3, 0, 7])
    assert (target_of(y).reported(), target_of(y, 8).reported()) == (Values(), Classes(8))


def test_the_confusion_matrix_has_columns_only_for_the_predictors_classes():
    labels = ["b", "b", *(f"id {number}" for number in range(3000))]
    answers = Answers(torch.tensor([[0.1, 0.9], *[[0.8, 0.2]] * 3001]))
    scores = Classes(2, ["a", "b"]).score_answers(answers, labels)
    assert scores["confusion"] == [[0, 0], [1, 1], *[[1, 0]] * 3000]
    assert [scores["per_class"][name]["accuracy"] for name in ("a", "b", "id 0")] == [None, 0.5, 0]


def test_very_many_classes_are_scored_without_a_confusion_matrix():
    target = Classes(5000, list(map(str, range(5000))))
    scores = target.score_answers(Answers(torch.eye(2, 5000)), ["0", "7"])
    assert (scores["confusion"], scores["accuracy"]) == (None, 0.5)


def test_a_support_set_names_its_classes_after_the_known_ones():
    target, y = Classes().read_support(["owl", "cat", "dog"], ["dog", "cat"], torch.neg)
    assert (target.names, target.ways, y.tolist()) == (["dog", "cat", "owl"], 3, [2, 1, 0])
    answers = Answers(target.decode(5 * torch.eye(3), torch.neg))
    assert target.chosen_labels(answers.outputs) == ["dog", "cat", "owl"]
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
    x, y, queries = (torch.randn(9, n, generator=generator).double() for n in (3, 2, 3))
    for strength in Values.penalties:
        outputs = Values().fit_baseline(x, y, strength)(queries)
        expected = Ridge(strength).fit(x.numpy(), y.numpy()).predict(queries.numpy())
        assert outputs.numpy() == pytest.approx(expected)
