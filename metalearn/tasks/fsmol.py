"""FS-Mol (Stanley and others, 2021): whether a molecule is active, in thousands of assays."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from metalearn.core.errors import InputError, first_line, require_count
from metalearn.core.task import Task
from metalearn.tasks.tables.arrays import ArrayCells, RawColumn
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.settings import Reading
from metalearn.tasks.tables.source import Table

_ALL_THE_REST = 10**6


class FSMol(Table):
    """Each assay is a task, with a stratified support set. In a test, all the rest are queries.

    Args:
        root: The authors' folder, with ``train``, ``valid`` and ``test`` folders of ``.jsonl.gz``
            files; or a table with the columns ``assay``, ``split``, ``active`` and ``fingerprint``.
            Of those files, only ``Property`` and ``fingerprints`` are read, with counts cut at 255.
        shots: The molecules in a support set, of both classes together. These three counts must be
            even.
        train_shots: The same in training, if it differs.
        train_queries: The molecules in a training task's query set.
        split_seed: Draws a split that the data lacks.
    """

    def __init__(
        self,
        root: object,
        *,
        shots: int = 16,
        train_shots: int | None = None,
        train_queries: int = 16,
        split_seed: int = 0,
    ) -> None:
        train_shots = train_shots or shots
        counts = {"shots": shots, "train_shots": train_shots, "train_queries": train_queries}
        for name, count in counts.items():
            require_count(name, count, minimum=2)
            if count % 2:
                raise InputError(f"{name} must be even, not {count}.", argument=name)
        if isinstance(root, str | Path) and (folder := Path(root).expanduser()).is_dir():
            root = _read_folders(folder)
        super().__init__(
            root,
            task_column="assay",
            target_column="active",
            split_column="split",
            features=["fingerprint"],
            kind="classification",
            sampling="stratified",
            queries=_ALL_THE_REST,
            shots=shots // 2,
            train_shots=train_shots // 2,
            train_queries=train_queries // 2,
            split_seed=split_seed,
            keep_copies=True,
        )
        self._facts.chosen_settings.clear()  # the table's counts are for each class, unlike ours

    def build(self, split: str, keys: Tensor) -> list[Task]:
        ranked = {"positive_label": torch.tensor(1)}
        return [replace(task, extras=task.extras | ranked) for task in super().build(split, keys)]

    def _describe_protocol(self) -> str:
        return f"Each gives {2 * self._protocols['test'].shots} shots."


def _read_folders(root: Path) -> Cells:
    files = [sorted(root.glob(f"{split}/[!.]*.jsonl.gz")) for split in ("train", "valid", "test")]
    if not all(files):
        raise InputError(
            f"{root} must hold the folders train, valid and test, each with .jsonl.gz files."
        )
    assays, splits, active, counts, width = [], [], [], bytearray(), 0
    for file in tqdm([f for part in files for f in part], "reading assays", delay=1, disable=None):
        try:
            with gzip.open(file, "rt", encoding="utf-8") as lines:
                rows = [json.loads(line) for line in lines if line.strip()]
            active += [int(float(row["Property"])) for row in rows]
            prints = np.array([row["fingerprints"] for row in rows], np.int64, ndmin=2)
            if prints.shape[1] != (width := width or prints.shape[1]) or not width:
                raise ValueError(f"its fingerprints have {prints.shape[1]} counts, not {width}")
        except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{file} is not an assay with the fields Property and fingerprints "
                f"({first_line(error)}). Download it again, or remove it."
            ) from error
        counts += prints.clip(0, 255).astype(np.uint8).tobytes()
        assays += [file.name.removesuffix(".jsonl.gz")] * len(rows)
        splits += [file.parent.name] * len(rows)
    matrix = ArrayCells(len(active), lambda _: np.frombuffer(counts, np.uint8).reshape(-1, width))
    columns: dict[str, RawColumn] = {"assay": assays, "split": splits, "active": np.array(active)}
    return Cells(root, Reading(()), [*columns.items(), ("fingerprint", matrix)])
