"""Sending the package's messages to standard error."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def messages_to_stderr() -> Iterator[None]:
    """Once, however often it is entered, and only from a job's first rank."""
    logger, handler = logging.getLogger("metalearn"), logging.StreamHandler()
    level, is_first = logger.level, os.environ.get("RANK", "0") == "0"
    if not logger.handlers:
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_first else logging.ERROR)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
