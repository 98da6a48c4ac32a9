"""Data sets with a file for each example, such as images: folder layouts and tables of paths."""

import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, quoted
from metalearn.core.targets.base import Label
from metalearn.core.wording import setting
from metalearn.tasks.files import entries_of, files_in
from metalearn.tasks.input_format import Examples, FoundInputs, ItemFormat
from metalearn.tasks.splits import SPLIT_WORDS, Findings
from metalearn.tasks.tables.reading import is_frame, read_table
from metalearn.tasks.tables.settings import Reading

_PATH_COLUMNS = ("path", "filename", "file", "filepath", "file_path", "file_name")
_LABEL_COLUMNS = ("label", "class", "category")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm", ".jsonl")


class Example(NamedTuple):
    """One example. Its ``name`` stays the same when the data set is moved."""

    label: Label
    name: str
    split: str | None
    source: Path | np.ndarray


class FileKind(NamedTuple):
    """What the layouts need to know about one kind of file.

    Attributes:
        noun: What messages call one file, such as "image". It may also name a table's column.
        matches: Whether a file's name is of this kind.
        folder: Where a table's files may be, if they are not beside the table.
        unpickle: Reads the examples of a split from one pickle, if that is a layout of this kind.
    """

    noun: str
    matches: Callable[[Path], bool]
    folder: str
    unpickle: Callable[[Path, str | None], Iterator[Example]] | None = None


class FileFormat(ItemFormat):
    """A format whose inputs are files of one kind, or their contents in memory."""

    file_kind: ClassVar[FileKind]
    legacy: bool = False

    def list_labelled(self, labelled: object, **options: str | None) -> Examples:
        layout = Layout(self, options)
        examples = layout.support_set(labelled)
        layout.findings.report()
        return examples

    def find_inputs(self, paths: Sequence[str]) -> FoundInputs:
        files = list(map(str, self._sources(paths)))
        yield files, {"path": files}

    def each_of(self, inputs: Any) -> Iterable[Any]:
        """The paths and contents in what a user gave, which may be one input or several."""
        if is_frame(inputs):
            noun = self.file_kind.noun
            raise InputError(f"This model takes {noun}s. Give the DataFrame's column of paths.")
        if isinstance(inputs, Tensor | np.ndarray):
            return torch.as_tensor(inputs)
        is_one = isinstance(inputs, str | bytes | io.IOBase) or not isinstance(inputs, Iterable)
        return [inputs] if is_one else inputs

    def _sources(self, inputs: object) -> list[Any]:
        layout = Layout(self, {})
        sources = layout.sources(inputs)
        layout.findings.report()
        if not sources:
            raise InputError(f"There are no {layout.noun}s to read. Name at least one.")
        return sources


