"""A predictor of several labels for each text, beside tuned logistic regression.

It reads ``emotions.csv`` in the folder ``METALEARN_DATA``: comments from GoEmotions (Demszky and
others, 2020; Apache 2.0), with the columns ``text``, ``label``, whose emotions are joined by ``;``,
and ``split``, which is ``support`` or ``test``.
"""

from itertools import product

import numpy as np
import pandas as pd
from sklearn import linear_model, metrics, model_selection, multiclass, preprocessing

import metalearn as ml
from benchmarks.classifiers import BACKBONES, Features
from benchmarks.figures import DATA, keep


def logistic_regression(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
    """Probabilities and decisions. Five support folds choose penalty, weights and threshold."""
    folds, tried = model_selection.KFold(5, shuffle=True, random_state=0), []
    for penalty, weights in product((0.1, 1, 10, 100), (None, "balanced")):
        one = linear_model.LogisticRegression(C=penalty, class_weight=weights, max_iter=1000)
        model = multiclass.OneVsRestClassifier(one)
        held = model_selection.cross_val_predict(model, x, y, cv=folds, method="predict_proba")
        for threshold in np.quantile(held, np.linspace(0.8, 0.995, 40)):
            tried.append((micro_f1(y, held >= threshold), model, threshold))
    _, model, threshold = max(tried, key=lambda each: each[0])
    probabilities = model.fit(x, y).predict_proba(new)
    return [probabilities, probabilities >= threshold]


def micro_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return 2 * (truth & chosen).sum() / (truth.sum() + chosen.sum())


def scores(truth: np.ndarray, probabilities: np.ndarray, chosen: np.ndarray) -> dict[str, str]:
    occurs = truth.any(0)
    macro = metrics.f1_score(truth, chosen, average="macro", zero_division=np.nan)
    precision = metrics.average_precision_score(truth[:, occurs], probabilities[:, occurs])
    found = {"Macro-F1": macro, "Mean average precision": precision}
    found = {"Micro-F1": micro_f1(truth, chosen)} | found
    return {name: f"{value:.3f}" for name, value in found.items()}


def gain(truth: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> str:
    """The difference in micro-F1, with an interval from resampling the test texts."""

    def on(rows: np.ndarray) -> float:
        return micro_f1(truth[rows], ours[rows]) - micro_f1(truth[rows], theirs[rows])

    samples = np.random.default_rng(0).integers(len(truth), size=(2000, len(truth)))
    return f"{on(np.arange(len(truth))):+.3f} ± {1.96 * np.std(list(map(on, samples))):.3f}"


def main() -> None:
    table = pd.read_csv(DATA / "emotions.csv")
    support, test = (table[table.split == split] for split in ("support", "test"))
    predictor = ml.Predictor.from_backbone(BACKBONES["texts"], support, label_separator=";")
    flags = table.label.str.get_dummies(";")[predictor.classes].astype(bool)
    y, truth = (flags.loc[each.index].to_numpy() for each in (support, test))
    answers = predictor.predict(test)
    chosen = np.array([[name in own for name in flags] for own in answers.labels or ()])
    ours = scores(truth, np.asarray(answers.probabilities), chosen)
    rows = [{"Method": "`adapt BACKBONE`", **ours}]
    for name, middle in {"the same features": True, "the sentence embedding alone": False}.items():
        features = Features(BACKBONES["texts"], middle=middle)
        x, new = (preprocessing.normalize(features(e.text, predictor)) for e in (support, test))
        theirs = logistic_regression(x, y, new)
        row = {"Method": f"Logistic regression on {name}", **scores(truth, *theirs)}
        rows.append(row | {"Our micro-F1 minus this": gain(truth, chosen, theirs[1])})
    keep("several_labels", "several_labels", rows)


if __name__ == "__main__":
    main()
