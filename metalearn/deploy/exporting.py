"""Writing a network as a file that runs without this package."""

import copy
import importlib
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, first_line
from metalearn.core.files import atomic_write
from metalearn.tasks import InputFormat

log = logging.getLogger(__name__)

_METADATA = "metalearn.json"


def export_network(
    network: torch.nn.Module, inputs: InputFormat, metadata: dict[str, Any], path: Path
) -> None:
    """Write the network, and keep the file only if it gives the same answers at two batch sizes."""
    write = {".pt2": _write_pt2, ".onnx": _write_onnx}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"{path} must end in .pt2 or .onnx.")
    network = copy.deepcopy(network).float()
    examples = inputs.example_inputs()
    if not isinstance(examples, Tensor):
        raise InputError(
            "An export takes one tensor, and this model's input format gives no example of one. "
            "Use save, or write example_inputs() in an InputFormat of your own."
        )
    examples = examples.float() if examples.is_floating_point() else examples
    for warning in inputs.export_warnings():
        log.warning("Warning: %s", warning)
    with atomic_write(path) as scratch, _quietly(), torch.no_grad():
        try:
            batch = ({0: torch.export.Dim("batch", min=1)},)
            program = torch.export.export(network, (examples[:2].clone(),), dynamic_shapes=batch)
        except Exception as error:  # the exporter raises every kind
            raise InputError(
                f"torch cannot export this model for every batch size ({first_line(error)[:160]}). "
                "Make its forward free of branches on values and on the batch's size."
            ) from error
        run = write(program, metadata, scratch)
        for raw in (examples[:1], examples):
            found, expected = run(raw), network(raw)
            if not torch.allclose(found, expected, rtol=1e-3, atol=1e-3 * expected.abs().max()):
                raise InputError(
                    "The exported model does not answer as the predictor does, so it was not kept. "
                    "Try the other format."
                )


def is_export(path: Path) -> bool:
    """Whether the file has the metadata that ``export_network`` writes."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/{_METADATA}") for name in archive.namelist())
    # ONNX's metadata entry "inputs", as protobuf lays it out, so that onnx need not be installed.
    return re.search(rb'(?s)\n\x06inputs\x12.{1,5}\{"', path.read_bytes()) is not None


def _write_pt2(program: Any, metadata: dict[str, Any], path: Path) -> Callable[[Tensor], Tensor]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={_METADATA: json.dumps(metadata)})
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _write_onnx(program: Any, metadata: dict[str, Any], path: Path) -> Callable[[Tensor], Tensor]:
    try:
        onnxruntime, *_ = map(importlib.import_module, ("onnxruntime", "onnx", "onnxscript"))
    except ImportError as error:
        raise InputError(
            f"ONNX needs {error.name}. Run: pip install onnx onnxscript onnxruntime, or install "
            "metalearn's extra 'onnx'."
        ) from error
    try:
        converted: Any = torch.onnx.export(
            program, input_names=["input"], output_names=["output"], verbose=False
        )
    except Exception as error:
        raise InputError(
            f"ONNX cannot hold this model ({first_line(error)[:160]}). Use .pt2."
        ) from error
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # they hold this machine's paths
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    path.write_bytes(model.SerializeToString())
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporters' warnings, which are about their own code and not the user's."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
