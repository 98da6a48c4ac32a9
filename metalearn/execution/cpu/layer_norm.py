"""Layer norm whose second derivative takes a third of the operators that autograd would derive."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.stand_ins import STAND_INS, affine

aten = torch.ops.aten


class _Standardize(torch.autograd.Function):
    """Rows with mean 0 and variance 1, and the factor that scaled each of them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        centred = rows - rows.mean(1, keepdim=True)
        factor = torch.rsqrt((centred * centred).mean(1, keepdim=True) + eps)
        standard = centred * factor
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(standard, factor, centred)
        return standard, factor

    @staticmethod
    def backward(ctx: Any, by_standard: Tensor | None, by_factor: Tensor | None) -> object:
        standard, factor, _ = saved = ctx.saved_tensors
        by_rows = None if by_standard is None else _Project.apply(by_standard, *saved)
        if by_factor is None:
            return by_rows, None
        along = standard * (by_factor * factor * factor / -standard.shape[1])
        return along if by_rows is None else by_rows + along, None


class _Project(torch.autograd.Function):
    """``factor * (g - mean(g) - standard * mean(g * standard))``, which is symmetric in ``g``.

    ``centred`` is ``standard / factor``. Only torch's fused kernel reads it.
    """

    @staticmethod
    def forward(ctx: Any, g: Tensor, standard: Tensor, factor: Tensor, centred: Tensor) -> Tensor:
        statistics, mask = (torch.zeros_like(factor), factor), [True, False, False]
        found = aten.native_layer_norm_backward(
            g, centred, g.shape[1:], *statistics, None, None, mask
        )
        ctx.save_for_backward(g, found[0], standard, factor, centred)
        return found[0]

    @staticmethod
    def backward(ctx: Any, u: Tensor) -> tuple[Tensor | None, ...]:
        g, projected, standard, factor, centred = ctx.saved_tensors
        of_g, of_u = ((v * standard).mean(1, keepdim=True) * -factor for v in (g, u))
        by_factor = (u * projected).sum(1, keepdim=True) / factor
        return _Project.apply(u, standard, factor, centred), u * of_g + g * of_u, by_factor, None


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    is_plain = input.dtype in (torch.float32, torch.float64) and input.numel() > 0
    if not is_plain or tuple(normalized_shape) != input.shape[-1:]:
        return STAND_INS[F.layer_norm](input, normalized_shape, weight, bias, eps)
    standard, _ = _Standardize.apply(input.reshape(-1, input.shape[-1]), eps)
    # A copy, since torch's layer returns no view. It is dropped from the graph.
    return affine(standard, weight, bias).to(input.dtype).reshape(input.shape).clone()
