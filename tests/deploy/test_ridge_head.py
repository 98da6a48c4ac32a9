import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix, roc_auc_score
from torch.distributions import Exponential, Normal

from metalearn.core.targets import Classes
from metalearn.core.targets.base import Answers
from metalearn.core.targets.categories import novelty_scores
from metalearn.core.targets.classes import fit_temperature
from metalearn.deploy import ridge_head
from metalearn.deploy.calibration import novelty_threshold, originals
from tests.support import assert_same, fitted_ridge


def clusters(means, shots, noise=1.0):
    labels = torch.arange(len(means)).repeat(shots)
    return means[labels] + noise * torch.randn(len(labels), means.shape[1]), labels


@pytest.mark.parametrize("most_exact", [100, 0], ids=["exact", "on centres"])
def test_held_out_scores_equal_fitting_again_without_an_example_and_its_near_copies(
    most_exact, monkeypatch
):
    monkeypatch.setattr(ridge_head, "_MOST_EXACT", most_exact)
    y, first = torch.arange(9) % 3, torch.tensor([0, 1, 2, 0, 4, 5, 0, 4, 8])
    names = torch.randn(3, 3).double() if most_exact else None
    examples = ridge_head.Examples(torch.randn(9, 3).double(), y, names)
    rows = ridge_head._Rows(examples, Classes(3), uses_names=True)
    x, weights, ridge = rows.x, rows.weights[:, 0], 0.3
    kernel = 0.5 * x @ x.T + 0.5 * (x @ x.T) ** 2

    def predicted(kept):
        system = F.pad(kernel[kept][:, kept] + (ridge / weights[kept]).diag(), (0, 1) * 2, value=1)
        system[-1, -1] = 0
        solution = torch.linalg.solve(system, F.pad(rows.targets[kept], (0, 0, 0, 1)))
        cosines = x @ F.normalize(rows.counts[kept].T @ x[kept]).T
        return kernel[:, kept] @ solution[:-1] + solution[-1] + cosines + 2 * x @ rows.names.T

    settings = ridge_head._Settings(curvature=0.5, ridge=ridge, mean_weight=1.0, name_weight=2.0)
    solution, sets = rows.solve(settings), F.pad(first, (0, len(x) - 9), value=-1)
    head = rows.head(solution, settings)
    assert_same(head(x + head.origin), predicted(sets < 9), 1e-4)
    (found,) = ridge_head._HeldOut(rows, first, first.unique()).scores(solution, [settings])
    again = [predicted(sets != row)[row] for row in first.unique()]
    assert_same(found, torch.stack(again), 1e-4)


def test_labels_that_mean_nothing_give_no_confidence():
    fit = fitted_ridge(torch.randn(60, 200), torch.arange(60) % 4, Classes(4))
    assert (fit.head(torch.randn(500, 200)) / fit.target.temperature).softmax(1).amax(
        1
    ).mean() < 0.4


def test_probabilities_are_calibrated_on_new_examples():
    means = 0.4 * torch.randn(20, 64)
    fit, (x, y) = fitted_ridge(*clusters(means, 10), Classes(20)), clusters(means, 100)
    probabilities = (fit.head(x) / fit.target.temperature).softmax(1)
    scores = Classes(20, list(map(str, range(20)))).score_answers(Answers(probabilities), y)
    assert 0.4 < scores["accuracy"] < 0.9 and scores["ece"] < 0.1


@pytest.mark.parametrize("shots", [1, 2])
def test_names_are_used_only_if_they_help(shots):
    means = torch.randn(12, 64)
    x, y = clusters(means, shots, noise=1.5)
    assert fitted_ridge(x, y, Classes(12), names=means).uses_names
    assert not fitted_ridge(x, y, Classes(12), names=means.roll(1, 0)).uses_names


def test_a_large_support_set_is_fitted_on_a_subset_of_centres(monkeypatch):
    for name, value in {"_CENTRES": 30, "_MOST_EXACT": 100, "_MOST_TO_CHOOSE_ON": 50}.items():
        monkeypatch.setattr(ridge_head, name, value)
    means = torch.randn(5, 16)
    fit, (x, y) = fitted_ridge(*clusters(means, 40, 0.5), Classes(5)), clusters(means, 20, 0.5)
    assert len(fit.head.centres) == 30 and len(fit.held_out) == 200
    assert torch.equal(fit.head(x).argmax(1), y)


