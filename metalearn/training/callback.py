"""``Callback``, the way to add something to a training run, and saving its state."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import metalearn as ml
from metalearn.core.files import require_storable
from metalearn.core.introspection import repr_of
from metalearn.evaluation.estimates import Evaluation
from metalearn.storage.specs import scalar_attributes

log = logging.getLogger(__name__)


class Callback:
    """Receives each event of a training run. Override only what you need.

    Under ``torchrun`` every rank calls it, so write files only where ``trainer.rank`` is 0.

    Examples:
        >>> class PrintLoss(Callback):
        ...     def on_step(self, trainer, step, metrics):
        ...         print(step, metrics["loss"].item())
    """

    def __repr__(self) -> str:
        return repr_of(self, **scalar_attributes(self))

    def on_start(self, trainer: "ml.Trainer") -> None:
        """``fit`` begins, or resumes at ``trainer.step``. Any saved state is already loaded.

        Args:
            trainer: The running ``Trainer``.
        """

    def on_step(self, trainer: "ml.Trainer", step: int, metrics: Mapping[str, Tensor]) -> None:
        """An outer step is finished.

        Args:
            trainer: The running ``Trainer``.
            step: Its number, counted from 1.
            metrics: What ``MetaGradient`` returned. They may still be on the device.
        """

    def on_progress(self, trainer: "ml.Trainer", phase: str, done: int, total: int) -> None:
        """A phase other than training has advanced.

        Args:
            trainer: The running ``Trainer``.
            phase: ``"embedding"``, ``"validation"``, ``"test"``, ``"comparison"`` or ``"final
                fit"``.
            done: The tasks that are finished, or in the embedding the examples.
            total: How many there are in all.
        """

    def on_validation(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        """A validation is finished. The first one is at step 0. A checkpoint follows each.

        Args:
            trainer: The running ``Trainer``.
            step: The number of outer steps that are finished.
            evaluation: The scores.
        """

    def on_test(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        """The test is finished. The algorithm has the best checkpoint's weights.

        Args:
            trainer: The running ``Trainer``.
            step: The number of outer steps that are finished.
            evaluation: The scores.
        """

    def on_end(self, trainer: "ml.Trainer") -> None:
        """``fit`` ends, even after an error or a signal. Close files here.

        Args:
            trainer: The running ``Trainer``.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values to save in each checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the callback when a run resumes.

        Args:
            state: What ``state_dict`` returned.
        """


def states_of(callbacks: list[Callback]) -> dict[str, Any]:
    states = {name: callback.state_dict() for name, callback in _by_name(callbacks).items()}
    for name, state in states.items():
        require_storable(state, f"{name.removeprefix('user.')}.state_dict returned")
    return {name: state for name, state in states.items() if state}


def load_states(callbacks: list[Callback], states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        if (callback := _by_name(callbacks).get(name)) is not None:
            callback.load_state_dict(state)
        elif name.startswith("user."):
            log.warning("Warning: the run no longer has the callback %s.", name[5:])


def _by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    """A state is stored under its class's name, with a number from the second of that name on."""
    named, counts = {}, Counter[str]()
    for callback in callbacks:
        is_ours = type(callback).__module__.startswith("metalearn.")
        counts[name := f"{'' if is_ours else 'user.'}{type(callback).__name__}"] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return named