class Layout:
    """Finds the files that a format reads, and keeps in ``findings`` what it leaves out.

    Args:
        options: How to read a table that lists files.
    """

    def __init__(self, form: FileFormat, options: Mapping[str, str | None]) -> None:
        self._form, self._kind, self._options = form, form.file_kind, options
        self.noun, self.findings = form.file_kind.noun, Findings()

    def sources(self, inputs: object) -> list[Any]:
        """One input or several as a list, with each folder replaced by its files."""
        sources = list[object]()
        for each in self._form.each_of(inputs):
            # Path.is_dir raises an error for a long name, and takes "" for the current folder.
            is_folder = isinstance(each, str | Path) and each and os.path.isdir(as_path(each))  # noqa: PTH112
            sources += self._files(as_path(each), Path()) if is_folder else [each]
        return sources

    def support_set(self, support: object) -> Examples:
        """Its inputs, not yet read, and their labels."""
        if isinstance(support, tuple) and len(support) == 2:
            return support
        if isinstance(support, Mapping):
            pairs = [(x, y) for y, own in support.items() for x in self.sources(own)]
        elif isinstance(support, str | Path):
            pairs = [(e.source, e.label) for e in self.examples(support, has_splits=False)]
        else:
            raise InputError(
                "The support set must be a folder of class folders, the file of a table or, in "
                "Python, a tuple such as (frame['path'], frame['label'])."
            )
        return [source for source, _ in pairs], [label for _, label in pairs]

    def examples(self, path: str | Path, *, has_splits: bool = True) -> list[Example]:
        """Sorted by class and name. Without splits, a class may be called "train"."""
        if (root := as_path(path)).is_dir():
            examples = list(self._in_folder(root) if has_splits else self._in_class_folders(root))
        elif root.is_file() and is_table(root):
            examples = list(self._listed(root, None))
        else:
            fault = "is neither a folder nor a table" if root.exists() else "does not exist"
            raise InputError(f"{root} {fault}. Name a CSV file, or unpacked class folders.")
        if not examples:
            raise InputError(
                f"{root} holds no labelled {self.noun}s. Put them in one folder for each class, or "
                f"name a CSV file with the columns path and label.{self.findings.and_omissions()}"
            )
        return sorted(examples, key=lambda example: example[:2])

    def _files(self, folder: Path, root: Path) -> Iterator[Path]:
        for file in files_in(folder):
            if self._kind.matches(file):
                yield file
            else:
                name = str(file).removeprefix(f"{root}{os.sep}")
                self.findings.leave_out(f"files that are not {self.noun}s", name)

    def _in_class_folders(self, root: Path, split: str | None = None) -> Iterator[Example]:
        """Each folder that holds files of the kind is a class, named by its path."""
        empty = (folder.name for folder in _folders_in(root) if not any(files_in(folder)))
        self.findings.leave_out("empty folders", *empty)
        for file in self._files(root, root):
            name = unicodedata.normalize("NFC", file.relative_to(root).as_posix())
            if label := name.rpartition("/")[0]:
                yield Example(label, f"{split}/{name}" if split else name, split, file)
            else:
                self.findings.leave_out(f"{self.noun}s outside any class folder", name)

    def _in_folder(self, root: Path) -> Iterator[Example]:
        kind, folders = self._kind, _folders_in(root)
        files = [entry for entry in entries_of(root) if entry.is_file()]
        splits = {f: SPLIT_WORDS[f.name.lower()] for f in folders if f.name.lower() in SPLIT_WORDS}
        lists = [file for file in files if is_table(file) and file.stem.lower() in SPLIT_WORDS]
        pickles = [f for f in files if f.suffix.lower() in (".pkl", ".pickle") and _split_of(f)]
        # Lazy, since a folder beside the splits or the lists may be huge, or closed to the user.
        filled = (folder for folder in folders if any(map(kind.matches, files_in(folder))))
        # A folder "train" that holds only files is a class.
        if any(split == "train" and _folders_in(folder) for folder, split in splits.items()):
            others = (folder.name for folder in folders if folder not in splits)
            self.findings.leave_out("folders beside train, val and test", *others)
            for folder, split in splits.items():
                yield from self._in_class_folders(folder, split)
        elif lists:
            for table in lists:
                yield from self._listed(table, _split_of(table))
        elif pickles and kind.unpickle:
            for file in pickles:
                if re.search("train_phase_(val|test)", file.stem):
                    self.findings.leave_out("further images of the training classes", file.name)
                else:
                    yield from kind.unpickle(file, _split_of(file))
        elif len(inner := list(filled) or folders) == 1 and any(
            entry.is_dir() or not kind.matches(entry) for entry in entries_of(inner[0])
        ):
            yield from self._in_folder(inner[0])  # archives often add one folder
        else:
            examples = list(self._in_class_folders(root))
            _refuse_hidden_splits({str(example.label) for example in examples})
            yield from examples

    def _listed(self, file: Path, split: str | None) -> Iterator[Example]:
        columns = (*_PATH_COLUMNS, self.noun), _LABEL_COLUMNS
        how = Reading([*chain(*columns)], self._options, strict=False, legacy=self._form.legacy)
        table = read_table(file, how)
        of_paths, of_labels = (next(filter(table.__contains__, own), own[0]) for own in columns)
        paths, labels = table.texts(of_paths), table.labels(of_labels)
        splits = table.texts("split") if "split" in table else [split] * len(paths)
        seen: dict[str, Example] = {}
        for line, path, label, word in zip(table.lines, paths, labels, splits, strict=True):
            where, name = f"{file.name}, line {line}", PureWindowsPath(path).as_posix()
            if word is not None and word.lower() not in SPLIT_WORDS:
                raise InputError(f"{where}: the split is {quoted(word)}. Write train, val or test.")
            claim = label, name, word and SPLIT_WORDS[word.lower()]
            if not path or label == "":
                self.findings.leave_out("rows without a path or a label", where)
            elif name not in seen:
                seen[name] = Example(*claim, self._located(file.parent, name, str(label)))
            elif seen[name][:3] == claim:
                self.findings.leave_out("rows that repeat a file", where)
            else:
                raise InputError(f"{where}: {quoted(path)} had another label or split before.")
        return iter(seen.values())

    def _located(self, folder: Path, name: str, label: str) -> Path:
        bases = folder, folder / self._kind.folder, folder / self._kind.folder / label
        places = (b / unicodedata.normalize(form, name) for b in bases for form in ("NFC", "NFD"))
        # Path.exists would raise an error for a name that is too long.
        return next(filter(os.path.exists, places), folder / name)


def as_path(source: object) -> Any:
    """A file's name as a ``Path``. Anything else, such as a file's content, stays as it is."""
    return Path(source).expanduser() if isinstance(source, str | Path) else source


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def _folders_in(folder: Path) -> list[Path]:
    return [entry for entry in entries_of(folder) if entry.is_dir()]


def _refuse_hidden_splits(labels: set[str]) -> None:
    """Refuse ``train_set/cat`` beside ``test_set/cat``, which would count as two classes."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        *above, name = label.split("/")
        kept = [p for p in above if SPLIT_WORDS.keys().isdisjoint(re.split("[-_ ]", p.lower()))]
        if (other := seen.setdefault("/".join([*kept, name]), label)) != label:
            raise InputError(
                f"{other!r} and {label!r} look like one class in two splits. Name those folders "
                "train, val and test, directly inside the root folder, and add "
                f"{setting('data.split', 'random')}."
            )


def _split_of(file: Path) -> str | None:
    return SPLIT_WORDS.get(re.split("[-_ ]", file.stem.lower())[-1])
