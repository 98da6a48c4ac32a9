"""A model as a body, which gives features, and a linear head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError, require_count, require_flag, require_number
from metalearn.core.weights import Weights
from metalearn.nn.weight_checks import head_paths, linear_layers

_ABSENT_MARGIN = 20.0


@dataclass(frozen=True)
class Head:
    path: str
    layer: Any

    @staticmethod
    def of(model: torch.nn.Module, method: str, *, with_bias: bool = False) -> "Head":
        paths = head_paths(model)
        if not paths:
            raise InputError(f"{method} needs a model that ends in a Linear head. Add one.")
        head = Head(paths[0], model.get_submodule(paths[0]))
        own = dict(model.named_parameters())
        if any(name not in own for name in head.names()):
            raise InputError(
                f"{method} needs a head of its own, but {head.path!r} is tied. Untie it."
            )
        if with_bias and list(dict(head.layer.named_parameters())) != ["weight", "bias"]:
            raise InputError(
                f"{method} sets the head's weight and bias. Make {head.path!r} a plain Linear "
                "with bias=True."
            )
        return head

    @contextmanager
    def verified(self, model: torch.nn.Module) -> Iterator[None]:
        """Refuse a head that was guessed, if another linear layer runs after it."""
        has_run: list[bool] = []

        def before(path: str, layer: torch.nn.Module, args: Any) -> None:
            if path == self.path:
                has_run.append(True)
            elif has_run:
                raise InputError(
                    f"{self.path!r} was taken for the model's head, but {path!r} runs after it. "
                    "Set model.head_name to the name of the output layer."
                )

        with ExitStack() as hooks:
            if getattr(model, "head_name", None) is None:
                hooks.enter_context(model.register_forward_pre_hook(lambda *_: has_run.clear()))
                for path, layer in linear_layers(model).items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(before, path)))
            yield

    def names(self) -> list[str]:
        return [name for name, _ in self.layer.named_parameters(prefix=self.path)]

    def weights(self, weight: Tensor, bias: Tensor) -> Weights:
        values = (value.to(self.layer.weight.dtype) for value in (weight, bias))
        return dict(zip(self.names(), values, strict=False))

    def zeros(self, rows: int) -> Weights:
        new = self.layer.weight.new_zeros
        return self.weights(new(rows, self.layer.in_features), new(rows))

    def features(self, model_pass: Callable[[], object]) -> Tensor:
        """What the head is given in ``model_pass``, in float32 or better."""
        seen: list[Tensor] = []
        with self.layer.register_forward_pre_hook(lambda layer, args: seen.append(args[0])):
            model_pass()
        if len(seen) != 1 or seen[0].ndim != 2:
            raise InputError(
                f"The head {self.path!r} must be called once, on features of shape (examples, "
                f"width), but got {[tuple(features.shape) for features in seen]}. Pool before it."
            )
        return seen[0].to(torch.promote_types(seen[0].dtype, torch.float32))


class Scale(torch.nn.Module):
    """A positive factor, fixed or learnt."""

    def __init__(self, scale: float, learn_scale: bool, like: Tensor) -> None:
        super().__init__()
        require_number("scale", scale, positive=True)
        require_flag("learn_scale", learn_scale)
        self.start = scale
        self.log_factor = torch.nn.Parameter(like.new_zeros(())) if learn_scale else None

    def forward(self) -> float | Tensor:
        return self.start if self.log_factor is None else self.start * self.log_factor.exp()


def has_classes(y: Any) -> bool:
    return isinstance(y, Tensor) and not y.is_floating_point()


def class_count(y: Any, ways: int | None, method: str) -> int:
    if not has_classes(y) or y.ndim != 1:
        raise InputError(
            f"{method} averages the examples of each class, so it needs one integer label for each "
            "example and cannot do regression. Use MAML, ANIL or R2D2."
        )
    ways = int(y.max()) + 1 if ways is None else ways
    require_count("ways", ways)
    return ways


def prototype_head(features: Tensor, y: Tensor, ways: int, scale: Any) -> tuple[Tensor, Tensor]:
    """W = 2c and b = -|c|^2: minus the squared distance, up to a term that all classes share."""
    with torch.autocast(features.device.type, enabled=False):
        members = F.one_hot(y.long(), ways).to(features.dtype).T
        counts = members.sum(1)
        centres = members @ features / counts.clamp(min=1).unsqueeze(1)
    weight, bias = 2 * scale * centres, -scale * (centres * centres).sum(1)
    # A class without examples scores below the mean of the others: never predicted, yet finite.
    is_absent, present = counts == 0, (counts > 0).sum()
    return (
        torch.where(is_absent.unsqueeze(1), weight.sum(0) / present, weight),
        torch.where(is_absent, bias.sum() / present - _ABSENT_MARGIN, bias),
    )
