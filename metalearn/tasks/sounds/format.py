"""The input format of sounds."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from metalearn.core.errors import InputError, require_count
from metalearn.core.trees import Batch
from metalearn.tasks.files import required
from metalearn.tasks.input_format import SequenceFormat, stored_as
from metalearn.tasks.layouts import FileFormat, FileKind, as_path
from metalearn.tasks.sounds.decoding import is_sound, samples_of

#: The most samples in a batch of several clips, with its padding: 64 MB.
_SAMPLES_AT_A_TIME = 2**24
#: The clips that run together differ in length by at most this factor, or are all under a second.
_MOST_STRETCH = 1.25
_MOST_CHANNELS = 8


@stored_as("sounds")
@dataclass(frozen=True, kw_only=True)
class SoundFormat(FileFormat, SequenceFormat):
    """Sound files, their bytes, or waveforms. A raw input is one channel's samples, from -1 to 1.

    Zeros at the end of a waveform are padding, so one tensor (clips, samples) holds any lengths.

    Args:
        rate: The samples in a second. Files are resampled to it, and waveforms must have it.
        whole_seconds: Run each clip padded to its own next whole second, whatever its batch. This
            is for a model that, unlike a pretrained one, does not mask the padding.
    """

    file_kind: ClassVar[FileKind] = FileKind("sound", is_sound, "audio")
    has_one_width: ClassVar[bool] = False
    rate: int
    whole_seconds: bool = False

    def __post_init__(self) -> None:
        require_count("rate", self.rate)

    def read(self, inputs: object, **options: str | None) -> Tensor:
        return self._padded(list(self._waveforms(inputs)))

    def read_batches(self, inputs: object, **options: str | None) -> Iterator[Tensor]:
        clips, longest = list[Tensor](), 0
        for clip in self._waveforms(inputs):
            if clips and (len(clips) + 1) * max(longest, len(clip)) > _SAMPLES_AT_A_TIME:
                yield self._padded(clips)
                clips, longest = [], 0
            clips.append(clip)
            longest = max(longest, len(clip), self.rate)
        yield self._padded(clips)

    def batches_by_length(self, raw: Any, size: int) -> Iterator[tuple[Tensor, Batch]]:
        lengths, order = clip_lengths(raw).sort(stable=True)
        lengths, start = lengths + (-lengths % self.rate if self.whole_seconds else 0), 0
        stretch = 1 if self.whole_seconds else _MOST_STRETCH
        while start < len(order):
            limit = max(self.rate, stretch * int(lengths[start]))
            end = start + int((lengths[start : start + size] <= limit).sum())
            yield order[start:end], raw[order[start:end], : int(lengths[end - 1])]
            start = end

    def example_inputs(self) -> Tensor:
        generator, seconds = torch.Generator().manual_seed(0), (1.5, 0.3, 1.2)
        noises = [torch.rand(int(s * self.rate), generator=generator) - 0.5 for s in seconds]
        return self._padded(noises)

    def _padded(self, clips: list[Tensor]) -> Tensor:
        batch = pad_sequence(clips, batch_first=True)
        return F.pad(batch, (0, -batch.shape[1] % self.rate)) if self.whole_seconds else batch

    def each_of(self, inputs: Any) -> Iterable[Any]:
        if isinstance(inputs, Tensor | np.ndarray) and inputs.ndim == 1:
            return [inputs]
        if isinstance(inputs, Tensor | np.ndarray) and inputs.shape[-1:] <= (_MOST_CHANNELS,):
            raise InputError(
                f"A batch of sounds has the shape (clips, samples), not {tuple(inputs.shape)}. If "
                "this is one sound with several channels, give their mean."
            )
        return super().each_of(inputs)

    def _waveforms(self, inputs: object) -> Iterator[Tensor]:
        for place, clip in enumerate(map(as_path, self._sources(inputs)), 1):
            name = clip if isinstance(clip, Path) else f"Sound {place}"
            if isinstance(clip, Path | bytes | io.IOBase):
                with required(name, "sound"):
                    clip = samples_of(clip, self.rate)
            clip = torch.from_numpy(clip.copy()) if isinstance(clip, np.ndarray) else clip
            is_waveform = isinstance(clip, Tensor) and clip.ndim == 1 and clip.is_floating_point()
            if not (is_waveform and len(clip) and clip.isfinite().all()):
                raise InputError(
                    f"{name} is neither a file nor a waveform. A waveform is an array of finite "
                    f"floats from -1 to 1, with one axis and {self.rate} samples for each second."
                )
            yield clip.detach().to("cpu", torch.float32)


def clip_lengths(waveforms: Tensor) -> Tensor:
    """The samples of each row before its padding. A silent clip has one."""
    places = torch.arange(1, waveforms.shape[1] + 1, dtype=torch.int32, device=waveforms.device)
    return places.where(waveforms != 0, 1).amax(1).long()
