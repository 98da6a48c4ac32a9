"""Writing a network as a file that runs without this package."""

import copy
import importlib
import json
import logging
import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram

from metalearn.core.errors import InputError, first_line
from metalearn.core.files import atomic_write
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


def export_network(
    network: torch.nn.Module, inputs: InputFormat, metadata: Stored, path: Path
) -> None:
    """Write a network on the CPU. The file is kept only if it answers alike at two batch sizes."""
    if (ending := path.suffix.lower()) not in (".pt2", ".onnx"):
        raise InputError(f"{path} must end in .pt2 or .onnx.")
    if (examples := inputs.example_inputs()) is None:
        raise InputError(
            "An export needs example inputs, and this model's input format gives none. Use save, "
            "or write example_inputs() in an InputFormat of your own."
        )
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
    if isinstance(inputs, TextFormat):
        _require_free(beside, inputs.tokenizer, path)
    shape: dict[int, object] = {0: torch.export.Dim("batch", min=1)}
    if isinstance(inputs, SequenceFormat):
        shape[1] = torch.export.Dim.DYNAMIC  # within the model's own limit
    traced = tuple(tensor[:2].clone() for tensor in tensors_in(examples))
    shapes = torch.export.ShapesCollection()
    for tensor in traced:
        shapes[tensor] = shape
    exported = copy.deepcopy(network).float().requires_grad_(False)
    with atomic_write(path) as scratch, torch.no_grad():
        try:
            program = torch.export.export(exported, traced, dynamic_shapes=shapes)
        except Exception as error:  # the exporter raises every kind
            raise InputError(
                f"torch cannot export this model for every batch size ({first_line(error)[:160]}). "
                "Make its forward free of branches on values and on the batch's size."
            ) from error
        if ending == ".pt2":
            run = _write_pt2(program, metadata, scratch)
        else:
            names = list(examples) if isinstance(examples, Mapping) else ["input"]
            run = _write_onnx(program, names, metadata, scratch)
        for raw in (next(in_batches(inputs, examples, 1))[1], examples):
            given = list(tensors_in(raw))
            found, expected = run(*given), network(*given)
            rounding = 1e-3 * expected.abs().max().item()
            if not torch.allclose(found.double(), expected.double(), rtol=1e-3, atol=rounding):
                raise InputError(
                    "The exported model does not answer as the predictor does, so it was not kept. "
                    "Try the other format."
                )
    if isinstance(inputs, TextFormat):
        with atomic_write(beside) as scratch:
            scratch.write_text(inputs.tokenizer, encoding="utf-8")
        log.info("Wrote %s", beside)


def is_export(path: Path) -> bool:
    """Whether the file has the metadata that ``export_network`` writes."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/{_METADATA}") for name in archive.namelist())
    # ONNX's metadata entry "inputs", as protobuf lays it out, so that onnx need not be installed.
    return re.search(rb'(?s)\n\x06inputs\x12.{1,5}\{"', path.read_bytes()) is not None


class ByTask(torch.nn.Module):
    """Answers each input with its own task's weights. An unknown task's number gets the prior.

    Args:
        network: It is called with the inputs and their tasks' numbers, where the prior comes last.
        model: The part of the network that holds the prior. Its layers are replaced.
        stacked: The weights in which the tasks differ, with a row for each task.
        rows_each: The consecutive rows that those layers get for one input, such as its steps.
    """

    def __init__(
        self, network: torch.nn.Module, model: torch.nn.Module, stacked: Weights, rows_each: int = 1
    ) -> None:
        super().__init__()
        self.network, self._count = network, count_of(stacked)
        for path in sorted({name.rpartition(".")[0] for name in stacked}):
            old, layer = model.get_submodule(path), _LinearByTask(rows_each)
            if not isinstance(old, torch.nn.Linear) or old.bias is None or not path:
                raise cannot_share(f"{path!r}, which is not a Linear layer with a bias")
            for name, prior in old.named_parameters():
                own = stacked.get(f"{path}.{name}", prior.expand(self._count, *prior.shape))
                setattr(layer, name, torch.nn.Parameter(torch.cat([own.to(prior), prior[None]])))
            model.set_submodule(path, layer)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        rows = task.where((task >= 0) & (task < self._count), self._count)
        with ExitStack() as hooks:
            for layer in (part for part in self.modules() if isinstance(part, _LinearByTask)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, a: (*a, rows)))
            return self.network(x, rows)


def cannot_share(difference: str) -> InputError:
    return InputError(
        f"Its tasks differ in {difference}, so they cannot share an export. Export one at a time, "
        f"with {worded(python='for_task(name)', command='--task NAME')}."
    )


class _LinearByTask(torch.nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, rows_each: int) -> None:
        super().__init__()
        self._rows_each = rows_each

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        by_input = x.unflatten(0, (-1, self._rows_each)).unsqueeze(2)
        return ((self.weight[rows, None] * by_input).sum(3) + self.bias[rows, None]).flatten(0, 1)


class _WithNamedInputs(torch.nn.Module):
    """Takes the tensors of a dict as separate arguments."""

    def __init__(self, network: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.network(dict(zip(self._names, tensors, strict=True)))


def _require_free(file: Path, text: str, export: Path) -> None:
    """A file beside the export may be replaced only if an earlier export of that name wrote it."""
    if file.exists() and not export.exists() and file.read_bytes() != text.encode():
        raise InputError(f"{file} would be overwritten. Move it, or give the export another name.")


def _write_pt2(program: ExportedProgram, metadata: Stored, path: Path) -> Run:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={_METADATA: json.dumps(metadata)})
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _write_onnx(program: ExportedProgram, names: list[str], metadata: Stored, path: Path) -> Run:
    try:
        onnxruntime, *_ = map(importlib.import_module, ("onnxruntime", "onnx", "onnxscript"))
    except ImportError as error:
        raise InputError(
            f"ONNX needs {error.name}. Run: pip install onnx onnxscript onnxruntime, or install "
            "metalearn's extra 'onnx'."
        ) from error
    try:
        converted = torch.onnx.export(
            program, input_names=names, output_names=["output"], verbose=False
        )
    except Exception as error:
        raise InputError(
            f"ONNX cannot hold this model ({first_line(error)[:160]}). Use .pt2."
        ) from error
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # they hold this machine's paths
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    path.write_bytes(model.SerializeToString())
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run
