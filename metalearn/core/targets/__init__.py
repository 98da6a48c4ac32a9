"""What is predicted. The functions here are the only ones that tell the kinds apart."""

from collections.abc import Collection

from metalearn.core.errors import InputError
from metalearn.core.targets.base import LossCall, Stored, Target
from metalearn.core.targets.categories import Categories
from metalearn.core.targets.classes import Classes, are_integers
from metalearn.core.targets.labels import Labels, are_flags
from metalearn.core.targets.values import Values

__all__ = [
    "Categories",
    "Classes",
    "Labels",
    "LossCall",
    "Target",
    "Values",
    "stored_target",
    "target_for_support",
    "target_of",
]


def target_of(y: object, ways: int | None = None) -> Target:
    """Return what these targets ask a model to predict: classes, several labels or values.

    Args:
        y: The targets of a task, or of a batch of tasks.
        ways: The number of classes, if it is known.
    """
    if are_flags(y, ways):
        return Labels(ways)
    return Classes(ways) if ways is not None or are_integers(y) else Values()


def target_for_support(start: Target, y: Collection[object], separator: str | None) -> Target:
    """Return ``start``, or several labels if that is what a user's examples have.

    Args:
        start: What the model predicts so far.
        y: The examples' labels or values.
        separator: What joins the labels in a text, if the user said.
    """
    if isinstance(start, Values) and separator is not None:
        raise InputError("This model gives values, not labels. Leave label_separator out.")
    if isinstance(start, Values) or (isinstance(start, Labels) and separator is None):
        return start
    return Labels.asked_by(y, separator) or start


def stored_target(entries: Stored) -> Target:
    """Return the target of a stored run or predictor.

    Args:
        entries: A run's ``inputs.json``, or the content of a predictor's file.
    """
    ways = len(names) if (names := entries.get("classes")) else None
    if "label_separator" in entries:
        return Labels(ways, names, entries["label_separator"], **entries.get("calibration", {}))
    if names:
        return Classes(ways, names, entries["temperature"])
    return Classes() if entries.get("has_classes") else Values()
