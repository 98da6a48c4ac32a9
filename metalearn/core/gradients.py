"""Torch's autograd, with errors that name what went wrong."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import GradientError, InputError, listing, require_choice, require_type
from metalearn.core.wording import setting

Tensors: TypeAlias = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
Seeds: TypeAlias = Tensor | Sequence[Tensor | None] | Mapping[str, Tensor | None] | None


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    *,
    create_graph: bool = False,
    retain_graph: bool | None = None,
    unused: Literal["error", "zeros", "none"] = "error",
) -> Any:
    """Differentiate ``outputs`` by ``inputs``; the result has the form of ``inputs``.

    Args:
        outputs: A tensor, or a sequence or dict of tensors.
        inputs: The same forms. Intermediate tensors will do.
        grad_outputs: A starting gradient for each output. ``None`` means ones, for any shape.
        create_graph: Make the result differentiable in its turn.
        retain_graph: Keep the graph for another call. Defaults to ``create_graph``.
        unused: What an input gets when it is detached or the outputs do not depend on it.

    Examples:
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> grad(x**2, {"x": x})
        {'x': tensor([2., 4.])}
    """
    require_choice("unused", unused, ("error", "zeros", "none"))
    roots, seeds = _seeded(outputs, grad_outputs)
    labelled = _labelled("input", inputs)
    live = {label: tensor for label, tensor in labelled.items() if tensor.requires_grad}
    found: dict[object, Tensor | None] = dict.fromkeys(labelled)
    if live:
        with explaining_autograd_errors():
            gradients = torch.autograd.grad(
                roots, list(live.values()), seeds, retain_graph, create_graph, allow_unused=True
            )
        found.update(zip(live, gradients, strict=True))
    unreached = [label for label, gradient in found.items() if gradient is None]
    if unreached and unused == "error":
        raise GradientError(
            f"The outputs do not depend on input {listing(unreached)}, or it is detached. Pass the "
            "very tensor that the forward pass used, not a later view or copy, and let it require "
            "grad before that pass. Or pass unused='zeros' or 'none'."
        )
    if unused == "zeros":
        found.update({label: torch.zeros_like(labelled[label]) for label in unreached})
    if isinstance(inputs, Tensor):
        return found[0]
    if isinstance(inputs, Mapping):
        return found
    return list(found.values()) if isinstance(inputs, list) else tuple(found.values())


def backward(
    outputs: Tensors, grad_outputs: Seeds = None, *, retain_graph: bool | None = None
) -> None:
    """Add the gradient of ``outputs`` to each leaf's ``.grad``.

    Args:
        outputs: A tensor, or a sequence or dict of tensors.
        grad_outputs: A starting gradient for each output. ``None`` means ones, for any shape.
        retain_graph: Keep the graph for another call.
    """
    roots, seeds = _seeded(outputs, grad_outputs)
    with explaining_autograd_errors():
        torch.autograd.backward(roots, seeds, retain_graph=retain_graph)


def _by_label(values: object) -> dict[object, Any]:
    if isinstance(values, Mapping):
        return dict(values)
    return dict(enumerate(values)) if isinstance(values, Sequence | Iterator) else {0: values}


def _labelled(role: str, values: Tensors) -> dict[object, Tensor]:
    labelled = _by_label(values)
    for label, value in labelled.items():
        require_type(f"The {role} {label!r}", value, Tensor, "a tensor")
    return labelled


def _seeded(outputs: Tensors, grad_outputs: Seeds) -> tuple[list[Tensor], list[Tensor]]:
    roots = _labelled("output", outputs)
    given: Any = dict.fromkeys(roots) if grad_outputs is None else _by_label(grad_outputs)
    if not roots or given.keys() != roots.keys():
        raise InputError(
            f"There are {len(roots)} outputs ({listing(roots)}) and {len(given)} starting "
            f"gradients ({listing(given)}). Give one or more outputs, with a starting gradient or "
            "None for each."
        )
    labels: dict[Tensor, object] = {}
    for label, root in roots.items():
        if labels.setdefault(root, label) != label:
            raise InputError(
                f"Outputs {labels[root]!r} and {label!r} are the same tensor. Give it once, with "
                "the sum of its starting gradients."
            )
        if not root.requires_grad:
            raise GradientError(
                f"Output {label!r} has no graph: it was detached, was computed under no_grad, or "
                "depends on nothing that requires grad."
            )
        seed = given[label] = torch.ones_like(root) if given[label] is None else given[label]
        require_type(f"The starting gradient {label!r}", seed, Tensor, "a tensor or None")
        if seed.shape != root.shape:
            raise InputError(
                f"Output {label!r} has shape {tuple(root.shape)}, but its starting gradient has "
                f"{tuple(seed.shape)}. Give a tensor of the output's shape, or None for ones."
            )
    return list(roots.values()), [given[label] for label in roots]


class explaining_autograd_errors:
    """Inside the block, those of torch's errors that have a known cause become our own."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, RuntimeError):
            return
        if missing := re.search(r"derivative for '?([\w:]+)'? is not implemented", str(error)):
            raise GradientError(
                f"Torch has no derivative of {missing[1]}, which this gradient needs. If it is a "
                "second derivative, use a method that needs none: "
                f"{setting('algorithm.first_order', True)}, FOMAML or Reptile. Or write that "
                "operation with simpler ones."
            ) from error
        if "backward through the graph a second time" in str(error):
            raise GradientError(
                "This graph is already freed by an earlier grad or backward. Pass "
                "retain_graph=True to the earlier call, or run the forward pass again."
            ) from error
