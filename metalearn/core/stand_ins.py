"""Stand-ins for fused kernels whose higher derivatives are missing or wrong."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from metalearn.core.approximations import held_constant, is_collecting
from metalearn.core.errors import InputError
from metalearn.core.modes import SharedSwitch, TorchFunction, attributes_set
from metalearn.core.scope import current_scope
from metalearn.core.wording import setting

StandIns: TypeAlias = dict[TorchFunction, TorchFunction]
#: A weight, a bias or a statistic, which a layer may lack.
Part: TypeAlias = Tensor | None


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardized(x: Tensor, dims: list[int], eps: float) -> Tensor:
    x = at_least_float32(x)
    centred = x - x.mean(dims, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)


def affine(x: Tensor, weight: Part, bias: Part) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(values: Part, x: Tensor) -> Any:
    return values if values is None or x.ndim == 2 else values.view(-1, *[1] * (x.ndim - 2))


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Part = None, bias: Part = None, eps: float = 1e-5
) -> Tensor:
    dims = list(range(-len(shape), 0))
    if x.shape[dims[0] :] != tuple(shape):
        return F.layer_norm(x, shape, weight, bias, eps)  # for torch's own error
    return affine(_standardized(x, dims, eps), weight, bias).to(x.dtype)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Part = None, eps: float | None = None
) -> Tensor:
    x = at_least_float32(input)
    power = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    scaled = x * torch.rsqrt(power + (torch.finfo(x.dtype).eps if eps is None else eps))
    return affine(scaled, weight, None).to(input.dtype)


def _group_norm(
    input: Tensor, num_groups: int, weight: Part = None, bias: Part = None, eps: float = 1e-5
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    x = _standardized(groups, list(range(2, groups.ndim)), eps).flatten(1, 2)
    return affine(x, _by_channel(weight, x), _by_channel(bias, x)).to(input.dtype)


def _instance_norm(
    input: Tensor,
    running_mean: Part = None,
    running_var: Part = None,
    weight: Part = None,
    bias: Part = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if running_mean is not None and running_var is not None:
        if not use_input_stats:
            return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        values = input.detach().flatten(2)
        running_mean.lerp_(values.mean((0, 2)).to(running_mean.dtype), momentum)
        running_var.lerp_(values.var(2).mean(0).to(running_var.dtype), momentum)
    return _group_norm(input, input.shape[1], weight, bias, eps)


def batch_norm(
    input: Tensor,
    running_mean: Part,
    running_var: Part,
    weight: Part = None,
    bias: Part = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training or running_mean is None or running_var is None:
        if training and running_mean is None and input.numel() == input.shape[1]:
            raise InputError(
                "Batch norm cannot take statistics from a single example. To predict one input use "
                f"{setting('model.norm', 'support')}; to adapt on one use "
                f"{setting('model.norm', 'running')} or a layer norm."
            )
        mean, var = (None if s is None else s.detach() for s in (running_mean, running_var))
        return F.batch_norm(input, mean, var, weight, bias, training, momentum, eps)
    # Support statistics require grad, which the fused kernel refuses.
    scale = affine(torch.rsqrt(running_var + eps), weight, None)
    x, scale = input - _by_channel(running_mean, input), _by_channel(scale, input)
    return (x * scale if bias is None else _by_channel(bias, x).addcmul(x, scale)).to(input.dtype)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _normalize(input: Tensor, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    result = F.normalize(input, *args, **kwargs)
    # Only spectral norm's power iteration passes out, and its vectors count as constants.
    return result if out is None else out.copy_(held_constant("spectral norm's vectors", result))


def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """A sparse gradient has no derivative, so only ordinary training keeps it."""
    scope = current_scope()
    if scope.task is not None or scope.running or not weight.is_leaf:
        options["sparse"] = False
    rows = F.embedding(input, weight, **options)
    if (padding := options.get("padding_idx")) is None or not is_collecting():
        return rows
    # The padding row gets no gradient, so finite differences must not move it either.
    shift = held_constant("padding_idx", weight[padding]) - weight[padding].detach()
    return rows + (input == padding % len(weight)).unsqueeze(-1) * shift


def _embedding_bag(input: Tensor, weight: Tensor, offsets: Part = None, **options: Any) -> Tensor:
    """Torch passes every option by name. Those that are not removed here are an embedding's too."""
    mode, shares = options.pop("mode"), options.pop("per_sample_weights")
    has_end = options.pop("include_last_offset")
    ids = input.flatten()
    places = torch.arange(len(ids), device=ids.device)
    if input.ndim == 2 or offsets is None:
        count, bags = len(input), places // input.shape[1]
    else:
        count = len(offsets) - has_end
        bags = torch.searchsorted(offsets.contiguous(), places, right=True) - 1
    if (padding := options.get("padding_idx")) is not None:
        bags = bags.masked_fill(ids == padding % len(weight), count)  # a spare bag, dropped below
    rows = _embedding(ids, weight, **options)
    if shares is not None:
        rows = rows * shares.reshape(-1, 1)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    if mode == "max":
        index = bags.unsqueeze(1).expand_as(rows)
        return empty.scatter_reduce(0, index, rows, "amax", include_self=False)[:count]
    sums = empty.index_add(0, bags, rows)[:count]
    if mode == "sum":
        return sums
    sizes = empty[:, 0].index_add(0, bags, torch.ones_like(rows[:, 0]))[:count]
    return sums / sizes.clamp(min=1).unsqueeze(1)


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def _adaptive_avg_pool2d(input: Tensor, output_size: int | tuple[int, int]) -> Tensor:
    """Torch's global pooling of a channels-last input sets strides, which cannot be traced."""
    if output_size in (1, (1, 1), [1, 1]):
        return input.mean((-2, -1), keepdim=True)
    return F.adaptive_avg_pool2d(input, output_size)


def _max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apple's kernel has no second derivative."""
    if not input.is_mps or kwargs.get("return_indices"):
        return F.max_pool2d(input, *args, **kwargs)
    _, places = F.max_pool2d(input.detach(), *args, **kwargs | {"return_indices": True})
    return input.flatten(-2).gather(-1, places.flatten(-2)).view_as(places)


def _set_requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    """A fast weight is no leaf, so it cannot be frozen, which peft does to turn an adapter off."""
    return tensor.requires_grad_(requires_grad) if tensor.is_leaf else tensor


def _switched(switch: SharedSwitch, /, *functions: TorchFunction) -> StandIns:
    """Stand-ins that call torch's own functions while a switch turns their fused kernels off."""

    def run(function: TorchFunction, /, *args: object, **kwargs: object) -> object:
        with switch:
            return function(*args, **kwargs)

    return {function: partial(run, function) for function in functions}


_NO_DNN = (torch.backends.cudnn, "enabled", False), (torch.backends.mkldnn, "enabled", False)
_UNFUSED_RECURRENCE = SharedSwitch(partial(attributes_set, *_NO_DNN))
_UNFUSED_ATTENTION = SharedSwitch(partial(sdpa_kernel, SDPBackend.MATH))

STAND_INS: StandIns = {
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
    F.batch_norm: batch_norm,
    F.normalize: _normalize,
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    F.hardsigmoid: _hardsigmoid,
    F.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    F.max_pool2d: _max_pool2d,
    torch._weight_norm: _weight_norm,
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    **_switched(_UNFUSED_ATTENTION, F.scaled_dot_product_attention, F.multi_head_attention_forward),
    **_switched(_UNFUSED_RECURRENCE, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
}
