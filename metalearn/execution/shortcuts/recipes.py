"""Notes on how a layer's output was made, so that the next layer can take a shorter way.

What the shorter way leaves unused is dropped from the graph afterwards.
"""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor


@dataclass(frozen=True)
class Biased:
    """``rows + bias``, where ``rows`` is (N * positions, C)."""

    rows: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Scaled:
    """``rows * scale + shift``, and then perhaps a ReLU."""

    rows: Tensor
    scale: Tensor
    shift: Tensor
    is_rectified: bool = False


Recipe = TypeVar("Recipe", Biased, Scaled)


def noting(output: Tensor, recipe: Biased | Scaled) -> Tensor:
    vars(output)["_recipe"] = recipe, output._version
    return output


def recipe_of(tensor: Tensor, kind: type[Recipe]) -> Recipe | None:
    """``None`` also if the tensor was changed in place since."""
    recipe, version = vars(tensor).get("_recipe", (None, None))
    return recipe if isinstance(recipe, kind) and version == tensor._version else None


def may_be_bypassed(tensor: Tensor) -> bool:
    return "_recipe" in vars(tensor)
