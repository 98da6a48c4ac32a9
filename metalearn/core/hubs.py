"""Importing the optional model libraries, and explaining what they fail to load."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from metalearn.core.errors import InputError, MetalearnError, first_line


def model_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"This model needs {name}. Run: pip install {name}, or install metalearn's extra "
            "'pretrained'."
        ) from error


@contextmanager
def loading_model(name: str) -> Iterator[None]:
    try:
        yield
    except MetalearnError:
        raise
    except Exception as error:  # each library and hub raises its own kinds
        raise InputError(
            f"The model {name!r} cannot be loaded ({first_line(error)[:160]}). Name "
            "torchvision/MODEL, timm/MODEL, a Hugging Face repository or a folder; a name needs "
            "the network once."
        ) from error


def tokenizer_of(name: str) -> Any:
    with loading_model(name):
        loader = model_library("transformers").AutoTokenizer
        return loader.from_pretrained(name, trust_remote_code=False)
