"""Importing optional libraries, and loading models from them with clear errors."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from metalearn.core.errors import InputError, MetalearnError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

#: For a model that states no limit, such as one with relative positions.
_USUAL_LENGTH = 512
#: A tokenizer without a limit states a huge one.
_NO_LIMIT = 10**9


def optional_library(name: str, extra: str = "pretrained", package: str = "") -> ModuleType:
    """``package`` is what pip installs, if that is not ``name``."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"This needs {name}. Run: pip install {package or name}, or install metalearn's extra "
            f"{extra!r}."
        ) from error


@contextmanager
def loading_model(name: str) -> Iterator[None]:
    try:
        yield
    except MetalearnError:
        raise
    except Exception as error:  # each library and hub raises its own kinds
        advice = "Check its files, or choose another model."
        if isinstance(error, OSError):
            advice = (
                "Name torchvision/MODEL, timm/MODEL, a Hugging Face repository or a folder; a name "
                "needs the network once."
            )
        cause = " ".join(str(error).split())[:200] or first_line(error)
        raise InputError(f"The model {name!r} cannot be loaded ({cause}). {advice}") from error


def model_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """A file of a Hugging Face repository or a model's folder, if it has that file."""
    try:
        found = optional_library("transformers").utils.cached_file(name, file, revision=revision)
    except OSError:
        return None
    return Path(found) if found else None


def model_json(name: str, file: str, revision: str | None = None) -> Any:
    path = model_file(name, file, revision)
    return path and json.loads(path.read_text(encoding="utf-8"))


def tokenizer_of(name: str) -> "PreTrainedTokenizerBase":
    """A tokenizer that suits the model, with the model's own limit as its ``model_max_length``."""
    with loading_model(name):
        transformers = optional_library("transformers")
        own = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        rows, positions = _embedding_sizes(name)
    # Without its files, transformers makes a tokenizer of only special tokens and a word prefix.
    if len(ids := set(own.get_vocab().values()) - set(own.added_tokens_decoder)) <= 1:
        raise InputError(
            f"{name} has no vocabulary, so every word would be unknown. Save the model's tokenizer "
            "there too, with tokenizer.save_pretrained(folder)."
        )
    if max(ids) >= rows > 0:
        raise InputError(
            f"The tokenizer of {name} has {max(ids) + 1} tokens, but the model knows only {rows}. "
            "Save the tokenizer that the model was trained with."
        )
    limits = [limit for limit in (own.model_max_length, positions) if 0 < limit < _NO_LIMIT]
    own.model_max_length, own.padding_side = min(limits, default=_USUAL_LENGTH), "right"
    return own


def _embedding_sizes(name: str) -> tuple[int, int]:
    """The numbers of tokens and of positions that a model has. An unknown one is 0."""
    transformers = optional_library("transformers")
    if (model_json(name, "config.json") or {}).get("model_type") not in transformers.CONFIG_MAPPING:
        return 0, 0  # only a tokenizer, or that of a model with code of its own
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    rows, positions = (
        getattr(config, n, 0) or 0 for n in ("vocab_size", "max_position_embeddings")
    )
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config, trust_remote_code=False).named_modules()
    for path, layer in layers:
        is_table = isinstance(layer, torch.nn.Embedding) and path.endswith(".position_embeddings")
        if is_table and layer.padding_idx is not None:  # RoBERTa counts from after that row
            positions = layer.num_embeddings - layer.padding_idx - 1
    return rows, positions
