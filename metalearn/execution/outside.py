"""Gradients for tensors that are not the algorithm's parameters: task data, and closures."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from metalearn.core.errors import ExecutionError
from metalearn.core.reach import Settings
from metalearn.core.scope import current_scope
from metalearn.core.task import Task, task_tensors
from metalearn.execution.results import Results
from metalearn.inner.second_order import nodes_behind
from metalearn.nn.audit import is_due


class OutsideTensors:
    """Finds the tensors beyond an algorithm's parameters that its objective depends on.

    That takes a walk over each task's graph. It is left out if the latest audit found none, and the
    algorithm's code and the task can reach no other tensor that requires grad.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._settings = module, Settings()
        self._calls, self._has_found = 0, False
        self._may_exist: bool | None = None

    def start_call(self) -> None:
        self._calls, self._may_exist = self._calls + 1, None

    def _is_needed(self) -> bool:
        """Decided at a call's first task, so a call that only runs a graph does not pay for it."""
        if self._may_exist is None:
            self._settings.update(self._module)
            self._may_exist = any(tensor.requires_grad for tensor in self._settings.tensors)
        return self._has_found or self._may_exist or is_due(self._calls)

    def find(
        self, objective: Tensor, known: Collection[Tensor], task: Task, first_node: int
    ) -> tuple[list[Tensor], bool]:
        """The other leaves that ``backward`` would reach, and whether it reaches an older graph.

        An older graph is one from before ``first_node``. It must be kept for the other tasks.
        """
        is_traced = current_scope().driver.is_traced
        extras = task.extras.values() if isinstance(task.extras, dict) else [task.extras]
        has_objects = not all(isinstance(each, (Tensor, int, float, str)) for each in extras)
        if not (is_traced or has_objects or self._is_needed()):
            return [], False
        ids, stops = set(map(id, known)), {tensor.grad_fn for tensor in known}
        nodes = nodes_behind(objective.grad_fn, stops)
        accumulating = (node for node in nodes if type(node).__name__ == "AccumulateGrad")
        leaves = [node.variable for node in accumulating if id(node.variable) not in ids]
        # Torch gives each leaf's node the highest possible number, so a leaf never counts as older.
        is_older = any(node._sequence_nr() < first_node for node in set(nodes) - stops)
        if is_older and is_traced:
            raise ExecutionError(
                "the code uses a tensor that was computed with a graph outside the task; compute "
                "it inside the loss, pass it in the task's extras, or detach it"
            )
        self._has_found |= is_older or bool(leaves)
        return leaves, is_older


def next_node_number() -> int:
    """Autograd numbers the nodes that each thread makes, in order."""
    return torch.autograd._get_sequence_nr()


def data_gradient_names(task: Task) -> dict[tuple[str, int], Tensor]:
    """The task's tensors that require grad, under the names that their gradients are listed by."""
    return {("data", i): t for i, t in enumerate(task_tensors(task)) if t.requires_grad}


@dataclass
class DataGradients:
    """Collects the gradients of the tasks' data, to send them back to whatever made that data."""

    tensors: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)

    def take_from(self, batch: Task, results: Results) -> None:
        for name, tensor in data_gradient_names(batch).items():
            if name in results.listed:
                self.tensors.append(tensor)
                self.gradients.append(results.listed.pop(name))

    def backward(self, task_count: int) -> None:
        if self.tensors:
            # The graph is kept, since the caller may use the same data again.
            means = [gradient / task_count for gradient in self.gradients]
            torch.autograd.backward(self.tensors, means, retain_graph=True)
