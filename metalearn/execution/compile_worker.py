"""The process that compiles graphs. It reads a pickled list of jobs from standard input."""

import pickle
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

import metalearn.execution.graph.batching  # noqa: F401 (it registers the operators that graphs call)
from metalearn.core.errors import first_line
from metalearn.core.files import is_intact, made_once, write_cache
from metalearn.core.modes import Operator
from metalearn.execution import torch_internals
from metalearn.execution.cpu.native.convolution import GEOMETRIES
from metalearn.execution.cpu.native.runtime import built_runtime, target_for
from metalearn.execution.cpu.patches import Geometry


def is_portable(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """Whether the worker can compile it. It knows no user's operators, and only the CPU."""
    spaces = {node.target.namespace for node in graph.nodes if isinstance(node.target, Operator)}
    return spaces <= {"aten", "metalearn"} and all(tensor.is_cpu for tensor in inputs)


def is_compiled(path: Path) -> bool:
    return all(map(is_intact, torch_internals.library_files(path)))


@dataclass(frozen=True)
class _ResultOf:
    name: str


def _result_of(node: Node) -> Any:
    return _ResultOf(node.name)


@dataclass(frozen=True)
class Job:
    """A graph in plain values. Torch's own pickling would run it, and bake in its new tensors."""

    nodes: list[tuple[str, str, Any, Any]]
    inputs: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    geometries: dict[int, tuple[Geometry, int]]
    settings: torch_internals.Settings
    path: Path

    @staticmethod
    def of(graph: Graph, inputs: Sequence[Tensor], path: Path) -> "Job":
        settings, nodes = torch_internals.Settings.current(), []
        for node in graph.nodes:
            target = target_for(node, settings.threads)
            arguments = map_arg((node.args, node.kwargs), _result_of)
            name = str(target) if isinstance(target, Operator) else target
            nodes.append((node.name, node.op, name, arguments))
        forms = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
        return Job(nodes, forms, dict(GEOMETRIES), settings, path)

    def module(self) -> GraphModule:
        graph, made = Graph(), dict[str, Any]()
        for name, op, target, arguments in self.nodes:
            if op == "call_function" and isinstance(target, str):
                target = attrgetter(target)(torch.ops)
            arguments = map_aggregate(
                arguments, lambda each: made[each.name] if isinstance(each, _ResultOf) else each
            )
            made[name] = graph.create_node(op, target, *arguments)
        return GraphModule({}, graph)

    def run(self) -> None:
        GEOMETRIES.update(self.geometries)
        paths = torch_internals.library_files(self.path)
        with made_once(self.path):
            if is_compiled(self.path):
                return
            inputs = [torch.empty_strided(*form, dtype=dtype) for *form, dtype in self.inputs]
            contents = torch_internals.compile_library(self.module(), inputs, self.settings)
            for path, content in zip(paths, contents, strict=True):
                with write_cache(path) as scratch:
                    scratch.write_bytes(content)


if __name__ == "__main__":
    try:
        jobs = pickle.load(sys.stdin.buffer)
        with ThreadPoolExecutor(1) as meanwhile:
            meanwhile.submit(built_runtime, jobs[0].path.parent)
            for job in jobs:
                job.run()
    except Exception as error:  # the compiler raises every kind
        sys.exit(f"{type(error).__name__}: {first_line(error)}")
