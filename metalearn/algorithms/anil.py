"""Almost no inner loop (Raghu, Raghu, Bengio and Vinyals, 2020; arXiv:1909.09157)."""

from metalearn import GradientBased


class ANIL(GradientBased):
    """MAML in which only the head adapts. The body trains in the outer loop alone."""

    def choose_adapting(self, names: list[str]) -> list[str]:
        head = self.find_head().names()
        return [name for name in names if name in head]
