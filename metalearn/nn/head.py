"""A model's head: the layer that turns features into outputs. It is found here and nowhere else."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import (
    InputError,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from metalearn.core.trees import Weights
from metalearn.core.wording import worded

_USUAL_NAMES = ("head", "fc", "classifier")
#: How far below the mean of the other classes a class without examples scores.
_ABSENT_MARGIN = 20.0


def head_candidates(model: torch.nn.Module) -> list[str]:
    """The layers that may be the head, the likeliest first.

    That is the one that ``model.head_name`` names. Otherwise it is a ``Linear`` with a usual name,
    or the last one that was defined.
    """
    if (declared := getattr(model, "head_name", None)) is not None:
        layers = [path for path, layer in model.named_modules() if list(layer.parameters())]
        require_choice("head_name", declared, layers)
        return [declared]
    linear = list(_linear_layers(model))
    return [path for path in reversed(linear) if path in _USUAL_NAMES] + linear[-1:]


def misjudged_head(model: torch.nn.Module, model_pass: Callable[[], object]) -> str | None:
    """The ``Linear`` that runs last in ``model_pass``, if another would be taken for the head."""
    called: list[str] = []
    with _watching_linear_layers(model, called.append):
        model_pass()
    return called[-1] if called and called[-1] != head_candidates(model)[0] else None


@contextmanager
def _watching_linear_layers(model: torch.nn.Module, watch: Callable[[str], None]) -> Iterator[None]:
    """Call ``watch`` with the name of each ``Linear`` just before it runs."""

    def before(path: str, layer: torch.nn.Module, args: Any) -> None:
        watch(path)

    with ExitStack() as hooks:
        for path, layer in _linear_layers(model).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, path)))
        yield


def _linear_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    return {path: m for path, m in model.named_modules() if isinstance(m, torch.nn.Linear)}


class Head:
    """The head of one model, as ``Algorithm.find_head`` returns it.

    Attributes:
        path: The layer's name in the model.
        layer: The layer itself.
        is_confirmed: The model declares it, or a forward pass has shown that it runs last.
    """

    # Without a __dict__, so that confirming it does not look like a change that needs a new trace.
    __slots__ = ("_method", "is_confirmed", "layer", "path")

    def __init__(self, model: torch.nn.Module, method: str) -> None:
        self._method = method
        if not (candidates := head_candidates(model)):
            other = worded(python="MAML(adapt=...)", command="algorithm=maml algorithm.adapt=...")
            raise InputError(
                f"{method} needs the model's head, but the model has no Linear layer. Set "
                f"model.head_name to the name of its output layer, or name the weights in {other}."
            )
        self.path = candidates[0]
        self.layer: Any = model.get_submodule(self.path)
        self.is_confirmed = getattr(model, "head_name", None) is not None
        if not set(self.names()) <= dict(model.named_parameters()).keys():
            raise InputError(
                f"{method} needs a head of its own, but {self.path!r} is tied. Untie it."
            )

    def require_linear(self, *, with_bias: bool) -> None:
        """Refuse a head whose weights this class cannot make."""
        names = list(dict(self.layer.named_parameters()))
        if not isinstance(self.layer, torch.nn.Linear) or (
            with_bias and names != ["weight", "bias"]
        ):
            raise InputError(
                f"{self._method} sets the head's weights itself. Make {self.path!r} a plain Linear"
                f"{' with bias=True' if with_bias else ''}."
            )

    @contextmanager
    def confirming(self, model: torch.nn.Module) -> Iterator[None]:
        """Refuse the head if another ``Linear`` runs after it in this forward pass."""
        called: list[str] = []

        def watch(path: str) -> None:
            if path != self.path and self.path in called:
                raise InputError(
                    f"{self.path!r} was taken for the model's head, but {path!r} runs after it. "
                    "Set model.head_name to the name of the output layer."
                )
            called.append(path)

        new_pass = model.register_forward_pre_hook(lambda *_: called.clear())
        with new_pass, _watching_linear_layers(model, watch):
            yield
        self.is_confirmed = True

    def count_classes(self, y: Any, ways: int | None) -> int:
        """The rows that a head needs for these labels: ``ways``, or else the highest plus one."""
        if not isinstance(y, Tensor) or y.is_floating_point() or y.ndim != 1:
            raise InputError(
                f"{self._method} makes a head with a row for each class here, so it needs one "
                "integer label for each example and cannot do regression. Use MAML, ANIL or R2D2."
            )
        ways = int(y.max()) + 1 if ways is None else ways
        require_count("ways", ways)
        return ways

    def names(self) -> list[str]:
        """The names of the head's parameters in the model."""
        return [name for name, _ in self.layer.named_parameters(prefix=self.path)]

    def weights(self, weight: Tensor, bias: Tensor) -> Weights:
        """A weight matrix and a bias, under the head's names."""
        values = (value.to(self.layer.weight.dtype) for value in (weight, bias))
        return dict(zip(self.names(), values, strict=False))

    def zeros(self, rows: int) -> Weights:
        """A head of zeros with this many outputs."""
        new = self.layer.weight.new_zeros
        return self.weights(new(rows, self.layer.in_features), new(rows))

    def nearest_mean(self, features: Tensor, y: Tensor, ways: int, scale: Any) -> Weights:
        """A head that scores each class by minus the squared distance to its mean features.

        For a class mean c, the weights are 2c and the bias is -|c|^2, both times ``scale``. The
        rest of the distance is the same for all classes. A class without examples gets a finite
        score that is never the highest.
        """
        with torch.autocast(features.device.type, enabled=False):
            members = F.one_hot(y.long(), ways).to(features.dtype).T
            counts = members.sum(1)
            means = members @ features / counts.clamp(min=1).unsqueeze(1)
        weight, bias = 2 * scale * means, -scale * (means * means).sum(1)
        is_absent, present = counts == 0, (counts > 0).sum()
        return self.weights(
            torch.where(is_absent.unsqueeze(1), weight.sum(0) / present, weight),
            torch.where(is_absent, bias.sum() / present - _ABSENT_MARGIN, bias),
        )

    def make_scale(self, scale: float, learn_scale: bool) -> torch.nn.Module:
        """A module whose call returns a positive factor for the scores, fixed or learnt."""
        return _Scale(scale, learn_scale, self.layer.weight)

    def features(self, model_pass: Callable[[], object]) -> Tensor:
        """The head's input during ``model_pass``, in float32 or better."""
        seen: list[Tensor] = []
        with self.layer.register_forward_pre_hook(lambda layer, args: seen.append(args[0])):
            model_pass()
        if len(seen) != 1 or seen[0].ndim != 2:
            raise InputError(
                f"The head {self.path!r} must be called once, on features of shape (examples, "
                f"width), but got {[tuple(features.shape) for features in seen]}. Pool before it."
            )
        return seen[0].to(torch.promote_types(seen[0].dtype, torch.float32))


class _Scale(torch.nn.Module):
    def __init__(self, scale: float, learn_scale: bool, like: Tensor) -> None:
        super().__init__()
        require_number("scale", scale, positive=True)
        require_flag("learn_scale", learn_scale)
        self.start = scale
        self.log_factor = torch.nn.Parameter(like.new_zeros(())) if learn_scale else None

    def forward(self) -> float | Tensor:
        return self.start if self.log_factor is None else self.start * self.log_factor.exp()
