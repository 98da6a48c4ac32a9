"""Watching a user's loss as it runs, for the ways in which it can be wrong without an error."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from metalearn.core.errors import InputError
from metalearn.core.targets import LossCall
from metalearn.core.trees import tensors_in

_ELEMENTWISE_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_ARITHMETIC = frozenset({"sub", "subtract", "__sub__", "__rsub__", "add", "mul", "div"})


class LossWatcher(TorchFunctionMode):
    """Stops (n, 1) predictions from meeting (n,) targets, and notes what the loss reads.

    Attributes:
        read: The ``id`` of each ``Parameter`` that the loss computed with.
        own_classes: If set, maps a classification's scores and labels to its number of classes.
        classifications: The calls of torch's classification losses.
    """

    def __init__(self, targets: Any) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.own_classes: Callable[[Tensor, Tensor], int] | None = None
        self.classifications: list[LossCall] = []
        self._target_shapes = {target.shape for target in tensors_in(targets)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ELEMENTWISE_LOSSES or name in _ARITHMETIC:
            operands = [arg for arg in args[:2] if isinstance(arg, Tensor) and arg.ndim]
            if len(operands) == 2 and operands[0].shape != operands[1].shape:
                self._check(name, *sorted(operands, key=lambda operand: not operand.requires_grad))
        elif func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            if (
                self.own_classes
                and args[0].ndim == 2
                and (ways := self.own_classes(*args)) < args[0].shape[1]
            ):
                scores = args[0][:, :ways]
                args = scores.log_softmax(1) if func is F.nll_loss else scores, args[1]
                kwargs["weight"] = None if kwargs["weight"] is None else kwargs["weight"][:ways]
            # Torch hands these on with two positional arguments, and the rest by name.
            how = kwargs["ignore_index"], kwargs["reduction"] != "none"
            self.classifications.append(LossCall(args[0], args[1], *how))
        result = func(*args, **kwargs)
        # torch.compile cannot trace what follows, and would then confuse one func with another.
        if torch.compiler.is_dynamo_compiling():
            return result
        # Reading a parameter's shape, dtype or device is harmless.
        if isinstance(result, Tensor) and not name.endswith("_like"):
            self.read.update(id(t) for t in tensors_in((args, kwargs)) if isinstance(t, Parameter))
        return result

    def _check(self, name: str, prediction: Tensor, target: Tensor) -> None:
        is_outer_product = (
            prediction.requires_grad
            and not target.requires_grad
            and target.shape in self._target_shapes
            and target.numel() > 1
            and ((*prediction.shape, 1) == target.shape or prediction.shape == (*target.shape, 1))
        )
        if is_outer_product or name in _ELEMENTWISE_LOSSES:
            raise InputError(
                f"Predictions of shape {tuple(prediction.shape)} meet targets of shape "
                f"{tuple(target.shape)} in the loss, and would be broadcast. Give both the same "
                "shape, for example with unsqueeze(-1)."
            )
