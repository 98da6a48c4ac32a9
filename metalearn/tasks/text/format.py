"""The input format of texts."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_count
from metalearn.core.hubs import optional_library, tokenizer_of
from metalearn.core.trees import Batch
from metalearn.core.wording import setting
from metalearn.tasks.images.decoding import is_image
from metalearn.tasks.input_format import Examples, ItemFormat, SequenceFormat, stored_as
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.reading import TableReader, is_frame, read_parts, read_table
from metalearn.tasks.tables.settings import Reading

log = logging.getLogger(__name__)

_TEXTS_AT_A_TIME = 1024


@stored_as("text")
@dataclass(frozen=True, kw_only=True)
class TextFormat(ItemFormat, SequenceFormat, TableReader):
    """Strings, or a table with a column of them. Raw inputs are token ids and their mask.

    As an input, a ``str`` is always a text, and a ``Path`` is a table.

    Args:
        tokenizer: The content of a ``tokenizer.json``, which also truncates and pads.
        legacy: Read files as before format 3, when it was trained.
    """

    tokenizer: str = field(repr=False)
    text_column: str = "text"
    label_column: str = "label"
    legacy: bool = False

    @classmethod
    def of_model(cls, name: str, length: int | None = None) -> Self:
        """With a Hugging Face model's tokenizer. It cuts at ``length`` or the model's own limit."""
        own = tokenizer_of(name)
        if (tokenizer := getattr(own, "backend_tokenizer", None)) is None:
            raise InputError(f"{name} has no tokenizer.json to store. Choose a model that has.")
        length = own.model_max_length if length is None else length
        require_count("length", length, minimum=tokenizer.num_special_tokens_to_add(False) + 1)
        tokenizer.enable_truncation(min(length, own.model_max_length))
        tokenizer.enable_padding(pad_id=own.pad_token_id or 0, pad_token=own.pad_token or "")
        return cls(tokenizer=tokenizer.to_str())

    def with_columns(self, **options: str | None) -> Self:
        text = options.get("text_column") or self.text_column
        label = options.get("label_column") or self.label_column
        return replace(self, text_column=text, label_column=label)

    def read(self, inputs: object, **options: str | None) -> dict[str, Tensor]:
        return self.padded(self.tokens_of(self._texts_in(inputs, options)))

    def read_batches(self, inputs: object, **options: str | None) -> Iterator[dict[str, Tensor]]:
        tokens = self.tokens_of(self._texts_in(inputs, options))
        longest = max(map(len, tokens))
        for start in range(0, len(tokens), _TEXTS_AT_A_TIME):
            yield self.padded(tokens[start : start + _TEXTS_AT_A_TIME], longest)

    def list_labelled(self, labelled: object, **options: str | None) -> Examples:
        if isinstance(labelled, tuple) and len(labelled) == 2:
            return self._texts_in(labelled[0], options), labelled[1]
        if isinstance(labelled, Mapping) and {self.text_column, self.label_column} - set(labelled):
            groups = {label: self._texts_in(texts, {}) for label, texts in labelled.items()}
            names = [label for label, texts in groups.items() for _ in texts]
            return [text for texts in groups.values() for text in texts], names
        cells = self.open_table(labelled, **options)
        titles = self._titles(cells, options, "text", "label")
        texts, labels = cells.texts(titles[0]), cells.labels(titles[1])
        if all(label == "" for label in labels):
            raise InputError(f"{cells.origin} has no row with a label. Fill some in.")
        if lines := cells.lines[[label == "" for label in labels]].tolist():
            log.warning("Left out, without a label: lines %s.", listing(lines))
        kept = [row for row, label in enumerate(labels) if label != ""]
        return [texts[row] for row in kept], [labels[row] for row in kept]

    def read_class_names(self, classes: Sequence[str]) -> dict[str, Tensor]:
        """A name such as ``lost_card`` or ``LostCard`` becomes its words."""
        spaced = (re.sub(r"[_/.-]+|(?<=[a-z])(?=[A-Z])", " ", name) for name in classes)
        return self.padded(self.tokens_of(list(spaced), warn=False))

    def batches_by_length(self, raw: Any, size: int) -> Iterator[tuple[Tensor, Batch]]:
        """Sort the texts by length, and pad each batch only to its own longest."""
        lengths = raw["attention_mask"].sum(1)
        for rows in lengths.argsort(stable=True).split(size):
            longest = int(lengths[rows[-1]])
            yield rows, {name: tensor[rows, :longest] for name, tensor in raw.items()}

    def example_inputs(self) -> dict[str, Tensor]:
        return self.padded(self.tokens_of(["one two three", "a", "a text of five"], warn=False))

    def tokens_of(self, texts: Sequence[str], *, warn: bool = True) -> list[np.ndarray]:
        tokens, truncated = list[np.ndarray](), 0
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            for found in self._tokenizer.encode_batch(texts[start : start + _TEXTS_AT_A_TIME]):
                # Some tokenizers give no token for an empty text, but a model needs one.
                tokens.append(np.array(found.ids[: sum(found.attention_mask)] or [self._pad], "i4"))
                truncated += bool(found.overflowing)
        if warn and (empty := texts.count("")):
            log.warning("%d of %d texts are empty, and count like any other.", empty, len(texts))
        if warn and truncated:
            counts = truncated, len(texts), self._tokenizer.truncation["max_length"]
            log.warning("%d of %d texts were truncated to their first %d tokens.", *counts)
        return tokens

    def padded(self, tokens: Sequence[np.ndarray], length: int = 0) -> dict[str, Tensor]:
        lengths = torch.tensor(list(map(len, tokens)))
        mask = torch.arange(length or int(lengths.max())) < lengths.unsqueeze(1)
        ids = torch.full(mask.shape, self._pad)
        ids[mask] = torch.from_numpy(np.concatenate(tokens)).long()
        return {"input_ids": ids, "attention_mask": mask.long()}

    def open_table(self, source: object, **options: str | None) -> Cells:
        return read_table(source, self._reading(source, options))

    def open_parts(self, source: Path, **options: str | None) -> Iterator[Cells]:
        return read_parts(source, self._reading(source, options))

    def _reading(self, source: object, options: Mapping[str, str | None]) -> Reading:
        if isinstance(source, str | Path) and (is_image(Path(source)) or Path(source).is_dir()):
            raise InputError(f"This model takes texts, but {source} is not a table of them.")
        own, legacy = self.with_columns(**options), self.legacy
        names = own.text_column, own.label_column
        return Reading(names, options, of_texts=True, legacy=legacy)

    def _titles(self, cells: Cells, options: Mapping[str, str | None], *roles: str) -> list[str]:
        """A table that lacks the training data's column may have one with the usual name."""
        stored = {"text": self.text_column, "label": self.label_column}
        usual = {r: r if stored[r] not in cells and r in cells else stored[r] for r in roles}
        return titles_in(cells, {r: options.get(f"{r}_column") or usual[r] for r in roles})

    def _texts_in(self, inputs: object, options: Mapping[str, str | None]) -> list[str]:
        if isinstance(inputs, Path | Cells) or is_frame(inputs):
            cells = self.open_table(inputs, **options)
            cells.report_skipped()
            return cells.texts(self._titles(cells, options, "text")[0])
        several = inputs if isinstance(inputs, Iterable) else [inputs]
        if not (items := [inputs] if isinstance(inputs, str | Mapping) else list(several)):
            raise InputError("There are no texts. Give at least one.")
        texts = []
        for place, item in enumerate(items, 1):
            if isinstance(item, Path):
                texts += self._texts_in(item, options)
            elif isinstance(item, str):
                texts.append(unicodedata.normalize("NFC", item.strip()))
            else:
                raise InputError(f"Text {place} is {item!r:.40}. Give strings, '' for no text.")
        return texts

    @cached_property
    def _tokenizer(self) -> Any:
        return optional_library("tokenizers").Tokenizer.from_str(self.tokenizer)

    @cached_property
    def _pad(self) -> int:
        return self._tokenizer.padding["pad_id"]


def titles_in(cells: Cells, names: Mapping[str, str]) -> list[str]:
    """The titles of some columns, whose ``names`` are given by role, such as ``"text"``."""
    for role, name in names.items():
        if name not in cells:
            fix = f"It has {listing(cells.names)}. Name one with {setting(f'data.{role}_column')}"
            raise InputError(f"{cells.origin} has no column {name!r}. {fix}.")
    if len(set(titles := list(map(cells.title, names.values())))) < len(titles):
        raise InputError(f"The columns {listing(titles)} must differ. Name another.")
    return titles
