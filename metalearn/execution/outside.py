"""Gradients for tensors that are not the algorithm's parameters: task data, and closures."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from metalearn.core.errors import ExecutionError
from metalearn.core.scope import current_scope
from metalearn.core.task import Task, task_tensors
from metalearn.execution import torch_internals
from metalearn.execution.results import Results
from metalearn.inner.second_order import nodes_behind


class GraphSearch:
    """Finds what an objective depends on. Make it before the objective runs.

    Attributes:
        reaches_older_graph: The objective uses a result that was computed before it started. That
            result's graph must be kept for the other tasks.
    """

    def __init__(self) -> None:
        self._first_node = torch_internals.next_node_number()
        self.reaches_older_graph = False

    def other_leaves(self, objective: Tensor, known: Iterable[Tensor]) -> list[Tensor]:
        """The leaves that ``objective.backward()`` would reach, apart from those in ``known``."""
        known = list(known)
        ids, stops = set(map(id, known)), {tensor.grad_fn for tensor in known}
        leaves = []
        for node in nodes_behind(objective.grad_fn, stops):
            if type(node).__name__ == "AccumulateGrad":
                if id(node.variable) not in ids:
                    leaves.append(node.variable)
            elif node not in stops and torch_internals.node_number(node) < self._first_node:
                self.reaches_older_graph = True
        if self.reaches_older_graph and current_scope().driver.is_traced:
            raise ExecutionError(
                "the code uses a tensor that was computed with a graph outside the task; compute "
                "it inside the loss, pass it in the task's extras, or detach it"
            )
        return leaves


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
