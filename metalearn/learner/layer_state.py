"""Advancing the buffers in which layers other than batch norm keep state, as spectral norm does.

A pass with fast weights writes only to copies of the buffers. So that the state still advances once
for each outer step, the first call that wrote to a buffer is repeated at the meta-parameters.
"""

from collections.abc import Callable, Iterable

import torch

from metalearn.core.scope import StatefulCalls, current_scope
from metalearn.core.trees import Weights


def note_stateful_call(
    model: torch.nn.Module, written: Iterable[str], repeat: Callable[[], Weights]
) -> None:
    """``repeat`` makes the call again with the model's own weights, and returns what it writes."""
    if (calls := current_scope().stateful_calls) is not None:
        for name in written:
            calls.setdefault((model, name), repeat)


def advanced_buffers(algorithm: torch.nn.Module, calls: StatefulCalls) -> Weights:
    """The new value of each noted buffer, under its name in the algorithm."""
    if not calls:
        return {}
    paths = {module: path for path, module in algorithm.named_modules()}
    results = {repeat: repeat() for repeat in dict.fromkeys(calls.values())}
    return {
        f"{paths[model]}.{name}": results[repeat][name].detach()
        for (model, name), repeat in calls.items()
        if model in paths and name in results[repeat]
    }
