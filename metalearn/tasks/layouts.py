"""Data sets with a file for each example, such as images: folder layouts and tables of paths."""

import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class FileKind:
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

    @property
    def one(self) -> str:
        return f"{'an' if self.noun[0] in 'aeiou' else 'a'} {self.noun}"


class FileFormat(ItemFormat):
    """A format whose inputs are files of one kind, or their contents in memory."""

    file_kind: ClassVar[FileKind]
    legacy: bool = False

    def list_labelled(self, labelled: object, **options: str | None) -> Examples:
        examples = self._labelled(labelled, options, findings := Findings())
        findings.report()
        return examples

    def find_inputs(self, paths: Sequence[str]) -> FoundInputs:
        files = list(map(str, self._all_sources(paths)))
        yield files, {"path": files}

    def _all_sources(self, inputs: object) -> list[Any]:
        """The result of ``_sources``, after saying what was left out."""
        sources = self._sources(inputs, findings := Findings())
        findings.report()
        if not sources:
            raise InputError(f"There are no {self.file_kind.noun}s to read. Name at least one.")
        return sources

    def _sources(self, inputs: Any, findings: Findings) -> list[Any]:
        """One input or several as a list, with each folder replaced by its files."""
        kind = self.file_kind
        if is_frame(inputs):
            raise InputError(
                f"This model takes {kind.noun}s. Give the DataFrame's column of paths."
            )
        if isinstance(inputs, Tensor | np.ndarray):
            return list(torch.as_tensor(inputs))
        is_one = isinstance(inputs, str | bytes | io.IOBase) or not isinstance(inputs, Iterable)
        sources = list[object]()
        for source in [inputs] if is_one else inputs:
            # Path.is_dir would raise an error for a name that is too long.
            if isinstance(source, str | Path) and os.path.isdir(os.path.expanduser(source)):  # noqa: PTH111, PTH112
                files = list(files_in(Path(source).expanduser()))
                others = (str(file) for file in files if not kind.matches(file))
                findings.leave_out(f"files that are not of {kind.one} type", *others)
                sources += [file for file in files if kind.matches(file)]
            else:
                sources.append(source)
        return sources

    def _labelled(
        self, support: object, options: Mapping[str, str | None], findings: Findings
    ) -> Examples:
        """The inputs of a support set, not yet read, and their labels."""
        if isinstance(support, tuple) and len(support) == 2:
            return support
        if isinstance(support, Mapping):
            pairs = [(x, y) for y, own in support.items() for x in self._sources(own, findings)]
        elif isinstance(support, str | Path):
            root = Path(support).expanduser()
            examples = find_examples(
                root, self.file_kind, findings, options, as_support=True, legacy=self.legacy
            )
            pairs = [(example.source, example.label) for example in examples]
        else:
            raise InputError(
                "The support set must be a folder of class folders, the file of a table or, in "
                "Python, a tuple such as (frame['path'], frame['label'])."
            )
        return [source for source, _ in pairs], [label for _, label in pairs]


def find_examples(
    root: Path,
    kind: FileKind,
    findings: Findings,
    options: Mapping[str, str | None],
    *,
    as_support: bool = False,
    legacy: bool = False,
) -> list[Example]:
    """Return the examples, sorted by class and name.

    A support set has no splits, so one of its classes may be called "train". ``options`` say
    how to read a table that lists files.
    """
    names = *_PATH_COLUMNS, kind.noun, *_LABEL_COLUMNS
    how = Reading(names, options, strict=False, legacy=legacy)
    if not root.exists():
        raise InputError(f"{root} does not exist. Name a folder of class folders, or a CSV file.")
    if root.is_file() and not is_table(root):
        raise InputError(f"{root} is neither a folder nor a table. If it is an archive, unpack it.")
    if root.is_file():
        examples = list(_listed(root, kind, None, findings, how))
    elif as_support:
        examples = list(_in_class_folders(root, kind, findings))
    else:
        examples = list(_in_folder(root, kind, findings, how))
    if not examples:
        raise InputError(
            f"{root} holds no labelled {kind.noun}s. Put them in one folder for each class, or "
            f"name a CSV file with the columns path and label.{findings.and_omissions()}"
        )
    return sorted(examples, key=lambda example: example[:2])


