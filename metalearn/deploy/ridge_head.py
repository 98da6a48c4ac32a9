"""A kernel ridge classifier on fixed features, whose settings are chosen by leave-one-out.

Features are centred and scaled to length 1. With c their cosine, the kernel is (1 - q) c + q c^2.
A class's score is its ridge regression, plus multiples of the cosines to its mean and its name.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.targets import Categories

# The candidates for each setting. The first serves if no example can be held out.
_CURVATURES = (0.5, 0.2, 0.85)
_RIDGES = (0.1, 0.03, 0.3, 1.0)
_MEAN_WEIGHTS = (0.4, 0.0, 0.8)
#: A class's name counts as this many examples.
_NAME_COUNT = 2.0
#: Settings are chosen on so many examples at most. A class in that sample keeps up to ``_SHOTS``.
_MOST_TO_CHOOSE_ON, _SHOTS = 800, 20
#: Beyond the first number of rows, the kernel is centred on a subset, so the cost grows linearly.
_MOST_EXACT, _CENTRES = 4000, 2000
#: Up to so many examples, every setting is tried. Losses that differ by less than ``_TIE`` tie.
_MOST_FOR_ALL_SETTINGS, _TIE = 128, 1e-6


class Examples(NamedTuple):
    """A support set's frozen features and labels, to which a ridge head is fitted.

    Attributes:
        names: For texts, the features of each class's name. They are used if that helps.
    """

    features: Tensor
    y: Tensor
    names: Tensor | None = None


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
        regression = _kernel(x @ self.centres.T, self.curvature) @ self.coefficients + self.bias
        return regression + x @ self.weighted_means.T

    def novelty(self, features: Tensor) -> Tensor:
        """One minus the top score, which shrinks for an input farther out than the support set."""
        nearness = (self.radius / (features - self.origin).norm(dim=1)).nan_to_num(1).clamp(max=1)
        return 1 - self(features).amax(1) * nearness


class RidgeFit(NamedTuple):
    """A head, and the target with its calibration.

    Attributes:
        held_out: The examples that were held out in turn: one of each set of near-copies.
        scores: The scores that they got meanwhile.
    """

    head: RidgeHead
    target: Categories
    held_out: Tensor
    scores: Tensor
    uses_names: bool


class _Settings(NamedTuple):
    uses_names: bool = False
    curvature: float = _CURVATURES[0]
    ridge: float = _RIDGES[0]
    mean_weight: float = _MEAN_WEIGHTS[0]
    name_weight: float = 0.0


def fit_ridge_head(examples: Examples, target: Categories, originals: Tensor) -> RidgeFit:
    """Fit a head to the examples, and calibrate it.

    Args:
        originals: For each example, the first among its near-copies, which are held out together.
    """
    target, first = target.for_regression_scores(), originals.unique()
    features, y, names = examples
    if len(held_out := first[target.can_be_held_out(y[first])]):
        chosen = _chosen_settings(examples, target, originals, held_out)
    else:
        chosen = _Settings(names is not None and _describe(names, features, target.members(y)))
    rows = _Rows(examples, target, chosen.uses_names)
    solution, scores = rows.solve(chosen), torch.empty(0, rows.ways)
    if len(held_out):
        scores = _HeldOut(rows, originals, held_out).scores(solution, [chosen])[0].float()
        target = target.calibrated(scores, y[held_out])
    head = rows.head(solution, chosen).to(features.dtype)
    return RidgeFit(head, target, held_out, scores, chosen.uses_names)


def novelty_head(features: Tensor, y: Tensor, target: Categories) -> RidgeHead:
    """A head with fixed settings, so that those of different folds score on one scale."""
    rows = _Rows(Examples(features, y), target, uses_names=False)
    return rows.head(rows.solve(_Settings()), _Settings()).to(features.dtype)


def rank_in_class(labels: Tensor) -> Tensor:
    """For each example, how many earlier ones have its label."""
    ordered, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(ordered, ordered))[order.argsort()]


def _chosen_settings(
    examples: Examples, target: Categories, originals: Tensor, held_out: Tensor
) -> _Settings:
    """Those with the least held-out loss."""
    features, y, names = examples
    if len(y) > _MOST_TO_CHOOSE_ON:
        sample = held_out[_sample(target.strata(y[held_out]))]
        is_used = (members := target.members(y[sample])).any(0)
        features, y = features[sample], target.from_members(members[:, is_used])[1]
        target = replace(target, ways=int(is_used.sum())).for_regression_scores()
        names, originals = None if names is None else names[is_used], torch.arange(len(y))
        held_out = originals

    @cache
    def rows_with(uses_names: bool) -> tuple[_Rows, _HeldOut]:
        rows = _Rows(Examples(features.float(), y, names), target, uses_names)
        return rows, _HeldOut(rows, originals, held_out)

    @cache
    def best_with(point: _Settings) -> tuple[float, _Settings]:
        """The multiples of the cosines need no further solve, so all of them are tried."""
        rows, held = rows_with(point.uses_names)
        multiples = product(_MEAN_WEIGHTS, target.name_weights if point.uses_names else [0.0])
        tried = [point._replace(mean_weight=mean, name_weight=name) for mean, name in multiples]
        scores = held.scores(rows.solve(point), tried)
        losses = target.calibrated_losses(torch.stack(scores), y[held_out])
        return losses.min().item(), tried[int((losses <= losses.min() + _TIE).int().argmax())]

    uses_names = [False] if names is None else [False, True]
    grid = [_Settings(*each) for each in product(uses_names, _CURVATURES, _RIDGES)]
    best = grid[0]
    while True:
        # With many examples the loss is smooth in the settings, so it is enough to walk downhill.
        near = (p for p in grid if len(y) <= _MOST_FOR_ALL_SETTINGS or _are_adjacent(p, best))
        better = next((p for p in near if best_with(p)[0] < best_with(best)[0] - _TIE), None)
        if better is None:
            return best_with(best)[1]
        best = better


def _are_adjacent(one: _Settings, other: _Settings) -> bool:
    """One step apart. Curvature acts much like a ridge, so trading one for the other is a step."""
    axes: tuple[list[float], ...] = [False, True], sorted(_CURVATURES), sorted(_RIDGES)
    steps = [v.index(a) - v.index(b) for v, a, b in zip(axes, one, other, strict=False)]
    return sum(map(abs, steps)) == 1 or steps in ([0, 1, -1], [0, -1, 1])


def _sample(strata: Tensor) -> Tensor:
    """The first examples of the classes that come first, whatever the classes' numbers are."""
    rows, ranks = torch.arange(len(strata)), rank_in_class(strata)
    starts = rows.new_zeros(int(strata.max()) + 1).scatter(0, strata[ranks == 0], rows[ranks == 0])
    rows = rows[ranks < max(_MOST_TO_CHOOSE_ON // int((ranks == 0).sum()), _SHOTS)]
    return rows[starts[strata[rows]].argsort(stable=True)[:_MOST_TO_CHOOSE_ON]]


class _Solution(NamedTuple):
    """A ridge regression with a bias, which has no penalty.

    With one, centring would let a held-out example show in the others.

    Attributes:
        remainder: From sets of rows (sets, size) to their blocks of 1 - H, where H is the matrix
            that takes the targets to the fitted values.
    """

    centres: Tensor
    coefficients: Tensor
    bias: Tensor
    residuals: Tensor
    remainder: Callable[[Tensor], Tensor]


class _Rows:
    """The examples, and after them any names, centred and scaled to length 1."""

    def __init__(self, examples: Examples, target: Categories, uses_names: bool) -> None:
        features, y, names = examples if uses_names else examples._replace(names=None)
        # Whitening the centres needs float64. The exact system is well conditioned by its ridge.
        is_exact = len(y) + (0 if names is None else len(names)) <= _MOST_EXACT
        features = features if is_exact else features.double()
        members, self.weights = target.members(y).to(features), features.new_ones(len(y), 1)
        self.ways, self._ranks = members.shape[1], rank_in_class(target.strata(y))
        may_stray = target.can_be_held_out(y)
        self.names = features.new_zeros(self.ways, features.shape[1])
        if names is not None:
            self.names = F.normalize(names - names.mean(0)).to(features)
            features = torch.cat([features, names.to(features)])
            members = torch.cat([members, torch.eye(self.ways).to(members)])
            self.weights = F.pad(self.weights, (0, 0, 0, self.ways), value=_NAME_COUNT)
            may_stray = members @ members.sum(0) > 1
        usual = _without_stray(features, may_stray)
        self._origin = origin = usual.double().mean(0).to(usual)
        self._radius, self.x = (usual - origin).norm(dim=1).max(), F.normalize(features - origin)
        self.counts, self.targets = self.weights * members, members - 1 / self.ways
        self.sums, self._cosines = self.counts.T @ self.x, self.x @ self.x.T if is_exact else None

    def head(self, solution: _Solution, settings: _Settings) -> RidgeHead:
        return RidgeHead(
            origin=self._origin,
            radius=self._radius,
            centres=solution.centres,
            curvature=self.x.new_tensor(settings.curvature),
            coefficients=solution.coefficients,
            bias=solution.bias,
            weighted_means=settings.mean_weight * F.normalize(self.sums)
            + settings.name_weight * self.names,
        )

    def solve(self, settings: _Settings) -> _Solution:
        if self._cosines is None:
            return self._solve_on_centres(settings.curvature, settings.ridge)
        system = _kernel(self._cosines, settings.curvature)
        system.diagonal().add_((penalties := settings.ridge / self.weights)[:, 0])
        root = torch.linalg.cholesky(system)
        solved = torch.cholesky_solve(F.pad(self.targets, (0, 1), value=1.0), root)
        # The bias makes the coefficients add up to 0.
        sums, inverse = solved[:, -1], torch.cholesky_inverse(root)
        inverse.addr_(sums, sums / sums.sum(), alpha=-1)
        bias = solved[:, :-1].sum(0) / sums.sum()
        coefficients = solved[:, :-1] - sums.outer(bias)

        def remainder(sets: Tensor) -> Tensor:
            return penalties[sets] * inverse[sets.unsqueeze(2), sets.unsqueeze(1)]

        return _Solution(self.x, coefficients, bias, penalties * coefficients, remainder)

    def _solve_on_centres(self, curvature: float, ridge: float) -> _Solution:
        """Nyström's approximation, as a linear regression on whitened columns of the kernel."""
        centres, weights = self.x[self._ranks.argsort(stable=True)[:_CENTRES]], self.weights
        eye, shares = torch.eye(len(centres)).to(centres), weights / weights.sum()
        columns = _kernel(self.x @ centres.T, curvature)
        column_mean, target_mean = (shares * columns).sum(0), (shares * self.targets).sum(0)
        root = torch.linalg.cholesky(_kernel(centres @ centres.T, curvature) + 1e-7 * eye).T
        mapped = torch.linalg.solve_triangular(root, columns - column_mean, upper=True, left=False)
        upper = torch.linalg.cholesky(mapped.T @ (weights * mapped) + ridge * eye).T
        mapped = torch.linalg.solve_triangular(upper, mapped, upper=True, left=False)
        solution = mapped.T @ (weights * self.targets)
        coefficients = torch.linalg.solve_triangular(upper @ root, solution, upper=True)

        def remainder(sets: Tensor) -> Tensor:
            hat = (mapped[sets] @ mapped[sets].mT + 1 / weights.sum()) * weights[sets].mT
            return torch.eye(sets.shape[1]) - hat

        residuals = self.targets - mapped @ solution - target_mean
        bias = target_mean - column_mean @ coefficients
        return _Solution(centres, coefficients, bias, residuals, remainder)


class _HeldOut:
    """The scores of examples by a head that lacks them and their near-copies, in closed form."""

    def __init__(self, rows: _Rows, originals: Tensor, held_out: Tensor) -> None:
        order, sizes = originals.argsort(stable=True), originals.bincount()
        starts, sizes = (sizes.cumsum(0) - sizes)[held_out], sizes[held_out]
        # For each size of a set of near-copies, a matrix whose first column has their originals.
        self._sets = [order[starts[sizes == n, None] + torch.arange(n)] for n in sizes.unique()]
        self._rows, self._places = rows, torch.cat([s[:, 0] for s in self._sets]).argsort()
        self._to_means = torch.cat(list(map(self._cosines_to_means, self._sets)))[self._places]
        self._to_names = rows.x[held_out] @ rows.names.T

    def scores(self, solution: _Solution, candidates: list[_Settings]) -> list[Tensor]:
        """One matrix for each of the candidates, which all have this solution."""

        def regression(sets: Tensor) -> Tensor:
            blocks = solution.remainder(sets)
            row = 1 / blocks if sets.shape[1] == 1 else blocks.inverse()[:, :1]
            return self._rows.targets[sets[:, 0]] - (row.mT * solution.residuals[sets]).sum(1)

        shared = torch.cat(list(map(regression, self._sets)))[self._places]
        means, names = self._to_means, self._to_names
        return [shared + c.mean_weight * means + c.name_weight * names for c in candidates]

    def _cosines_to_means(self, sets: Tensor) -> Tensor:
        x, counts, sums = self._rows.x[sets], self._rows.counts[sets], self._rows.sums
        with_sums, with_own = x @ sums.T, x @ x.mT @ counts
        squares = sums.square().sum(1) + (counts * (with_own - 2 * with_sums)).sum(1)
        cosines = (with_sums - with_own)[:, 0] / squares.clamp(min=1e-12).sqrt()
        return cosines.where(squares > 1e-4, 0)  # no other example is left in that class


def _without_stray(features: Tensor, may_stray: Tensor) -> Tensor:
    """Leave out one example that is so far from all others that it would set their centre."""
    far = (features - features.mean(0)).norm(dim=1).argmax()
    if len(others := features[torch.arange(len(features)) != far]) <= 3 or not may_stray[far]:
        return features
    distances = (features - others.mean(0)).norm(dim=1).topk(2).values
    return others if distances[0] > 2 * distances[1] else features


def _kernel(cosines: Tensor, curvature: Tensor | float) -> Tensor:
    return (curvature * cosines).add_(1 - curvature).mul_(cosines)


def _describe(names: Tensor, features: Tensor, is_own: Tensor) -> bool:
    """Whether examples are clearly nearer to their own class's name than to the other names."""
    cosines = F.normalize(features) @ F.normalize(names).T
    return bool(cosines[is_own].mean() > cosines[~is_own].mean() + 2 * cosines[~is_own].std())
