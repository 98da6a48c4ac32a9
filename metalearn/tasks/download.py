"""Fetching a file that is kept only if it is the right one."""

import hashlib
import http.client
import logging
import shutil
import urllib.request
from pathlib import Path

from metalearn.core.errors import InputError
from metalearn.core.files import atomic_write

log = logging.getLogger(__name__)


def download(url: str, destination: Path, *, md5: str, by_hand: str) -> None:
    """Save ``url`` as ``destination``. ``by_hand`` tells the user what to do if that fails."""
    log.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=30) as reply, atomic_write(destination) as scratch:
            with scratch.open("wb") as file:
                shutil.copyfileobj(reply, file)
            content = scratch.read_bytes()
            if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
                is_page = content.lstrip().startswith(b"<")
                got = "a web page" if is_page else f"{len(content)} bytes with the wrong checksum"
                raise InputError(f"{url} gave {got}, so nothing was kept. {by_hand}")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {url} ({error}). {by_hand}") from error