def test_identical_examples_and_an_absent_class_give_finite_scores():
    fit = fitted_ridge(torch.ones(4, 3), torch.tensor([0, 0, 2, 2]), Classes(3))
    assert fit.head(torch.ones(1, 3)).isfinite().all()
    assert fit.head.novelty(torch.ones(1, 3)).isfinite().all()


def test_an_input_far_beyond_its_class_is_novel():
    means = 3 * torch.eye(3)
    fit = fitted_ridge(*clusters(means, 20, 0.3), Classes(3))
    threshold = novelty_threshold(1 - fit.scores.amax(1), 0.05, fits_tail=True)
    far = means.mean(0) + 20 * (means - means.mean(0))
    assert fit.head.novelty(means).max() < threshold < fit.head.novelty(far).min()


def test_copies_and_near_copies_are_found_but_the_modes_of_a_class_are_kept():
    x, y = clusters(torch.randn(4, 64), 5)
    shots = torch.cat([x, x + 0.3 * torch.randn_like(x), x[:1]])
    labels, first = torch.cat([y, y, y[:1]]), torch.arange(41) % 20
    assert torch.equal(originals(shots, labels, nearness=0.5), first)
    assert originals(shots, labels, nearness=0).tolist() == [*range(40), 0]
    x, y = clusters(5 * torch.randn(4, 64), 20)
    assert len(originals(x, y % 2, nearness=0.5).unique()) == 80


def test_the_temperature_that_made_the_labels_is_found():
    scores = 3 * torch.randn(5000, 4)
    labels = torch.multinomial((scores / 2.5).softmax(1), 1)[:, 0]
    assert fit_temperature(scores, labels)[0] == pytest.approx(2.5, rel=0.08)


def test_a_few_correct_examples_do_not_give_certainty():
    temperature, _ = fit_temperature(torch.eye(2).repeat(3, 1), torch.arange(2).repeat(3))
    assert (1 / temperature).sigmoid() == pytest.approx(7 / 8, abs=1e-3)


@pytest.mark.parametrize("count", [2, 4, 6, 15, 59])
@pytest.mark.parametrize("kind", ["normal", "exponential"])
def test_the_threshold_has_its_false_alarm_rate(kind, count):
    law = {"normal": Normal(0.0, 1.0), "exponential": Exponential(1.0)}[kind]
    thresholds = [novelty_threshold(s, 0.05, fits_tail=True) for s in law.sample((1000, count))]
    assert 0.02 < 1 - law.cdf(torch.tensor(thresholds)).mean() < (0.06 if kind == "normal" else 0.1)


def test_a_stored_threshold_without_a_tail_is_the_highest_score(caplog):
    assert novelty_threshold(torch.arange(4.0), 0.05, fits_tail=False) == 3
    assert "20.0%" in caplog.text


def test_the_scores_agree_with_scikit_learn_and_with_a_worked_example():
    probabilities = torch.tensor([[0.95, 0.05], [0.85, 0.15], [0.15, 0.85], [0.45, 0.55]])
    scores = Classes(2, ["a", "b"]).score_answers(Answers(probabilities), list("aaac"))
    assert scores["confusion"] == confusion_matrix(list("aaac"), list("aabb"))[:, :2].tolist()
    assert scores["ece"] == pytest.approx((0.05 + abs(1 - 1.7) + 0.55) / 4)
    assert scores["per_class"]["b"] == {"count": 0, "accuracy": None}
    assert scores["accuracy"] == 0.5
    novelty, is_known = torch.randint(5, (50,)).float(), torch.rand(50) < 0.5
    found = novelty_scores(Answers(novelty, novelty=novelty, unknown=novelty > 3), is_known)
    assert found["novelty_auroc"] == pytest.approx(roc_auc_score(~is_known, novelty))


def test_walking_downhill_finds_the_settings_that_trying_all_finds(monkeypatch):
    means = torch.randn(30, 64)
    x, y, names = *clusters(means, 5, 2.0), means + torch.randn(30, 64)
    walked = fitted_ridge(x, y, Classes(30), names)
    monkeypatch.setattr(ridge_head, "_MOST_FOR_ALL_SETTINGS", len(y))
    assert_same(walked.head(x), fitted_ridge(x, y, Classes(30), names).head(x), 1e-6)
    assert walked.uses_names
