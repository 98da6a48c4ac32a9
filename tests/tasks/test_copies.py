"""No example is both trained and tested on, whichever way the sources are combined."""

import json
import shutil

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import metalearn as ml
from metalearn.core.task import task_tensors
from metalearn.storage.upgrading import keep_old_defaults
from metalearn.tasks.copies import without_trained
from tests.files import sales, write_images
from tests.support import assert_same

X = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(200) // 10
SIZES = {"ways": 2, "shots": 2, "queries": 2}
COLUMNS = {"task_column": "shop", "target_column": "amount"}


def rows_in(source, split, count=200):
    tasks = source.sample(split, range(count))
    return {tuple(x.flatten().tolist()) for t in tasks for x in (*t.support_x, *t.query_x)}


def task_of(support, query):
    return ml.Task(X[support], torch.tensor([0, 1]), X[query], torch.tensor([0, 1]), ways=2)


def separate_tasks(count):
    return [task_of([n, n + 1], [n + 2, n + 3]) for n in range(0, 4 * count, 4)]


def test_a_mixture_does_not_test_on_what_another_source_trains_on():
    first = ml.tasks.Labelled(X, LABELS, **SIZES)
    x = torch.where(torch.arange(200)[:, None] % 10 < 3, X, X + 1)  # three copies in each class
    second = ml.tasks.Labelled(x, LABELS, split_seed=1, **SIZES)
    kept, mixed = (ml.tasks.Mixed([first, second], keep_copies=keep) for keep in (True, False))
    trained = rows_in(kept, "train", 1000)
    assert trained == rows_in(mixed, "train", 1000)
    for split in ("val", "test"):
        assert rows_in(mixed, split, 400) == rows_in(kept, split, 400) - trained
        assert rows_in(kept, split) & trained


def test_other_images_lose_those_that_the_run_trains_on(tmp_path):
    write_images(tmp_path / "old", [f"c{n}" for n in range(15)], count=4)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    own = ml.tasks.Images(tmp_path / "old", size=8, **SIZES)
    other = ml.tasks.Images(tmp_path / "new", size=8, test_only=True, **SIZES)
    held_out = rows_in(own, "val") | rows_in(own, "test")
    assert rows_in(without_trained(other, own, "new"), "test") == held_out
    assert without_trained(own, own, "own") is own


def test_other_data_that_is_all_trained_on_is_refused():
    own = ml.tasks.Labelled(X, LABELS, splits={"val": [0, 1], "test": [2, 3]}, **SIZES)
    for other in (
        ml.tasks.Labelled(X[40:], LABELS[40:], test_only=True, **SIZES),
        ml.tasks.Fixed(test=own.sample("train", range(3))),
    ):
        with pytest.raises(ml.InputError, match=r"(?s)more cannot be a test.*keep_copies=True"):
            without_trained(other, own, "more")


def test_given_tasks_that_repeat_an_example_are_not_held_out():
    *train, val, test = separate_tasks(5)
    copies = [train[0], task_of([50, 0], [51, 52]), task_of([60, 61], [61, 62])]
    fixed = ml.tasks.Fixed(train, val=[val], test=[*copies, test])
    assert fixed.count_tasks("test", 9) == 1 and fixed.task("test", 0).query_x is test.query_x
    assert ml.tasks.Fixed(train, test=copies, keep_copies=True).count_tasks("test", 9) == 3
    with pytest.raises(ml.InputError, match="keep_copies=True"):
        ml.tasks.Fixed(train, test=copies)
    algorithm = ml.MAML(torch.nn.Linear(8, 2), loss=torch.nn.functional.cross_entropy)
    assert ml.evaluate(algorithm, DataLoader(copies), execution="loop").tasks == 3


def test_a_training_loader_skips_what_is_held_out():
    tasks = separate_tasks(5)
    fixed = ml.tasks.Fixed(DataLoader(tasks, 2, shuffle=True), val=tasks[:1], test=tasks[1:2])
    assert rows_in(fixed, "train", 12) == set(map(tuple, X[8:20].tolist()))
    with pytest.raises(ml.InputError, match="keep_copies=True"):
        ml.tasks.Fixed(DataLoader(tasks), test=tasks).task("train", 0)


def test_equal_rows_of_a_table_and_a_shared_grid_are_no_copies():
    generator = torch.Generator().manual_seed(0)
    rows = torch.arange(10.0) + torch.eye(10)[:4] / 2
    drawn = rows[torch.randint(4, (10, 2, 6), generator=generator)]
    tables = [ml.Task(a, LABELS[7:13], b, LABELS[7:13]) for a, b in drawn]
    grids = [ml.Task(X[:3], y[:3], X[3:6], y[3:6]) for y in X[10:20]]
    for tasks in (tables, grids):
        assert ml.tasks.Fixed(tasks).count_tasks("test", 9) == 2


def test_an_older_run_gets_its_sources_as_they_were():
    x = torch.cat([X[:100], X[:100]])
    table = sales().assign(amount=lambda rows: (rows.week > 3) * 1)
    table["memory"] = pd.Series(["8GB", "16GB"] * len(table))
    old = {"keep_copies": True, "strict": False, "legacy": True, "sampling": "fully_balanced"}
    for today, then in (
        (ml.tasks.Table(table, **COLUMNS), ml.tasks.Table(table, **COLUMNS, **old)),
        (
            ml.tasks.Mixed([ml.tasks.Labelled(x, LABELS, **SIZES)]),
            ml.tasks.Mixed([ml.tasks.Labelled(x, LABELS, keep_copies=True, **SIZES)]),
        ),
    ):
        assert today.describe() != then.describe()
        keep_old_defaults(today)
        assert today.describe() == then.describe()
        assert_same(*(task_tensors(source.sample("test", range(3))) for source in (today, then)))
    with pytest.raises(ml.InputError, match="Labelled keep_copies=True"):
        keep_old_defaults(ml.tasks.Labelled(x, iter(LABELS.tolist()), **SIZES))


def fit(tasks, folder, steps, **options):
    torch.manual_seed(0)
    algorithm = ml.MAML(torch.nn.Linear(8, 2), loss=torch.nn.functional.cross_entropy)
    optimizer = torch.optim.Adam(algorithm.parameters())
    options |= {"meta_batch": 2, "val_tasks": 2, "test_tasks": 4, "execution": "loop"}
    options |= {"run_dir": folder, "steps": steps, "check": "skip", "progress": False}
    return ml.Trainer(algorithm, tasks, optimizer, **options).fit(resume=True)


def test_a_run_does_not_score_its_training_tasks_in_test_on(tmp_path):
    tasks = separate_tasks(7)
    fit(tasks[:5], tmp_path, 1, test_on={"more": [tasks[0], *tasks[5:]]})
    assert json.loads((tmp_path / "results.json").read_text())["test_on"]["more"]["tasks"] == 2


def test_an_older_script_on_copies_resumes_unchanged(tmp_path):
    def source(**options):
        return ml.tasks.Labelled(torch.cat([X[:100], X[:100]]), LABELS, **SIZES, **options)

    expected = [fit(source(keep_copies=True), tmp_path / "new", steps) for steps in (1, 2, 3)]
    fit(source(keep_copies=True), tmp_path / "old", 1)
    inputs = json.loads((file := tmp_path / "old/inputs.json").read_text())
    file.write_text(
        json.dumps({k: v for k, v in inputs.items() if k != "checksum"} | {"format": 2})
    )
    assert [fit(source(), tmp_path / "old", steps) for steps in (2, 3)] == expected[1:]
