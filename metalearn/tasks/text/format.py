"""The input format of texts."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_count
from metalearn.core.hubs import model_library, tokenizer_of
from metalearn.core.wording import setting, worded
from metalearn.tasks.images.decoding import is_image
from metalearn.tasks.input_format import (
    ExportNotes,
    FormatWithExportNotes,
    ItemFormat,
    SequenceFormat,
    stored_as,
)
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.reading import TableReader, read_table

log = logging.getLogger(__name__)

_TEXTS_AT_A_TIME = 1024
_TABLE_NAME = re.compile(r"(?i).*\.(csv|tsv|xlsx|parquet|jsonl|ndjson)")


@stored_as("text")
@dataclass(frozen=True, kw_only=True)
class TextFormat(ItemFormat, SequenceFormat, TableReader, FormatWithExportNotes):
    """Strings, or a table with a column of them. Raw inputs are token ids and their mask.

    Args:
        tokenizer: The content of a ``tokenizer.json``, which also truncates and pads.
    """

    tokenizer: str = field(repr=False)
    text_column: str = "text"
    label_column: str = "label"

    @classmethod
    def of_model(cls, name: str, length: int = 128, **columns: str) -> Self:
        """With the tokenizer of a Hugging Face model, cut to ``length`` tokens at most."""
        own = tokenizer_of(name)
        if (tokenizer := getattr(own, "backend_tokenizer", None)) is None:
            raise InputError(f"{name} has no tokenizer.json to store. Choose a model that has.")
        require_count("length", length, minimum=tokenizer.num_special_tokens_to_add(False) + 1)
        tokenizer.enable_truncation(min(length, own.model_max_length))
        tokenizer.enable_padding(pad_id=own.pad_token_id or 0, pad_token=own.pad_token or "")
        return cls(tokenizer=tokenizer.to_str(), **columns)

    def with_columns(self, **options: Any) -> Self:
        return replace(self, **{k: v for k, v in options.items() if k.endswith("_column")})

    def read(self, inputs: Any, **options: Any) -> dict[str, Tensor]:
        tokens = self.tokens_of(self._texts_in(inputs, options))
        return self.padded(tokens)

    def read_batches(self, inputs: Any, **options: Any) -> Iterator[dict[str, Tensor]]:
        tokens = self.tokens_of(self._texts_in(inputs, options))
        longest = max(map(len, tokens))
        for start in range(0, len(tokens), _TEXTS_AT_A_TIME):
            yield self.padded(tokens[start : start + _TEXTS_AT_A_TIME], longest)

    def read_support(self, support: Any, **options: Any) -> tuple[Any, Any]:
        texts, labels = self.list_labelled(support, **options)
        return self.read(texts), labels

    def list_labelled(self, labelled: Any, **options: Any) -> tuple[list[str], Any]:
        if isinstance(labelled, tuple) and len(labelled) == 2:
            return self._texts_in(labelled[0], options), labelled[1]
        is_mapping = isinstance(labelled, Mapping)
        if is_mapping and not {self.text_column, self.label_column} <= labelled.keys():
            groups = {label: self._texts_in(texts, {}) for label, texts in labelled.items()}
            labels = [label for label, texts in groups.items() for _ in texts]
            return [text for texts in groups.values() for text in texts], labels
        cells = self.open_table(labelled, **options)
        titles = [self._column(cells, role, options) for role in ("text", "label")]
        if titles[0] == titles[1]:
            raise InputError(
                f"{titles[0]!r} cannot be both the texts and the labels. Name another."
            )
        texts, labels = map(cells.texts, titles)
        if not any(labels):
            raise InputError(f"{cells.origin} has no row with a label. Fill some in.")
        if lines := [line for line, label in zip(cells.lines, labels, strict=True) if not label]:
            log.warning("Left out, without a label: lines %s.", listing(lines))
        kept = [row for row, label in enumerate(labels) if label]
        return [texts[row] for row in kept], [labels[row] for row in kept]

    def read_class_names(self, classes: Sequence[str]) -> dict[str, Tensor]:
        """A name such as ``lost_card`` or ``LostCard`` becomes its words."""
        spaced = (re.sub(r"[_/.-]+|(?<=[a-z])(?=[A-Z])", " ", name) for name in classes)
        return self.padded(self.tokens_of(list(spaced), warn=False))

    def find_inputs(self, paths: Sequence[str]) -> Iterator[tuple[Any, dict[str, list[str]]]]:
        return ((Path(path), {}) for path in paths)

    def batches_by_length(self, raw: Any, size: int) -> Iterator[tuple[Tensor, Any]]:
        """Texts of like length go together, without the padding that none of them needs."""
        lengths = raw["attention_mask"].sum(1)
        for rows in lengths.argsort(stable=True).split(size):
            longest = int(lengths[rows[-1]])
            yield rows, {name: tensor[rows, :longest] for name, tensor in raw.items()}

    def example_inputs(self) -> dict[str, Tensor]:
        return self.padded(
            self.tokens_of(["one two three", "a", "a text of five words"], warn=False)
        )

    def export_notes(self) -> ExportNotes:
        return ExportNotes(files={"tokenizer.json": self.tokenizer})

    def tokens_of(self, texts: Sequence[str], *, warn: bool = True) -> list[np.ndarray]:
        tokens, truncated = list[np.ndarray](), 0
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            for found in self._tokenizer.encode_batch(texts[start : start + _TEXTS_AT_A_TIME]):
                # Some tokenizers give no token for an empty text, but a model needs one.
                tokens.append(np.array(found.ids[: sum(found.attention_mask)] or [self._pad], "i4"))
                truncated += bool(found.overflowing)
        if warn and (empty := texts.count("")):
            log.warning(
                "Warning: %d of %d texts are empty, and count like any other.", empty, len(texts)
            )
        if truncated and warn:
            log.warning(
                "Warning: %d of %d texts were truncated to their first %d tokens. To raise that "
                "limit, set %s.",
                *(truncated, len(texts), self._tokenizer.truncation["max_length"]),
                worded(python="`length`", command="data.length, or --length for a backbone"),
            )
        return tokens

    def padded(self, tokens: Sequence[np.ndarray], length: int = 0) -> dict[str, Tensor]:
        lengths = torch.tensor(list(map(len, tokens)))
        mask = torch.arange(length or int(lengths.max())) < lengths.unsqueeze(1)
        ids = torch.full(mask.shape, self._pad)
        ids[mask] = torch.from_numpy(np.concatenate(tokens)).long()
        return {"input_ids": ids, "attention_mask": mask.long()}

    def open_table(self, source: Any, **options: Any) -> Cells:
        if isinstance(source, str | Path) and (is_image(Path(source)) or Path(source).is_dir()):
            raise InputError(f"This model takes texts, but {source} is not a table of them.")
        own = self.with_columns(**options)
        how = {name: options.get(name) for name in ("encoding", "sheet")}
        return read_table(
            source, expected=[own.text_column, own.label_column], of_texts=True, **how
        )

    def _column(self, cells: Cells, role: str, options: Mapping[str, Any]) -> str:
        stored, given = getattr(self, f"{role}_column"), options.get(f"{role}_column")
        name = given or (role if stored not in cells and role in cells else stored)
        return column_of(cells, name, role)

    def _texts_in(self, inputs: Any, options: Mapping[str, Any]) -> list[str]:
        is_name = isinstance(inputs, str) and _TABLE_NAME.fullmatch(inputs)
        if is_name or isinstance(inputs, Path | Cells) or hasattr(inputs, "columns"):
            cells = self.open_table(inputs, **options)
            if lines := listing(cells.skipped.tolist()):
                log.warning(
                    "%s has no input in lines %s, so they get no answer.", cells.origin, lines
                )
            return cells.texts(self._column(cells, "text", options))
        texts: list[Any] = [inputs] if isinstance(inputs, str | Mapping) else list(inputs)
        if not texts:
            raise InputError("There are no texts. Give at least one.")
        for place, text in enumerate(texts, 1):
            if not isinstance(text, str):
                raise InputError(f"Text {place} is {text!r:.40}. Give strings, '' for no text.")
        return [unicodedata.normalize("NFC", text.strip()) for text in texts]

    @cached_property
    def _tokenizer(self) -> Any:
        return model_library("tokenizers").Tokenizer.from_str(self.tokenizer)

    @cached_property
    def _pad(self) -> int:
        return self._tokenizer.padding["pad_id"]


def column_of(cells: Cells, name: str, role: str) -> str:
    """The column's title, or an error that names the setting which chooses it."""
    if name not in cells:
        raise InputError(
            f"{cells.origin} has no column {name!r}. It has {listing(cells.names)}. Name one with "
            f"{setting(f'data.{role}_column')}."
        )
    return cells.title(name)
