"""``Texts``: tasks from a table of labelled texts."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.introspection import show_inherited_arguments
from metalearn.tasks.classes import ClassTasks
from metalearn.tasks.source import PreprocessingSource
from metalearn.tasks.splits import Findings, held_out_splits, warn_of_copies
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.text.format import TextFormat, column_of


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
        length: Longer texts are truncated to this many tokens.
        encoding: A text file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        sheet: A workbook's sheet, if several have the columns.
    """

    def __init__(
        self,
        root: Any,
        *,
        text_column: str = "text",
        label_column: str = "label",
        group_column: str | None = None,
        tokenizer: str | Path | None = None,
        length: int = 128,
        encoding: str | None = None,
        sheet: str | None = None,
        held_out: float = 0.2,
        split_seed: int = 0,
        **options: Any,
    ) -> None:
        roles = {"text": text_column, "label": label_column, "group": group_column}
        names = {role: str(name) for role, name in roles.items() if name is not None}
        cells = read_table(
            root, expected=names.values(), encoding=encoding, sheet=sheet, of_texts=True
        )
        titles = [column_of(cells, name, role) for role, name in names.items()]
        if len(set(titles)) < len(titles):
            raise InputError(f"The columns {listing(titles)} must differ. Name another.")
        texts, labels, *groups = map(cells.texts, titles)
        findings = Findings()
        unlabelled = (
            str(line) for line, label in zip(cells.lines, labels, strict=True) if not label
        )
        findings.leave_out("lines without a label", *unlabelled)
        rows = sorted((label, text) for label, text in zip(labels, texts, strict=True) if label)
        self._texts = [text for _, text in rows]
        self._digest = hashlib.sha256(ascii(rows).encode()).hexdigest()[:16]
        given = (
            _splits_by_group(labels, groups[0], held_out, split_seed, findings) if groups else {}
        )
        sizes = Counter(label for label, _ in rows)
        super().__init__(
            sizes, given, findings, held_out=held_out, split_seed=split_seed, **options
        )
        split_of = {label: split for split, members in self._splits.items() for label in members}
        used = ((label, text) for label, text in rows if text and label in split_of)
        warn_of_copies(((f"{t:.30} in {c}", split_of[c], t) for c, t in used), "texts")
        self._length, self._given_tokenizer = length, tokenizer
        self._columns = {"text_column": titles[0], "label_column": titles[1]}
        self._form: TextFormat | None = None
        self._tokenizer: object = None
        if tokenizer is not None:
            self.use_preprocessing({})

    def use_preprocessing(self, preprocessing: Mapping[str, Any]) -> None:
        if (name := self._given_tokenizer or preprocessing.get("tokenizer")) is None:
            raise InputError("The model takes images, but the data is text. Choose a text model.")
        if name != self._tokenizer:
            self._form = TextFormat.of_model(str(name), self._length, **self._columns)
            self._tokenizer, self._tokens = name, self._form.tokens_of(self._texts)
            self._longest = max(map(len, self._tokens))

    def make_input_format(self) -> TextFormat:
        if self._form is None:
            raise InputError(
                "Texts has no tokenizer. Give it tokenizer=NAME, the name of a Hugging Face model."
            )
        return self._form

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"content": self._digest}

    def _read_examples(self, numbers: Tensor) -> dict[str, Tensor]:
        # Every task is padded alike, so that tasks can be batched.
        form = self.make_input_format()
        return form.padded([self._tokens[number] for number in numbers.tolist()], self._longest)


def _splits_by_group(
    labels: Sequence[str], groups: Sequence[str], share: float, seed: int, findings: Findings
) -> dict[str, str]:
    groups_of = defaultdict(set)
    for label, group in zip(labels, groups, strict=True):
        if label:
            groups_of[label].add(group)
    if mixed := [label for label, found in groups_of.items() if len(found) > 1]:
        raise InputError(
            f"The classes {listing(mixed, 3)} are in more than one group, but whole classes must "
            "be held out. Give each class one group, or leave group_column out."
        )
    names = set().union(*groups_of.values())
    splits = held_out_splits(names, {}, share=share, seed=seed, at_least=1, what="groups")
    findings.lines.append(
        f"Groups to validate on: {listing(splits['val'])}. To test on: {listing(splits['test'])}."
    )
    split_of = {group: split for split, members in splits.items() for group in members}
    return {label: split_of[group] for label, (group,) in groups_of.items()}


show_inherited_arguments(Texts)
