"""What a run stores about its inputs, so that it can be adapted without its data."""

from typing import Any

from torch import Tensor

from metalearn.learner.algorithm import Algorithm
from metalearn.nn.wrappers import WithContext
from metalearn.tasks import TaskSource
from metalearn.tasks.images.decoding import ImageFormat
from metalearn.tasks.tables.coding import Column, TableFormat


def inputs_of(algorithm: Algorithm, tasks: TaskSource) -> dict[str, Any]:
    model = algorithm.model.network if isinstance(algorithm.model, WithContext) else algorithm.model
    findings = getattr(tasks, "_findings", None)
    return {
        "inputs": tasks._input_format() or _format_of_tensors(tasks),
        "has_classes": tasks.task("train", 0).ways is not None,
        "model": vars(model).get("description")
        if type(model).__module__.startswith("metalearn.")
        else None,
        **({"found": findings.lines, "left_out": dict(findings.left_out)} if findings else {}),
    }


def _format_of_tensors(tasks: TaskSource) -> dict[str, Any]:
    """Tasks that came from no file take files in the plainest way that fits their shape."""
    task = tasks.task("train", 0)
    x, y = task.support_x, task.support_y
    if not (isinstance(x, Tensor) and x.is_floating_point() and isinstance(y, Tensor)):
        return {"kind": "tensors"}
    if x.ndim == 2 and y.ndim == (1 if task.ways else 2):
        targets = [Column(name="y", kind="text")] if task.ways else _columns("y", y.shape[1])
        return TableFormat(features=_columns("x", x.shape[1]), targets=targets).as_dict()
    if task.ways and x.ndim == 4 and x.shape[1] in (1, 3) and 0 <= x.min() <= x.max() <= 1:
        return ImageFormat(size=(x.shape[2], x.shape[3]), channels=x.shape[1]).as_dict()
    return {"kind": "tensors", "shape": list(x.shape[1:])}


def _columns(name: str, count: int) -> list[Column]:
    return [Column(name=f"{name}{number + 1}" if count > 1 else name) for number in range(count)]
