"""A kernel ridge classifier on fixed features, whose settings are chosen by leave-one-out.

Features are centred and scaled to length 1. With c their cosine, the kernel is (1 - q) c + q c^2.
A class's score is its ridge regression, plus a multiple of the cosine to the class's mean.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.targets.classes import fit_temperature

# The candidates for each setting. The first serves if no example can be held out.
_CURVATURES = (0.5, 0.2, 0.85)
_RIDGES = (0.1, 0.03, 0.3, 1.0)
_MEAN_WEIGHTS = (0.4, 0.0, 0.8)
_USUAL_TEMPERATURE = 0.12
#: A class's name counts as this many examples.
_NAME_WEIGHT = 2.0
#: Beyond this many examples, the kernel is centred on a subset, so that the cost grows linearly.
_MOST_CENTRES = 2000


class RidgeHead(torch.nn.Module):
    """From features to class scores. Its arguments are the entries of its ``state_dict``."""

    origin: Tensor
    radius: Tensor
    centres: Tensor
    curvature: Tensor
    coefficients: Tensor
    weighted_means: Tensor
    bias: Tensor

    def __init__(self, **state: Tensor) -> None:
        super().__init__()
        for name, tensor in state.items():
            self.register_buffer(name, tensor.contiguous())

    def forward(self, features: Tensor) -> Tensor:
        x = F.normalize(features.to(self.origin.dtype) - self.origin)
        regression = _kernel(x, self.centres, self.curvature) @ self.coefficients + self.bias
        return regression + x @ self.weighted_means.T

    def novelty(self, features: Tensor) -> Tensor:
        """One minus the top score, which shrinks for an input farther out than the support set."""
        nearness = (self.radius / (features - self.origin).norm(dim=1)).nan_to_num(1).clamp(max=1)
        return 1 - self(features).amax(1) * nearness


@dataclass(frozen=True)
class RidgeFit:
    """``held_out`` has the leave-one-out scores of distinct examples whose class has another."""

    head: RidgeHead
    temperature: float
    held_out: Tensor
    uses_names: bool


def fit_ridge_head(
    features: Tensor,
    labels: Tensor,
    ways: int,
    names: Tensor | None = None,
    distinct: Tensor | slice = slice(None),
) -> RidgeFit:
    """Fit a head to all the examples, with settings that the ``distinct`` ones choose.

    ``names`` has the features of each class's name. They are used if that helps.
    """
    x, y = features[distinct].double(), labels[distinct]
    is_held, best = can_be_held_out(y), None
    if is_held.any():
        for used in [None] if names is None else [None, names]:
            for number, (_, left_out) in enumerate(_candidates(x, y, ways, used)):
                held_out = left_out[: len(y)][is_held].float()
                temperature, loss = fit_temperature(held_out, y[is_held])
                if best is None or loss < best[0]:
                    best = loss, number, used, temperature, held_out
    if best is None:
        helps = names is not None and _describe_examples(names, features, labels)
        best = 0.0, 0, names if helps else None, _USUAL_TEMPERATURE, torch.empty(0, ways)
    _, number, used, temperature, held_out = best
    state, _ = next(islice(_candidates(features.double(), labels, ways, used), number, None))
    return RidgeFit(RidgeHead(**state).to(features.dtype), temperature, held_out, used is not None)


def novelty_head(features: Tensor, labels: Tensor, ways: int) -> RidgeHead:
    """A head with fixed settings, so that those of different folds score on one scale."""
    state, _ = next(_candidates(features.double(), labels, ways, None))
    return RidgeHead(**state).to(features.dtype)


def rank_in_class(labels: Tensor) -> Tensor:
    """For each example, how many earlier ones have its label."""
    ordered, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(ordered, ordered))[order.argsort()]


def can_be_held_out(labels: Tensor) -> Tensor:
    """For each example, whether its class has another."""
    return labels.bincount()[labels] > 1


def _without_stray(features: Tensor, labels: Tensor) -> Tensor:
    """Leave out one example that is so far from all others that it would set their centre."""
    far = (features - features.mean(0)).norm(dim=1).argmax()
    others = features[torch.arange(len(features)) != far]
    distances = (features - others.mean(0)).norm(dim=1).topk(2).values
    is_stray = len(others) > 3 and distances[0] > 2 * distances[1] and can_be_held_out(labels)[far]
    return others if is_stray else features


def _candidates(
    features: Tensor, labels: Tensor, ways: int, names: Tensor | None
) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    """For each choice of settings, a head's state and every example's leave-one-out scores."""
    weights = features.new_ones(len(labels), 1)
    if names is not None:
        features, labels = torch.cat([features, names]), torch.cat([labels, torch.arange(ways)])
        weights = F.pad(weights, (0, 0, 0, ways), value=_NAME_WEIGHT)
    usual, members = _without_stray(features, labels), F.one_hot(labels, ways).double()
    origin = usual.mean(0)
    x = F.normalize(features - origin)
    sums = members.T @ (weights * x)
    means = F.normalize(sums)
    own_mean = (x * F.normalize(sums[labels] - weights * x)).sum(1, keepdim=True)
    left_out_cosines = (x @ means.T).scatter(1, labels.unsqueeze(1), own_mean)
    centres = x[rank_in_class(labels).argsort(stable=True)[:_MOST_CENTRES]]
    shared = {"origin": origin, "radius": (usual - origin).norm(dim=1).max(), "centres": centres}
    for curvature in map(x.new_tensor, _CURVATURES):
        solutions = _ridge_solutions(x, centres, curvature, members - 1 / ways, weights)
        for (coefficients, bias, left_out), share in product(solutions, _MEAN_WEIGHTS):
            own = {"curvature": curvature, "coefficients": coefficients, "bias": bias}
            state = shared | own | {"weighted_means": share * means}
            yield state, left_out + share * left_out_cosines


def _ridge_solutions(
    x: Tensor, centres: Tensor, curvature: Tensor, targets: Tensor, weights: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each ridge, the coefficients, the bias and the leave-one-out predictions.

    The bias has no penalty. Otherwise centring would let a left-out example show in the others.
    """
    jitter = 1e-7 * torch.eye(len(centres), dtype=x.dtype)
    root = torch.linalg.cholesky(_kernel(centres, centres, curvature) + jitter).T
    mapped = torch.linalg.solve_triangular(
        root, _kernel(x, centres, curvature), upper=True, left=False
    )
    shares = weights / weights.sum()
    mapped_mean, target_mean = (shares * mapped).sum(0), (shares * targets).sum(0)
    mapped -= mapped_mean
    variances, axes = torch.linalg.eigh(mapped.T @ (weights * mapped))
    mapped = mapped @ axes
    correlations, squares = mapped.T @ (weights * targets), mapped.square()
    for ridge in _RIDGES:
        inverse = 1 / (variances + ridge).unsqueeze(1)
        leverage = weights * (squares @ inverse) + shares
        fitted = mapped @ (inverse * correlations) + target_mean
        solution = axes @ (inverse * correlations)
        yield (
            torch.linalg.solve_triangular(root, solution, upper=True),
            target_mean - mapped_mean @ solution,
            (fitted - leverage * targets) / (1 - leverage),
        )


def _kernel(a: Tensor, b: Tensor, curvature: Tensor) -> Tensor:
    cosines = a @ b.T
    return cosines * (1 - curvature + curvature * cosines)


def _describe_examples(names: Tensor, features: Tensor, labels: Tensor) -> bool:
    """Whether examples are clearly nearer to their own class's name than to the other names."""
    cosines = F.normalize(features) @ F.normalize(names).T
    is_own = F.one_hot(labels, len(names)).bool()
    return bool(cosines[is_own].mean() > cosines[~is_own].mean() + 2 * cosines[~is_own].std())
