"""``Texts``: tasks from a table of labelled texts."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.names import name_key
from metalearn.core.targets.base import Label
from metalearn.core.targets.labels import names_of
from metalearn.tasks.classes import ClassTasks
from metalearn.tasks.source import PreprocessingSource, remembering_arguments
from metalearn.tasks.splits import Findings, held_out_splits, one_for_each
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.settings import Reading
from metalearn.tasks.text.format import TextFormat, titles_in


@remembering_arguments
class Texts(ClassTasks, PreprocessingSource):
    """Tasks from labelled texts, as a dict of ``input_ids`` and ``attention_mask``.

    Whole classes are held out for validation and for the test.

    Args:
        root: A CSV, TSV, xlsx, Parquet or JSON Lines file, or a DataFrame.
        text_column: The column of the texts.
        label_column: The column of their classes.
        group_column: A column that groups the classes, such as a domain. Whole groups are then held
            out.
        tokenizer: The Hugging Face model whose tokenizer to use. By default that of the
            ``Pretrained`` model that is trained.
        length: Longer texts are truncated to this many tokens. By default the model's own length.
        encoding: A text file's encoding, if it is not UTF-8 or UTF-16.
        sheet: A workbook's sheet, if several have the columns.
        strict: With ``False``, what is doubtful in the file is only a warning, as for ``Table``.
        legacy: Read the file as runs before format 3 did. Resuming such a run sets it.
    """

    def __init__(
        self,
        root: object,
        *,
        text_column: str = "text",
        label_column: str = "label",
        group_column: str | None = None,
        tokenizer: str | Path | None = None,
        length: int | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        strict: bool = True,
        legacy: bool = False,
        held_out: float = 0.2,
        split_seed: int = 0,
        **options: Any,
    ) -> None:
        roles = {"text": text_column, "label": label_column, "group": group_column}
        names = {role: str(name) for role, name in roles.items() if name is not None}
        how = options | {"encoding": encoding, "sheet": sheet}
        reading = Reading(names.values(), how, of_texts=True, strict=strict, legacy=legacy)
        cells = read_table(root, reading)
        titles = titles_in(cells, names)
        labels = cells.labels(titles[1])
        texts, *groups = map(cells.texts, titles[::2])
        findings, lines = Findings(), zip(cells.lines, labels, strict=True)
        findings.leave_out("lines without a label", *(str(n) for n, label in lines if label == ""))
        rows = sorted(row for row in zip(labels, texts, strict=True) if row[0] != "")
        self._texts = [text for _, text in rows]
        self._digest = hashlib.sha256(ascii(rows).encode()).hexdigest()[:16]
        given = _group_splits(labels, groups[0], held_out, split_seed, findings) if groups else {}
        contents = ((f"{text:.30} in {label}", name_key(text)) for label, text in rows)
        options |= {"held_out": held_out, "split_seed": split_seed}
        super().__init__([label for label, _ in rows], contents, given, findings, **options)
        self._length, self._given_tokenizer, self._legacy = length, tokenizer, legacy
        self._columns = {"text_column": titles[0], "label_column": titles[1]}
        self._tokenizer: object = tokenizer
        vars(self).pop("_tokenized", None)  # resuming an older run calls this a second time

    def use_preprocessing(self, preprocessing: Mapping[str, object]) -> None:
        """The model's ``tokenizer`` is a name, or the ``TextFormat`` that a run has stored."""
        offered = preprocessing.get("tokenizer")
        chosen = offered if isinstance(offered, TextFormat) else self._given_tokenizer or offered
        if chosen is None:
            raise InputError("The model does not take the data's texts. Choose a text model.")
        if chosen != self._tokenizer:
            self._tokenizer = chosen
            vars(self).pop("_tokenized", None)

    def make_input_format(self) -> TextFormat:
        return self._tokenized[0]

    @cached_property
    def _tokenized(self) -> tuple[TextFormat, list[np.ndarray], int]:
        """The format, each text's tokens, and the most tokens in a text."""
        if (own := self._tokenizer) is None:
            raise InputError("Texts has no tokenizer. Give it a model's, as tokenizer=NAME.")
        form = own if isinstance(own, TextFormat) else TextFormat.of_model(str(own), self._length)
        tokens = form.tokens_of(self._texts)
        form = replace(form.with_columns(**self._columns), legacy=self._legacy)
        return form, tokens, max(map(len, tokens))

    def read_examples(self, numbers: Tensor, key: int | None = None) -> dict[str, Tensor]:
        form, tokens, longest = self._tokenized
        own = [tokens[number] for number in numbers.tolist()]
        # Only tasks of one width can be batched, so widths come in steps of 128 tokens.
        return form.padded(own, min(longest, 128 * math.ceil(max(map(len, own)) / 128)))


def _group_splits(
    labels: Sequence[Label], groups: Sequence[str], share: float, seed: int, findings: Findings
) -> dict[str, str]:
    pairs = ((n, g) for own, g in zip(labels, groups, strict=True) for n in names_of(own) if n)
    group_of = one_for_each(pairs, "group", "Give each class one group, or leave group_column out")
    splits = held_out_splits(set(group_of.values()), {}, share, seed, "groups", at_least=1)
    val, test = listing(splits["val"]), listing(splits["test"])
    findings.lines.append(f"Groups to validate on: {val}. To test on: {test}.")
    split_of = {group: split for split, members in splits.items() for group in members}
    return {label: split_of[group] for label, group in group_of.items()}


show_inherited_arguments(Texts)
