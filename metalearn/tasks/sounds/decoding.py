"""From a sound file, as people have them, to one channel at one sampling rate."""

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from metalearn.core.hubs import optional_library
from metalearn.tasks.files import Unreadable

if TYPE_CHECKING:
    from soundfile import SoundFile

Source: TypeAlias = Path | bytes | io.IOBase

#: A small file can state any length or rate, and the whole clip is decoded into memory.
_MOST_HOURS, _MOST_SAMPLES = 4, 2**31
_SUFFIXES = ".wav .wave .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .caf .w64"
#: A program that writes to a pipe cannot know the size of its samples, and states one above this.
_UNKNOWN_SIZE = 0x7F000000


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES.split()


def samples_of(source: Source, rate: int) -> np.ndarray:
    """The mean of a file's channels at this rate, in float32. It may raise ``Unreadable``."""
    soundfile, soxr = (optional_library(name, "audio") for name in ("soundfile", "soxr"))
    try:
        if not (content := _content_of(source)):
            raise Unreadable("it is empty")
        with soundfile.SoundFile(stream := io.BytesIO(content)) as file:
            if file.frames > _MOST_HOURS * 3600 * file.samplerate:
                raise Unreadable(f"it states no length, or one above {_MOST_HOURS} hours")
            if file.frames * file.channels > _MOST_SAMPLES:
                raise Unreadable(f"its channels have more than {_MOST_SAMPLES:,} samples")
            channels = file.read(file.frames, dtype="float32", always_2d=True).T
            samples = sum(channels[1:], channels[0]) / len(channels)  # ten times as fast as mean
            _require_whole(file, len(samples), content, stream.read())
    except soundfile.LibsndfileError as error:
        raise Unreadable("it is damaged, or not WAV, FLAC, MP3 or Ogg") from error
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from error
    if not len(samples):
        raise Unreadable("it has no samples")
    if not np.isfinite(samples).all():
        raise Unreadable("some of its samples are not finite")
    # Zeros at the end count as padding, and the resampler would turn some into rounding noise.
    samples = soxr.resample(np.trim_zeros(samples, "b"), file.samplerate, rate)
    return samples if len(samples) else np.zeros(1, np.float32)


def _content_of(source: Source) -> bytes:
    if not isinstance(source, Path):
        return source if isinstance(source, bytes) else source.read()
    if source.exists() and not source.is_file():  # reading a pipe or a device may never end
        raise Unreadable("it is not a regular file")
    return source.read_bytes()


def _require_whole(file: "SoundFile", count: int, content: bytes, unread: bytes) -> None:
    """libsndfile returns what it can of a damaged file. Only its log and the counts show that."""
    log = file.extra_info
    sizes = re.findall(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", log)
    # Some writers count the header in that size, and voice messages often lack the last flag.
    is_cut = any(int(found) + 64 < int(stated) < _UNKNOWN_SIZE for stated, found in sizes)
    is_cut |= "lacks an end-of-stream bit" in log and "Junk after the last page" in log
    # Without a Xing header, an MP3's length is only an estimate, at which reading stops.
    is_exact = file.format != "MP3" or re.search(rb"\0{7}(Xing|Info)\0{3}", content)
    if is_cut or (is_exact and count < 0.99 * file.frames):
        raise Unreadable("a part of it is missing")
    if file.format in ("MP3", "OGG") and len(unread) > 4096 and b"APETAGEX" not in unread:
        raise Unreadable("it goes on after its stated length, so convert it to FLAC or WAV")
