"""Body only update in the inner loop (Oh, Yoo, Kim and Yun, 2021; arXiv:2008.08882)."""

from collections.abc import Collection

from metalearn.learner.gradient_based import Descent
from metalearn.learner.heads import Head


class BOIL(Descent):
    """MAML in which only the body adapts. The head trains in the outer loop alone."""

    def _choose(self, names: Collection[str]) -> list[str]:
        self._head = Head.of(self.model, "BOIL")
        return [name for name in names if name not in self._head.names()]
