"""Refusing to import what a stored file names, unless it is harmless or the user vouches for it."""

import importlib
import inspect
import re
from collections.abc import Iterable

import torch

from metalearn.core.errors import InputError, listing
from metalearn.core.wording import worded

_PUBLIC_NAME = re.compile(r"(metalearn(?:\.(?:nn|inner|models|rl))?)\.(\w+)")
_HARMLESS = re.compile(
    r"metalearn\.tasks\.Oscillators\.objective|collections\.OrderedDict|torch\.tensor"
    r"|torch\.nn\.([A-Z]\w*|functional\.([a-z]\w*_loss|\w*cross_entropy\w*|kl_div))"
)


def require_trust(paths: Iterable[str], file: object, trust_code: bool) -> None:
    foreign = dict.fromkeys(path for path in paths if not _is_trusted(path))
    if foreign and not trust_code:
        raise InputError(
            f"{file} names {listing(foreign)}, and loading it would run that code. If you trust "
            f"the file, add {worded(python='trust_code=True', command='--trust-code')}."
        )


def _is_trusted(path: str) -> bool:
    """Torch's layers and losses, and our public modules and update rules."""
    if not (match := _PUBLIC_NAME.fullmatch(path)):
        return bool(_HARMLESS.fullmatch(path))
    module = importlib.import_module(match[1])
    found = getattr(module, match[2]) if match[2] in module.__all__ else None
    is_rule = match[1] == "metalearn.inner"
    return inspect.isclass(found) and (is_rule or issubclass(found, torch.nn.Module))
