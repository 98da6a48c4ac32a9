"""Where in the user's code a wrong gradient may come from."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metalearn.core.task import Task
from metalearn.inner.second_order import nodes_behind
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import total

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])


def suspects(algorithm: Algorithm, task: Task) -> list[str]:
    with _NoteCuts() as cuts:
        objective = total(algorithm.objective(task).losses)
    functions = {
        getattr(node, "_forward_cls", None) for node in nodes_behind(objective.grad_fn, ())
    }
    backwards = sorted(f"{function.__name__}.backward" for function in functions if function)
    return [*cuts.places, *backwards]


class _NoteCuts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Reading .data arrives as the __get__ of a descriptor.
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        is_cut = name in ("detach", "detach_", "data", "item", "tolist")
        if is_cut and isinstance(args[0], Tensor) and args[0].grad_fn is not None:
            frames = reversed(traceback.extract_stack())
            caller = next(frame for frame in frames if frame.name != "__torch_function__")
            if not caller.filename.startswith(_LIBRARIES):
                self.places[f"the .{name} in {caller.filename}, line {caller.lineno}"] = None
        return func(*args, **(kwargs or {}))
