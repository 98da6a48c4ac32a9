"""Noticing an attribute that changes at every call, and so makes each traced graph useless."""

import logging
from collections.abc import Hashable

from metalearn.core.errors import listing
from metalearn.execution.module_state import ModuleState

log = logging.getLogger(__name__)

_CHANGES_IN_A_ROW = 3


class RetraceWatch:
    """Is shown the module's state once for each call.

    Attributes:
        reason: While the settings change at every call, a phrase that names them.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self._latest: ModuleState | None = None
        self._changes = 0
        self._seen: set[Hashable] = set()
        self._has_warned = False

    def observe(self, state: ModuleState) -> None:
        before, self._latest = self._latest, state
        if before is None or before.signature == state.signature:
            self._changes, self.reason = 0, None
            return
        # Switching between a few settings is fine, since each keeps its graph.
        digest = hash(state.signature)
        self._changes = 0 if digest in self._seen else self._changes + 1
        self._seen.add(digest)
        self.reason = None
        if self._changes >= _CHANGES_IN_A_ROW:
            self.reason = f"{listing(state.changes_since(before), 3)} changes at every call"
            self._warn()

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: %s, so no traced graph can be reused, and 'auto' uses the slower loop. "
                "Keep a number in a buffer or list it in the class's `scheduled`, and report "
                "diagnostics through Outcome.metrics.",
                self.reason,
            )
