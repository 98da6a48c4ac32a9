"""Finding the images of a data set, with their classes and any given splits."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, TypeAlias

import numpy as np

from metalearn.core.errors import InputError, listing, quoted
from metalearn.core.wording import setting
from metalearn.tasks.files import entries_of, files_in, read_data_pickle
from metalearn.tasks.images.decoding import is_image
from metalearn.tasks.splits import SPLIT_WORDS, Findings
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.reading import read_table

_PATH_COLUMNS = ("path", "filename", "file", "filepath", "file_path", "file_name", "image")
_LABEL_COLUMNS = ("label", "class", "category")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm")


#: Reads a table that lists images, given its file and the ``expected`` columns.
ReadList: TypeAlias = Callable[..., Cells]


class Example(NamedTuple):
    """One image. Its ``name`` stays the same when the data set is moved."""

    label: str
    name: str
    split: str | None
    source: Path | np.ndarray


def find_examples(
    root: Path,
    findings: Findings,
    options: Mapping[str, str | None],
    *,
    as_support: bool = False,
    legacy: bool = False,
) -> list[Example]:
    """Return the images, sorted by class and name.

    A support set has no splits, so one of its classes may be called "train". ``options`` are
    the ``encoding`` and ``sheet`` of a table that lists images.
    """
    read = partial(read_table, options=options, strict=False, legacy=legacy)
    if not root.exists():
        raise InputError(f"{root} does not exist. Name a folder of class folders, or a CSV file.")
    if root.is_file() and not _is_table(root):
        raise InputError(f"{root} is neither a folder nor a table. If it is an archive, unpack it.")
    if root.is_file():
        examples = list(_listed(root, None, findings, read))
    elif as_support:
        examples = list(in_class_folders(root, findings))
    else:
        examples = list(_in_folder(root, findings, read))
    if not examples:
        raise InputError(
            f"{root} holds no labelled images. Put them in one folder for each class, or name a "
            f"CSV file with the columns path and label.{findings.and_omissions()}"
        )
    return sorted(examples, key=lambda example: example[:2])


def in_class_folders(root: Path, findings: Findings, split: str | None = None) -> Iterator[Example]:
    """Each folder that holds images is a class, named by its path."""
    empty = (e.name for e in entries_of(root) if e.is_dir() and not any(files_in(e)))
    findings.leave_out("empty folders", *empty)
    for file in files_in(root):
        name = unicodedata.normalize("NFC", file.relative_to(root).as_posix())
        if not is_image(file):
            findings.leave_out("files that are not of an image type", name)
        elif "/" not in name:
            findings.leave_out("images outside any class folder", name)
        else:
            yield Example(name.rpartition("/")[0], f"{split or ''}/{name}".lstrip("/"), split, file)


def _in_folder(root: Path, findings: Findings, read: ReadList) -> Iterator[Example]:
    entries = entries_of(root)
    folders = [entry for entry in entries if entry.is_dir()]
    split_folders = [folder for folder in folders if folder.name.lower() in SPLIT_WORDS]
    lists = [e for e in entries if e.is_file() and _is_table(e) and e.stem.lower() in SPLIT_WORDS]
    pickles = [e for e in entries if e.suffix.lower() in (".pkl", ".pickle") and _split_of(e)]
    # A folder "train" that holds only images is a class.
    if any(SPLIT_WORDS[f.name.lower()] == "train" and _has_folders(f) for f in split_folders):
        others = (folder.name for folder in folders if folder not in split_folders)
        findings.leave_out("folders beside train, val and test", *others)
        for folder in split_folders:
            yield from in_class_folders(folder, findings, SPLIT_WORDS[folder.name.lower()])
    elif lists:
        for table in lists:
            yield from _listed(table, SPLIT_WORDS[table.stem.lower()], findings, read)
    elif pickles:
        for file in pickles:
            if re.search("train_phase_(val|test)", file.stem):
                findings.leave_out("further images of the training classes", file.name)
            else:
                yield from _pickled(file)
    elif len(inner := _with_images(folders) or folders) == 1 and any(
        entry.is_dir() or not is_image(entry) for entry in entries_of(inner[0])
    ):
        yield from _in_folder(inner[0], findings, read)  # archives often add one folder
    else:
        examples = list(in_class_folders(root, findings))
        _refuse_hidden_splits({example.label for example in examples})
        yield from examples


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def _with_images(folders: list[Path]) -> list[Path]:
    return [folder for folder in folders if any(map(is_image, files_in(folder)))]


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


def _listed(file: Path, split: str | None, findings: Findings, read: ReadList) -> Iterator[Example]:
    table = read(file, expected=_PATH_COLUMNS + _LABEL_COLUMNS)
    paths, labels = (
        table.texts(next((name for name in names if name in table), names[0]))
        for names in (_PATH_COLUMNS, _LABEL_COLUMNS)
    )
    splits = table.texts("split") if "split" in table else [split] * len(paths)
    seen: dict[str, tuple[str, str | None]] = {}
    for line, path, label, word in zip(table.lines, paths, labels, splits, strict=True):
        where, name = f"{file.name}, line {line}", PureWindowsPath(path).as_posix()
        if word is not None and word.lower() not in SPLIT_WORDS:
            raise InputError(f"{where}: the split is {quoted(word)}. Write train, val or test.")
        claim = label, word and SPLIT_WORDS[word.lower()]
        if not path or not label:
            findings.leave_out("rows without a path or a label", where)
        elif name not in seen:
            seen[name] = claim
            yield Example(label, name, claim[1], _located(file.parent, name, label))
        elif seen[name] == claim:
            findings.leave_out("rows that repeat an image", where)
        else:
            raise InputError(
                f"{where}: {quoted(path)} was listed before with another label or split."
            )


def _located(folder: Path, name: str, label: str) -> Path:
    forms = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
    bases = folder, folder / "images", folder / "images" / label
    # Path.exists would raise an error for a name that is too long.
    places = (base / form for base in bases for form in forms)
    return next(filter(os.path.exists, places), folder / name)


def _pickled(file: Path) -> Iterator[Example]:
    content, split = read_data_pickle(file), _split_of(file)
    try:
        if not isinstance(content, dict):
            raise TypeError("it is not a dict")
        if "image_data" in content:
            images = np.asarray(content["image_data"])
            rows = [
                (str(c), row) for c, members in content["class_dict"].items() for row in members
            ]
        else:
            # Some of these files number the classes of each split from 0.
            images = np.asarray(content["data"])
            rows = [(f"{split}/{label}", row) for row, label in enumerate(content["labels"])]
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3:
            raise TypeError(f"the images are {images.dtype} of shape {images.shape}")
        if sorted(row for _, row in rows) != list(range(len(images))):
            raise TypeError(f"there are {len(rows)} labels for {len(images)} images")
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        found = listing(content) if isinstance(content, dict) else type(content).__name__
        raise InputError(
            f"{file} holds {found} ({error}). It needs image_data and class_dict, or data and "
            "labels, with uint8 images of shape (count, height, width, 3)."
        ) from error
    return (Example(label, f"{file.name}:{row:08}", split, images[row]) for label, row in rows)
