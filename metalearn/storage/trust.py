"""Refusing to import what a stored file names, unless it is ours or the user vouches for it."""

import re
from collections.abc import Iterable

from metalearn.core.errors import InputError, listing

_OURS = re.compile(
    r"metalearn\.(ANIL|BOIL|CAVIA|FOMAML|FineTune|IMAML|MAML|MAMLPlusPlus|MetaCurvature|MetaSGD"
    r"|ProtoMAML|ProtoNet|R2D2|Reptile|models\.(Conv4|MLP|Pretrained|ResNet12)"
    r"|inner\.(SGD|Adam|AdamW|RMSprop)|tasks\.Oscillators\.objective)"
    r"|torch\.nn\.([A-Z]\w*Loss|functional\.([a-z]\w*_loss|\w*cross_entropy\w*))"
)


def require_trust(paths: Iterable[str], file: object, trust_code: bool) -> None:
    if not trust_code and (foreign := [path for path in paths if not _OURS.fullmatch(path)]):
        raise InputError(
            f"{file} names {listing(foreign)}, and loading it would run that code. If you trust "
            "the file, add --trust-code, or trust_code=True in Python."
        )
