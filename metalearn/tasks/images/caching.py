"""Keeping decoded images on disk until their files change."""

import hashlib
import logging
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np

from metalearn.core.files import atomic_write, cache_folder, made_once

log = logging.getLogger(__name__)

#: The pixels of all images, and a text about each.
Decoded: TypeAlias = tuple[np.ndarray, list[str]]
_FORMAT = 3


def decoded_once(
    group: str, files: Iterable[Path], settings: object, decode: Callable[[], Decoded]
) -> Decoded:
    cache = cache_folder() / group / f"{_fingerprint(files, settings)}.npz"
    with made_once(cache):
        damage = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with suppress(*damage), np.load(cache) as stored:
            return stored["pixels"], stored["texts"].tolist()
        log.info("Decoding the images, once, into %s", cache.parent)
        pixels, texts = decode()
        try:
            with atomic_write(cache) as scratch, scratch.open("wb") as file:
                np.savez(file, format=_FORMAT, pixels=pixels, texts=texts)
        except OSError as error:
            log.warning(
                "They are not cached (%s). Set METALEARN_CACHE to a writable folder.", error
            )
        return pixels, texts


def _fingerprint(files: Iterable[Path], settings: object) -> str:
    digest = hashlib.sha256(repr((_FORMAT, settings)).encode())
    for file in files:
        try:
            found = file.stat()
            # A copy can keep the time of modification, but not the time of change.
            facts = found.st_size, found.st_mtime_ns, found.st_ctime_ns
        except OSError:
            facts = 0, 0, 0
        digest.update(ascii((file.absolute(), facts)).encode())
    return digest.hexdigest()[:24]
