"""``InputFormat``: the base of everything that is particular to one kind of input."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.introspection import repr_of
from metalearn.core.trees import Batch, concatenated, count_of, map_tensors, rows_of, tensors_in
from metalearn.tasks.files import files_in

#: Arguments for ``read``, each with the columns that identify its inputs.
FoundInputs: TypeAlias = Iterator[tuple[object, dict[str, list[str]]]]
#: Labelled inputs as the user gave them, and their labels or targets.
Examples: TypeAlias = tuple[object, Iterable[object]]
#: The package's own formats, by the kind that their descriptions name.
BUILT_IN_FORMATS: dict[str, type["InputFormat"]] = {}


class InputFormat(ABC):
    """How a user's files become a model's inputs, and how its outputs become answers.

    A ``TaskSource`` returns one from ``make_input_format``. It is stored with each run and
    predictor, and ``adapt``, ``predict`` and ``export`` all go through it.

    ``read`` turns files into *raw* inputs, which are what an exported model takes. ``encode`` turns
    those into what the tasks hold. Only ``read`` must be written. By default each file is one
    input, a support set is a folder of class folders, and raw inputs need no encoding.

    A format of your own is stored as its import path and the arguments of its constructor, so keep
    each argument, a plain JSON value, in an attribute of the same name. Opening it again needs
    ``trust_code``.

    Attributes:
        classes: The classes that mean the same in every task, in the order of their labels.
    """

    classes: Sequence[str] = ()

    def __repr__(self) -> str:
        simple = {k: v for k, v in vars(self).items() if isinstance(v, int | float | str)}
        return repr_of(self, **{k: v for k, v in simple.items() if not k.startswith("_")})

    @abstractmethod
    def read(self, inputs: Any, **options: str | None) -> Any:
        """Return a batch of raw inputs: a tensor, or a dict of tensors, with a row for each.

        Args:
            inputs: What ``Predictor.predict`` was given. Files come as a list of paths.
            options: ``decimal``, ``encoding`` and ``sheet``, if the user set them.
        """

    def read_batches(self, inputs: object, **options: str | None) -> Iterator[Any]:
        """Yield the result of ``read`` in parts. Override it if large inputs must be streamed.

        Args:
            inputs: The same as for ``read``.
            options: ``decimal``, ``encoding`` and ``sheet``, if the user set them.
        """
        yield self.read(_listed(inputs), **options)

    def read_support(self, support: object, **options: str | None) -> tuple[Any, Any]:
        """Return a support set's raw inputs, and its labels or its targets in the user's units.

        Args:
            support: What ``adapt`` was given: a path, or in Python any object.
            options: ``decimal``, ``encoding`` and ``sheet``, if the user set them.
        """
        if isinstance(support, tuple) and len(support) == 2:
            return self.read(_listed(support[0]), **options), support[1]
        if not isinstance(support, str | Path) or not (root := Path(support).expanduser()).is_dir():
            raise InputError(
                "The support set must be a folder of class folders or, in Python, a tuple of "
                "inputs and targets."
            )
        files = list(files_in(root))
        if not files or any(file.parent == root for file in files):
            raise InputError(f"{root} must hold one folder of files for each class, and no files.")
        labels = [file.parent.relative_to(root).as_posix() for file in files]
        return self.read(list(map(str, files)), **options), labels

    def find_inputs(self, paths: Sequence[str]) -> FoundInputs:
        """Turn the paths on a command line into arguments for ``read``.

        Each comes with the columns that identify its inputs in the output of ``predict``.

        Args:
            paths: The files and folders that the user named.
        """
        files: list[str] = []
        for path in paths:
            files += map(str, files_in(Path(path))) if Path(path).is_dir() else [path]
        yield files, {"path": files}

    def encode(self, raw: Any) -> Any:
        """Return the model's inputs. Use only torch operations, since an export includes this.

        Args:
            raw: What ``read`` returned.
        """
        return raw

    def encode_targets(self, targets: Tensor) -> Tensor:
        """Convert regression targets from the user's units to the model's.

        Args:
            targets: A tensor with a row for each example.
        """
        return targets

    def decode(self, outputs: Tensor) -> Tensor:
        """Convert regression outputs to the user's units. An export includes this too.

        Args:
            outputs: The model's outputs, with a row for each input.
        """
        return outputs

    def example_inputs(self) -> Any:
        """Return three or more typical raw inputs to trace an export with, or ``None`` for none."""
        return None

    def settings(self) -> dict[str, object]:
        """Return plain values from which ``from_settings`` makes this format again."""
        names = inspect.signature(type(self)).parameters
        if missing := [name for name in names if not hasattr(self, name)]:
            raise InputError(
                f"{type(self).__name__} cannot be stored, because it does not keep its argument "
                f"{missing[0]!r}. Set self.{missing[0]}, or override settings()."
            )
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Make the format again from its stored form.

        Args:
            settings: What ``settings`` returned.
        """
        return cls(**settings)

    def describe(self) -> dict[str, Any]:
        """Return the description that runs, predictors and exports store."""
        own, settings = type(self), self.settings()
        try:
            settings = json.loads(json.dumps(settings, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{own.__name__} cannot be stored ({error}). Its settings must be finite numbers, "
                "strings, and lists or dicts of those."
            ) from error
        for kind, built_in in BUILT_IN_FORMATS.items():
            if own is built_in:
                return {"kind": kind, **settings}
        path = f"{own.__module__}.{own.__qualname__}"
        return {"kind": "custom", "_target_": path, "settings": settings}


def _listed(inputs: object) -> object:
    """One path is like a list of one."""
    return [inputs] if isinstance(inputs, str | Path) else inputs


Format = TypeVar("Format", bound=type[InputFormat])


def stored_as(kind: str) -> Callable[[Format], Format]:
    """Register one of the package's own formats, which is stored by name and needs no trust."""

    def register(cls: Format) -> Format:
        BUILT_IN_FORMATS[kind] = cls
        return cls

    return register


class ItemFormat(InputFormat):
    """A format whose examples are separate items, such as images or texts, and not rows.

    A large labelled set of them is read in batches, and their predictors calibrate by default.
    """

    @abstractmethod
    def list_labelled(self, labelled: object, **options: str | None) -> Examples:
        """Return inputs for ``read_batches``, not yet read, and their labels."""

    def read_support(self, support: object, **options: str | None) -> tuple[Batch, object]:
        inputs, labels = self.list_labelled(support, **options)
        return self.read(inputs), labels


class SequenceFormat(InputFormat):
    """A format that pads its raw inputs along their second axis. An export takes any length.

    Attributes:
        has_one_width: Whether all the batches of one data set are padded alike.
    """

    has_one_width: ClassVar[bool] = True

    @abstractmethod
    def batches_by_length(self, raw: Batch, size: int) -> Iterator[tuple[Tensor, Batch]]:
        """Yield the numbers of rows of similar length, and their inputs with the least padding."""


def in_batches(inputs: InputFormat, raw: Batch, size: int) -> Iterator[tuple[Tensor, Batch]]:
    """Yield the numbers of some rows and their inputs, in the order that is fastest to run."""
    if isinstance(inputs, SequenceFormat):
        return inputs.batches_by_length(raw, size)
    return ((rows, rows_of(raw, rows)) for rows in torch.arange(count_of(raw)).split(size))


def joined(inputs: InputFormat, parts: Sequence[Batch]) -> Batch:
    """One batch from several. Sequences of different widths are filled up with zeros."""
    if isinstance(inputs, SequenceFormat) and not inputs.has_one_width:
        width = max(tensor.shape[1] for tensor in tensors_in(parts))
        parts = map_tensors(lambda tensor: F.pad(tensor, (0, width - tensor.shape[1])), parts)
    return concatenated(parts)


def scale_bytes(tensor: Tensor) -> Tensor:
    """Scale uint8 values to run from 0 to 1, and leave other types alone."""
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor


def as_batch(inputs: Tensor | np.ndarray, shape: Sequence[int]) -> Tensor:
    """A tensor or an array in floating point, if each of its rows has this shape."""
    if not (found := tuple(inputs.shape)) or found[1:] != tuple(shape):
        wanted = ", ".join(map(str, ["N", *shape]))
        raise InputError(f"The inputs must be a batch of shape ({wanted}), not {found}.")
    batch = torch.as_tensor(inputs)
    return scale_bytes(batch) if batch.dtype == torch.uint8 else batch.double()


def random_batch(shape: Sequence[int]) -> Tensor:
    """Three inputs with values from 0 to 1, the same on every call."""
    return torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
