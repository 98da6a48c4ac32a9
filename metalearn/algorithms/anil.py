"""Almost no inner loop (Raghu, Raghu, Bengio and Vinyals, 2020; arXiv:1909.09157)."""

from collections.abc import Collection

from metalearn.learner.gradient_based import Descent
from metalearn.learner.heads import Head


class ANIL(Descent):
    """MAML in which only the head adapts. The body trains in the outer loop alone."""

    def _choose(self, names: Collection[str]) -> list[str]:
        self._head = Head.of(self.model, "ANIL")
        return [name for name in names if name in self._head.names()]
