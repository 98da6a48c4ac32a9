"""Sending the package's messages to standard error."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from metalearn.core.wording import for_a_command


@contextmanager
def messages_to_stderr(flags: Collection[str] = ()) -> Iterator[None]:
    """Once, however often it is entered, and only from a job's first rank.

    They are worded for a command, which takes the settings ``flags`` as ``--flags``.
    """
    logger, handler = logging.getLogger("metalearn"), logging.StreamHandler()
    level, is_first = logger.level, os.environ.get("RANK", "0") == "0"
    if not logger.handlers:
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_first else logging.ERROR)
    try:
        with for_a_command(flags):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
