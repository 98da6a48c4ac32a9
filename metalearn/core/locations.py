"""Finding the line of a user's code that a message should point to."""

import importlib.util
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary
from typing import Any

_torch: Any = importlib.util.find_spec("torch")  # the command line starts without importing it
PACKAGE, TORCH = f"{Path(__file__).parents[1]}/", f"{Path(_torch.origin).parent}/"
_INSTALLED, _STANDARD = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")


def users_line(frames: Iterable[FrameSummary]) -> str | None:
    """The innermost frame in the user's own files, or else in a library other than torch."""
    others = [f for f in frames if not f.filename.startswith((PACKAGE, TORCH, "<frozen", "<eval"))]
    own = [frame for frame in others if not frame.filename.startswith((_INSTALLED, _STANDARD))]
    found = own or [frame for frame in others if frame.filename.startswith(_INSTALLED)]
    return f"{found[-1].filename}, line {found[-1].lineno}" if found else None
