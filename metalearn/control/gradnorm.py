"""GradNorm (Chen, Badrinarayanan, Lee and Rabinovich, 2018; arXiv:1711.02257)."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Buffer

from metalearn.core.errors import GradientError, InputError, require_count, require_number
from metalearn.core.gradients import grad

Values: TypeAlias = Tensor | Sequence[Tensor | float] | Mapping[str, Tensor | float]

_FLOOR = 1e-4
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class GradNorm(torch.nn.Module):
    """Weighs several losses so that they train at similar rates.

    Each weighted loss's gradient norm at a shared layer is drawn towards the mean of those norms,
    times (its loss / its initial loss, relative to the others') ** ``alpha``.

    Args:
        n_losses: The number of losses.
        alpha: How hard a loss that lags behind is pushed. 0 just evens out the norms.
        lr: The rate of the weights' own Adam.
        weights: Where the weights start, in proportion. By default they are equal.
        initial_losses: By default, the losses of the first call in training mode.

    Attributes:
        weights: A buffer of positive numbers that sum to ``n_losses``.

    Examples:
        >>> shared, balance = torch.ones(3, requires_grad=True), GradNorm(2)
        >>> balance([shared.sum(), 100 * shared.sum()], shared).backward()
        >>> bool(balance.weights[0] > balance.weights[1])
        True
    """

    def __init__(
        self,
        n_losses: int,
        *,
        alpha: float = 1.5,
        lr: float = 0.025,
        weights: Values | None = None,
        initial_losses: Values | None = None,
    ) -> None:
        super().__init__()
        require_count("n_losses", n_losses, minimum=2)
        require_number("alpha", alpha)
        require_number("lr", lr)
        self.n_losses, self.alpha, self.lr = n_losses, alpha, lr
        self.weights = Buffer(torch.ones(n_losses))
        self.initial_losses = Buffer(torch.zeros(n_losses))  # zero until the first call
        self.moments, self.steps = Buffer(torch.zeros(2, n_losses)), Buffer(torch.tensor(0))
        if weights is not None:
            self._set_weights(self._checked("weight", weights))
        if initial_losses is not None:
            self.initial_losses.copy_(self._checked("initial loss", initial_losses))

    def forward(self, losses: Values, shared: Tensor | Sequence[Tensor]) -> Tensor:
        """The weighted sum, with the weights as they were. In training mode they then take a step.

        Args:
            losses: One scalar for each loss.
            shared: One or more parameters or activations that every loss depends on.
        """
        labelled = self._labelled("loss", losses)
        total = self.weighted_sum(labelled)
        if self.training:
            inputs = [shared] if isinstance(shared, Tensor) else list(shared)
            found = (shared_gradients(label, loss, inputs) for label, loss in labelled.items())
            self.update(labelled, list(map(torch.nn.utils.get_total_norm, found)))
        return total

    def weighted_sum(self, losses: Values) -> Tensor:
        """The sum of the losses with the present weights, which take no step.

        Args:
            losses: One scalar for each loss.
        """
        values = torch.stack(list(self._labelled("loss", losses).values()))
        return (self.weights.to(values, copy=True) * values).sum()

    @torch.no_grad()
    def update(self, loss_values: Values, grad_norms: Values) -> None:
        """Take one step of the weights, where there is no graph to differentiate.

        Args:
            loss_values: The unweighted losses.
            grad_norms: The norms of their unweighted gradients at the shared layer.
        """
        if not self.training:
            return
        is_first = not self.initial_losses.any()
        losses = self._checked("initial loss" if is_first else "loss", loss_values)
        if isinstance(loss_values, Mapping) and isinstance(grad_norms, Mapping):
            grad_norms = {name: grad_norms[name] for name in loss_values}
        norms = self._checked("gradient norm", grad_norms)
        if is_first:
            self.initial_losses.copy_(losses)
        progress = losses / self.initial_losses
        rates = progress / progress.mean() if progress.any() else torch.ones_like(progress)
        weighted = self.weights * norms
        targets = weighted.mean() * rates**self.alpha
        # The derivative of sum |weighted - targets| by the weights, with the targets constant.
        self._set_weights(self.weights - self._adam_step((weighted - targets).sign() * norms))

    def extra_repr(self) -> str:
        return f"weights={[round(weight, 3) for weight in self.weights.tolist()]}"

    def reset(self) -> None:
        """Take the initial losses anew at the next call. The weights stay."""
        self.initial_losses.zero_()

    def _adam_step(self, gradient: Tensor) -> Tensor:
        step = int(self.steps.add_(1))
        mean, square = (
            moment.lerp_(gradient**power, 1 - beta) / (1 - beta**step)
            for moment, power, beta in zip(self.moments, (1, 2), _BETAS, strict=True)
        )
        return self.lr * mean / (square.sqrt() + _EPSILON)

    def _set_weights(self, weights: Tensor) -> None:
        weights = weights.clamp_min(_FLOOR * weights.abs().mean())
        self.weights.copy_(weights * self.n_losses / weights.sum())

    def _labelled(self, role: str, values: Values) -> dict[Any, Tensor]:
        pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
        found = {n: v if isinstance(v, Tensor) else self.weights.new_tensor(v) for n, v in pairs}
        if len(found) != self.n_losses or any(value.numel() != 1 for value in found.values()):
            shapes, n = {label: tuple(value.shape) for label, value in found.items()}, self.n_losses
            raise InputError(f"GradNorm needs a scalar {role} for each of {n}, not {shapes}.")
        return {label: value.reshape(()) for label, value in found.items()}

    def _checked(self, role: str, values: Values) -> Tensor:
        labelled, may_be_zero = self._labelled(role, values), role in ("loss", "gradient norm")
        for label, value in labelled.items():
            if not (value.isfinite() and (value > 0 or (may_be_zero and value == 0))):
                raise InputError(
                    f"GradNorm's {role} {label!r} is {value.item():g}, but must be finite and "
                    f"{'0 or more' if may_be_zero else 'above 0'}. Add a constant to it, or keep "
                    "that loss out of the balance."
                )
        return torch.stack(list(labelled.values())).detach().to(self.weights)


def shared_gradients(label: object, loss: Tensor, shared: list[Tensor]) -> list[Tensor]:
    if not all(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in shared):
        raise GradientError(
            "GradNorm's shared tensor does not require grad: it is frozen, detached, or was "
            "overwritten by a plain tensor. Pass the Parameter that the model uses, or an "
            "activation from capture. For validation, call .eval() on the GradNorm."
        )
    found = grad(loss, shared, retain_graph=True, unused="none") if loss.requires_grad else []
    gradients = [gradient.to_dense() for gradient in found if gradient is not None]
    if not gradients:
        raise GradientError(
            f"The loss {label!r} does not reach GradNorm's shared tensor. Choose one that every "
            "loss depends on, and see that the model's weight was not replaced."
        )
    return gradients
