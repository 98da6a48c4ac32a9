"""What is predicted. ``target_of`` is the one place that tells the kinds apart."""

from collections.abc import Mapping

from metalearn.core.targets.base import LossCall, Target
from metalearn.core.targets.classes import Classes
from metalearn.core.targets.values import Values

__all__ = ["Classes", "LossCall", "Target", "Values", "stored_target", "target_of"]

#: The first that accepts some targets describes them.
_TARGETS: tuple[type[Target], ...] = (Classes, Values)


def target_of(y: object, ways: int | None = None) -> Target:
    """Return what these targets ask a model to predict: classes or values.

    Args:
        y: The targets of a task, or of a batch of tasks.
        ways: The number of classes, if it is known.
    """
    for kind in _TARGETS:  # a plain loop, since each call of a loss comes here
        if kind.accepts(y, ways):
            break
    return kind(ways)


def stored_target(entries: Mapping[str, object]) -> Target:
    """Return the target of a stored run or predictor.

    Args:
        entries: A run's ``inputs.json``, which has those of ``Target.describe``, or the content of
            a predictor's file, which has the names of its ``classes``.
    """
    if isinstance(names := entries.get("classes"), list):
        return Classes(len(names), names)
    return next((k() for k in _TARGETS if k.describe().items() <= entries.items()), Values())
