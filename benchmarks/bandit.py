"""RL²'s return on Bernoulli bandits, beside those of the Gittins index and the best policy."""

from collections.abc import Callable
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np

import metalearn as ml
from benchmarks.figures import keep, metalearn

ARMS, PULLS, TEST_TASKS = 5, 10, 20_000
#: The two parameters of an arm's Beta posterior.
Arm = tuple[int, int]


def exact_return(
    index: Callable[[Arm], float] | None, arms: int = ARMS, pulls: int = PULLS
) -> float:
    """For the policy that pulls the arm of the highest index, or for the best of all policies."""

    @cache
    def value(beliefs: tuple[Arm, ...], left: int) -> float:
        def after_pulling(arm: Arm) -> float:
            (a, b), others = arm, list(beliefs)
            others.remove(arm)
            won, lost = (tuple(sorted([*others, new])) for new in ((a + 1, b), (a, b + 1)))
            return (a * (1 + value(won, left - 1)) + b * value(lost, left - 1)) / (a + b)

        choices = set(beliefs) if index is None else [max(beliefs, key=index)]
        return max(map(after_pulling, choices)) if left else 0.0

    return value(((1, 1),) * arms, pulls)


def gittins_index(discount: float, depth: int = 100) -> Callable[[Arm], float]:
    """The least sure payment for each pull that is worth as much as playing an arm."""
    payments = np.linspace(0, 1, 1001)

    @cache
    def index(arm: Arm) -> float:
        retiring, values = payments / (1 - discount), np.zeros((depth + 1, len(payments)))
        for pulls in reversed(range(depth)):
            chance = ((arm[0] + np.arange(pulls + 1)) / (sum(arm) + pulls))[:, None]
            playing = chance * (1 + discount * values[1:]) + (1 - chance) * discount * values[:-1]
            values = np.maximum(playing, retiring)
        return payments[np.argmax(retiring >= playing[0])]

    return index


def return_of_rl2(seed: int) -> str:
    with TemporaryDirectory() as folder:
        recipe = "experiment=bandit", "algorithm=rl2", "trainer.compare=false"
        metalearn("train", *recipe, f"{seed=}", f"run_dir={folder}/run")
        rl2 = ml.load(f"{folder}/run")
    assert isinstance(rl2, ml.rl.RL2)
    rl2.eval_rollouts = 2
    found = ml.evaluate(rl2, ml.rl.Bandit(arms=ARMS), count=TEST_TASKS).metrics["return"]
    return f"{found.mean:.2f} ± {found.ci95:.2f}"


def main() -> None:
    indices = {
        "The arm with the highest posterior mean": lambda arm: arm[0] / sum(arm),
        "The Gittins index, with the discount 0.7": gittins_index(0.7),
        "The best possible policy": None,
    }
    returns = {f"`algorithm=rl2 {seed=}`": return_of_rl2(seed) for seed in range(3)}
    returns |= {name: f"{exact_return(index):.3f}" for name, index in indices.items()}
    keep("bandit", "bandit", [{"Policy": name, "Return": each} for name, each in returns.items()])


if __name__ == "__main__":
    main()
