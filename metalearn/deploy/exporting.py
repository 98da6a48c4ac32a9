"""Writing a network as a file that runs without this package."""

import copy
import json
import logging
import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module

from metalearn.core.errors import InputError, first_line
from metalearn.core.files import atomic_write
from metalearn.core.hubs import optional_library
from metalearn.core.trees import Weights, count_of, map_tensors, tensors_in
from metalearn.core.wording import worded
from metalearn.storage.specs import Stored
from metalearn.tasks import InputFormat
from metalearn.tasks.input_format import SequenceFormat, in_batches
from metalearn.tasks.series.format import SeriesFormat
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.text.format import TextFormat

log = logging.getLogger(__name__)

#: The version of an export's metadata.
EXPORT_FORMAT = 1
_METADATA = "metalearn.json"

#: Runs a file that has been written.
Run: TypeAlias = Callable[..., Tensor]


def export_network(network: Module, inputs: InputFormat, metadata: Stored, path: Path) -> None:
    """Write a network on the CPU. The file is kept only if it answers alike at two batch sizes."""
    if (ending := path.suffix.lower()) not in (".pt2", ".onnx"):
        raise InputError(f"{path} must end in .pt2 or .onnx.")
    if (examples := inputs.example_inputs()) is None:
        raise InputError(
            "An export needs example inputs, and this model's input format gives none. Use save, "
            "or write example_inputs() in an InputFormat of your own."
        )
    for name in ("onnx", "onnxscript", "onnxruntime") if ending == ".onnx" else ():
        optional_library(name, "onnx", "onnx onnxscript onnxruntime")
    dtype = torch.float32
    if isinstance(inputs, TableFormat | SeriesFormat) and inputs.needs_float64:
        dtype = torch.float64
        log.info("The export takes and gives float64, since float32 would round its columns.")
    examples = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, examples)
    if isinstance(network, ByTask):
        examples = {"input": examples, "task": torch.arange(len(examples)) - 1}
    elif isinstance(examples, Mapping):
        network = _WithNamedInputs(network, list(examples))
    beside = path.with_suffix(".tokenizer.json")
    tokenizer = inputs.tokenizer.encode() if isinstance(inputs, TextFormat) else None
    # That file may be replaced only if an earlier export of this name wrote it.
    if tokenizer and beside.exists() and not path.exists() and beside.read_bytes() != tokenizer:
        raise InputError(f"{beside} would be overwritten. Move it, or rename the export.")
    shape: dict[int, object] = {0: torch.export.Dim("batch", min=1)}
    if isinstance(inputs, SequenceFormat):
        shape[1] = torch.export.Dim.DYNAMIC  # within the model's own limit
    traced = tuple(tensor[:2].clone() for tensor in tensors_in(examples))
    shapes = torch.export.ShapesCollection()
    for tensor in traced:
        shapes[tensor] = shape
    exported = copy.deepcopy(network).float().requires_grad_(False)
    names = list(examples) if isinstance(examples, Mapping) else ["input"]
    with atomic_write(path) as scratch, torch.no_grad():
        try:
            program = torch.export.export(exported, traced, dynamic_shapes=shapes)
            options: Stored = {"input_names": names, "output_names": ["output"], "verbose": False}
            onnx = torch.onnx.export(program, **options) if ending == ".onnx" else None
        except Exception as error:  # the exporters raise every kind
            raise InputError(
                f"torch cannot export this model as {ending} ({first_line(error)[:160]}). Try the "
                "other format, or make forward free of branches on values and on the batch's size."
            ) from error
        write = partial(_write_onnx, onnx) if onnx else partial(_write_pt2, program)
        run = write(metadata, scratch)
        for raw in (next(in_batches(inputs, examples, 1))[1], examples):
            given = list(tensors_in(raw))
            found, expected = run(*given), network(*given)
            rounding = 1e-3 * expected.abs().max().item()
            if not torch.allclose(found.double(), expected.double(), rtol=1e-3, atol=rounding):
                raise InputError(
                    "The exported model does not answer as the predictor does, so it was not kept. "
                    "Try the other format."
                )
    if tokenizer:
        with atomic_write(beside) as scratch:
            scratch.write_bytes(tokenizer)
        log.info("Wrote %s", beside)


def is_export(path: Path) -> bool:
    """Whether the file has the metadata that ``export_network`` writes."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/{_METADATA}") for name in archive.namelist())
    # ONNX's metadata entry "inputs", as protobuf lays it out, so that onnx need not be installed.
    return re.search(rb'(?s)\n\x06inputs\x12.{1,5}\{"', path.read_bytes()) is not None


class ByTask(Module):
    """Answers each input with its own task's weights. An unknown task's number gets the prior.

    Args:
        network: It is called with the inputs and their tasks' numbers, where the prior comes last.
        model: The part of the network that holds the prior. Its layers get every task's weights.
        stacked: The weights in which the tasks differ, with a row for each task.
        steps: The consecutive rows that those layers get for one input.
    """

    def __init__(self, network: Module, model: Module, stacked: Weights, steps: int = 1) -> None:
        super().__init__()
        self.network, self._count, self._steps = network, count_of(stacked), steps
        paths = sorted({name.rpartition(".")[0] for name in stacked})
        self._layers = list(map(model.get_submodule, paths))
        for path, layer in zip(paths, self._layers, strict=True):
            if not isinstance(layer, torch.nn.Linear) or layer.bias is None or not path:
                raise cannot_share(f"{path!r}, which is not a Linear layer with a bias")
            for name, prior in layer.state_dict().items():
                own = stacked.get(f"{path}.{name}", prior.expand(self._count, *prior.shape))
                layer.register_buffer(f"{name}_by_task", torch.cat([own.to(prior), prior[None]]))

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        rows = task.where((task >= 0) & (task < self._count), self._count)

        def by_task(layer: Any, given: tuple[Tensor, ...], prior: Tensor) -> Tensor:
            weight, bias = layer.weight_by_task[rows, None], layer.bias_by_task[rows, None]
            by_input = given[0].unflatten(0, (-1, self._steps)).unsqueeze(2)
            return ((weight * by_input).sum(3) + bias).flatten(0, 1)

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(by_task))
            return self.network(x, rows)


def cannot_share(difference: str) -> InputError:
    return InputError(
        f"Its groups differ in {difference}, so they cannot share an export. Export one at a "
        f"time, with {worded(python='for_task(name)', command='--task NAME')}."
    )


class _WithNamedInputs(Module):
    """Takes the tensors of a dict as separate arguments."""

    def __init__(self, network: Module, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.network(dict(zip(self._names, tensors, strict=True)))


def _write_pt2(program: ExportedProgram, metadata: Stored, path: Path) -> Run:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={_METADATA: json.dumps(metadata)})
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _write_onnx(program: "torch.onnx.ONNXProgram", metadata: Stored, path: Path) -> Run:
    model, runtime = program.model_proto, optional_library("onnxruntime", "onnx")
    for node in model.graph.node:
        del node.metadata_props[:]  # they hold this machine's paths
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    path.write_bytes(model.SerializeToString())
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> Tensor:
        feed = {each.name: t.numpy() for each, t in zip(session.get_inputs(), tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run
