"""Body only update in the inner loop (Oh, Yoo, Kim and Yun, 2021; arXiv:2008.08882)."""

from metalearn import GradientBased


class BOIL(GradientBased):
    """MAML in which only the body adapts. The head trains in the outer loop alone."""

    def choose_adapting(self, names: list[str]) -> list[str]:
        head = self.find_head().names()
        return [name for name in names if name not in head]
