"""Writing files atomically, and noticing when a cache or a file of tensors is damaged."""

import io
import os
import shutil
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from metalearn.core.errors import DamagedFile, InputError, first_line
from metalearn.core.trees import map_tensors

_DESCRIPTOR_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")
_DOS_FOLDER_FLAG = 0x10
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


def cache_folder() -> Path:
    """The folder for things that can be made again: decoded images and compiled code."""
    if chosen := os.environ.get("METALEARN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metalearn"


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a terminal or an open descriptor, such as ``/dev/stdout``."""
    is_descriptor = path.is_symlink() and path.absolute().parent.as_posix() in _DESCRIPTOR_FOLDERS
    return is_descriptor or path.is_fifo() or path.is_char_device()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path, whose content goes to ``path`` only if the block ends without error.

    A link stays a link, a file keeps its owner and permissions, and a stream is written to.
    """
    try:
        yield from _appended(path) if is_stream(path) else _replaced(path)
    except OSError as error:
        # A failed write names no file, or the scratch file, which the user does not know.
        if error.errno and (error.filename is None or str(error.filename).endswith(".part")):
            error.filename = str(path)
        raise


def _appended(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield (scratch := Path(folder, path.name))
        with scratch.open("rb") as written, path.open("ab") as stream:
            shutil.copyfileobj(written, stream)


def _replaced(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a folder or a device, so it cannot be written. Name a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # The name is cut, so that the scratch file's is within the system's limit.
    scratch = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        with suppress(OSError):  # there is no earlier file, or its file system has no permissions
            shutil.copymode(target, scratch)
            if hasattr(os, "chown"):
                os.chown(scratch, target.stat().st_uid, target.stat().st_gid)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def checksum(content: bytes | memoryview) -> str:
    """Eight hexadecimal digits. It notices accidents, and is no defence against tampering."""
    return f"{zlib.crc32(content):08x}"


@contextmanager
def write_cache(path: Path) -> Iterator[Path]:
    """``atomic_write``, which also stores the checksum for ``is_intact`` beside the file."""
    with atomic_write(path) as scratch:
        yield scratch
        with atomic_write(Path(f"{path}.crc32")) as beside:
            beside.write_text(checksum(scratch.read_bytes()))


def is_intact(path: Path) -> bool:
    """Whether the file exists, and is as ``write_cache`` wrote it."""
    try:
        return Path(f"{path}.crc32").read_bytes() == checksum(path.read_bytes()).encode()
    except OSError:
        return False


@contextmanager
def made_once(cached: Path) -> Iterator[None]:
    """Let one process at a time look for ``cached`` and make it, so that the others find it."""
    with ExitStack() as held:
        with suppress(OSError):  # a cache that cannot be written is reported where it is written
            cached.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(cached.with_suffix(".lock")))
        yield


def require_storable(value: Any, subject: str) -> None:
    """Refuse what ``read_tensors`` could not rebuild. ``subject`` starts the error message."""
    if isinstance(value, Mapping) or type(value) in (list, tuple, torch.Size):
        for part in value.items() if isinstance(value, Mapping) else value:
            require_storable(part, subject)
    elif type(value) not in _PLAIN and not isinstance(value, torch.Tensor):
        raise InputError(
            f"{subject} a {type(value).__name__}, which cannot be saved. Use tensors, Python "
            "numbers and strings, in plain dicts, lists and tuples."
        )


def write_tensors(path: Path, content: Mapping[str, object]) -> None:
    # torch.save would hide that a disk is full, so it writes to memory first.
    torch.save(map_tensors(torch.Tensor.cpu, content), buffer := io.BytesIO())
    with atomic_write(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def read_tensors(path: Path, advice: str) -> dict[str, Any]:
    """Load tensors and plain values without running code. ``advice`` ends the error message."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed")
            # torch checks no checksum, and does not read an entry that is marked as a folder.
            is_marked = any(m.external_attr & _DOS_FOLDER_FLAG for m in archive.infolist())
            if is_marked or archive.testzip() is not None:
                raise ValueError("its checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises every kind
        reason = "it holds code" if "Weights only" in str(error) else first_line(error)[:80]
        raise DamagedFile(f"{path} is not readable ({reason}). {advice}") from error
