"""``Sounds``: tasks from sound files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.introspection import show_inherited_arguments
from metalearn.tasks.file_tasks import FileTasks
from metalearn.tasks.sounds.decoding import samples_of
from metalearn.tasks.sounds.format import SoundFormat
from metalearn.tasks.source import PreprocessingSource

_USUAL_RATE = 16000


class Sounds(FileTasks, PreprocessingSource):
    """Tasks from sound files, as waveforms (clips, samples) that are padded with zeros.

    Whole classes are held out for validation and for the test. A file is read when a task needs it,
    so the data set need not fit in memory. A task is padded to whole seconds, and to its longest
    clip. A ``Pretrained`` model masks that padding, and a model of your own sees it.

    Args:
        root: A folder of class folders, with or without ``train``, ``val`` and ``test`` above them,
            or a table with the columns ``path`` and ``label``.
        rate: The samples in a second. By default a ``Pretrained`` model's own, or else 16,000.
    """

    def __init__(self, root: str | Path, *, rate: int | None = None, **options: Any) -> None:
        self._form = SoundFormat(rate=_USUAL_RATE if rate is None else rate, whole_seconds=True)
        self._has_given_rate = rate is not None
        super().__init__(root, self._form, _USUAL_RATE, **options)

    def make_input_format(self) -> SoundFormat:
        return self._form

    def use_preprocessing(self, preprocessing: Mapping[str, object]) -> None:
        if (rate := preprocessing.get("rate")) is None:
            return
        if self._has_given_rate and rate != self._form.rate:
            fault = f"The model takes {rate} samples a second, but rate is {self._form.rate}"
            raise InputError(f"{fault}. Leave it out: files of any rate are resampled.")
        self._form = SoundFormat.from_settings(preprocessing)

    def read_examples(self, numbers: Tensor, key: int | None = None) -> Tensor:
        # Only tasks of one width can be batched, so widths come in whole seconds.
        form = replace(self._form, whole_seconds=True)
        return form.read([self._sources[number] for number in numbers.tolist()])

    def _examine(self, source: Path) -> tuple[bytes, int, bytes]:
        return samples_of(source, _USUAL_RATE).tobytes(), 0, b""


show_inherited_arguments(Sounds)