def _in_class_folders(
    root: Path, kind: FileKind, findings: Findings, split: str | None = None
) -> Iterator[Example]:
    """Each folder that holds files of the kind is a class, named by its path."""
    empty = (e.name for e in entries_of(root) if e.is_dir() and not any(files_in(e)))
    findings.leave_out("empty folders", *empty)
    for file in files_in(root):
        name = unicodedata.normalize("NFC", file.relative_to(root).as_posix())
        if not kind.matches(file):
            findings.leave_out(f"files that are not of {kind.one} type", name)
        elif "/" not in name:
            findings.leave_out(f"{kind.noun}s outside any class folder", name)
        else:
            yield Example(name.rpartition("/")[0], f"{split or ''}/{name}".lstrip("/"), split, file)


def _in_folder(root: Path, kind: FileKind, findings: Findings, how: Reading) -> Iterator[Example]:
    entries = entries_of(root)
    folders = [entry for entry in entries if entry.is_dir()]
    split_folders = [folder for folder in folders if folder.name.lower() in SPLIT_WORDS]
    lists = [e for e in entries if e.is_file() and is_table(e) and e.stem.lower() in SPLIT_WORDS]
    pickles = [e for e in entries if e.suffix.lower() in (".pkl", ".pickle") and _split_of(e)]
    # A folder "train" that holds only files is a class.
    if any(SPLIT_WORDS[f.name.lower()] == "train" and _has_folders(f) for f in split_folders):
        others = (folder.name for folder in folders if folder not in split_folders)
        findings.leave_out("folders beside train, val and test", *others)
        for folder in split_folders:
            yield from _in_class_folders(folder, kind, findings, SPLIT_WORDS[folder.name.lower()])
    elif lists:
        for table in lists:
            yield from _listed(table, kind, SPLIT_WORDS[table.stem.lower()], findings, how)
    elif pickles and kind.unpickle:
        for file in pickles:
            if re.search("train_phase_(val|test)", file.stem):
                findings.leave_out(f"further {kind.noun}s of the training classes", file.name)
            else:
                yield from kind.unpickle(file, _split_of(file))
    elif len(inner := _with_files(folders, kind) or folders) == 1 and any(
        entry.is_dir() or not kind.matches(entry) for entry in entries_of(inner[0])
    ):
        yield from _in_folder(inner[0], kind, findings, how)  # archives often add one folder
    else:
        examples = list(_in_class_folders(root, kind, findings))
        _refuse_hidden_splits({str(example.label) for example in examples})
        yield from examples


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def _with_files(folders: list[Path], kind: FileKind) -> list[Path]:
    return [folder for folder in folders if any(map(kind.matches, files_in(folder)))]


def _has_folders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in entries_of(folder))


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


def _listed(
    file: Path, kind: FileKind, split: str | None, findings: Findings, how: Reading
) -> Iterator[Example]:
    table, path_columns = read_table(file, how), (*_PATH_COLUMNS, kind.noun)
    of_paths, of_labels = (
        next((name for name in names if name in table), names[0])
        for names in (path_columns, _LABEL_COLUMNS)
    )
    paths, labels = table.texts(of_paths), table.labels(of_labels)
    splits = table.texts("split") if "split" in table else [split] * len(paths)
    seen: dict[str, tuple[Label, str | None]] = {}
    for line, path, label, word in zip(table.lines, paths, labels, splits, strict=True):
        where, name = f"{file.name}, line {line}", PureWindowsPath(path).as_posix()
        if word is not None and word.lower() not in SPLIT_WORDS:
            raise InputError(f"{where}: the split is {quoted(word)}. Write train, val or test.")
        claim = label, word and SPLIT_WORDS[word.lower()]
        if not path or label == "":
            findings.leave_out("rows without a path or a label", where)
        elif name not in seen:
            seen[name] = claim
            yield Example(label, name, claim[1], _located(file.parent, kind, name, str(label)))
        elif seen[name] == claim:
            findings.leave_out(f"rows that repeat {kind.one}", where)
        else:
            raise InputError(
                f"{where}: {quoted(path)} was listed before with another label or split."
            )


def _located(folder: Path, kind: FileKind, name: str, label: str) -> Path:
    forms = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
    bases = folder, folder / kind.folder, folder / kind.folder / label
    # Path.exists would raise an error for a name that is too long.
    places = (base / form for base in bases for form in forms)
    return next(filter(os.path.exists, places), folder / name)
