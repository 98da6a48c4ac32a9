"""From several learners' scores on the same tasks to paired differences, and those in words."""

from math import inf, isfinite, isnan
from typing import Any, TypeAlias

from torch import Tensor

from metalearn.evaluation.estimates import Scores, estimate

#: The entry ``comparison`` of ``results.json``, or a part of it.
Report: TypeAlias = dict[str, Any]

_LOWER_IS_BETTER = ("loss", "squared_error", "mase")
#: With fewer held-out classes there is no interval, since their scores depend on one another.
_FEWEST_CLASSES = 5


def paired_differences(
    own: Tensor, others: Scores, groups: Tensor | None, metric: str, classes: Tensor | None = None
) -> Report:
    """Each ``difference`` is the meta-learned model's score minus the other's.

    Tasks that share ``classes`` are not independent evidence about new classes, so an interval is
    then at least as wide as that over the classes' own scores, which follow a task's score in its
    row. In ``classes``, -1 fills a row up.
    """
    count = None if classes is None else len(classes[classes >= 0].unique())

    def summary(scores: Tensor) -> Report:
        rows = scores.reshape(len(scores), -1)
        found = estimate(rows[:, :1], groups)
        ci95 = None if count and count < _FEWEST_CLASSES else found.ci95
        if ci95 is not None and classes is not None and rows.shape[1] > 1:
            by_class = estimate(rows[:, 1:][classes >= 0].unsqueeze(1), classes[classes >= 0])
            ci95 = max(ci95, by_class.ci95 or 0)
        return {"mean": found.mean, "ci95": ci95}

    against = {n: summary(s) | {"difference": summary(own - s)} for n, s in others.items()}
    best = min(against, key=lambda name: badness(metric, summary(others[name])["mean"]))
    found = {"metric": metric, "meta_learned": summary(own), "best_other": best, "against": against}
    return found | ({"classes": count} if count else {})


def badness(metric: str, mean: float) -> float:
    """Lower for a better score. One that has diverged comes last."""
    return inf if isnan(mean) else (mean if metric in _LOWER_IS_BETTER else -mean)


def as_text(comparison: Report) -> str:
    form = ".1%" if comparison["metric"] == "accuracy" else ".4g"

    def figure(found: Report, sign: str = "") -> str:
        interval = "" if found["ci95"] is None else f" +/- {found['ci95']:{form.replace('4', '3')}}"
        return f"{found['mean']:{sign}{form}}{interval}"

    def verdict(difference: Report) -> str:
        if not isfinite(difference["mean"]):
            return "one of the two diverged"
        if difference["ci95"] is None:
            needed = f"{_FEWEST_CLASSES} test classes" if "classes" in comparison else "2 tasks"
            return f"a verdict needs {needed}"
        if not abs(difference["mean"]) > difference["ci95"]:
            return "no clear difference"
        is_better = badness(comparison["metric"], difference["mean"]) < 0
        return f"meta-learning is {'better' if is_better else 'worse'}"

    against, best = comparison["against"], comparison["best_other"]
    names = {name: name.replace("_", " ") for name in against}
    names |= {"nearest_centroid": "class means"} if comparison.get("on_frozen_features") else {}
    heading = comparison["metric"].replace("_", " "), "meta-learned minus this (95% interval)", ""
    rows = [("meta-learned", figure(comparison["meta_learned"]), "", "")]
    for name, other in against.items():
        # A task's labels are arbitrary, so a model that has not seen them can only guess.
        is_chance = name == "no_adaptation" and comparison.get("has_shuffled_labels")
        outcome = "this is chance" if is_chance else verdict(other["difference"])
        rows.append((names[name], figure(other), figure(other["difference"], "+"), outcome))
    width = max(22, *(len(cell) + 2 for row in rows for cell in row[1:3]))
    rows.insert(0, ("On the same test tasks", *heading))
    lines = [f"{a:<24}{b:<{width}}{c:<{width}}{d}".rstrip() for a, b, c, d in rows]
    outcome = verdict(against[best]["difference"])
    return "\n".join([*lines, f"Against the best of the others, {names[best]}: {outcome}."])
