import gzip
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score

import metalearn as ml
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.settings import Reading
from tests.support import assert_same

COLUMNS = {"task_column": "t", "target_column": "y", "kind": "regression"}
QUICK = "trainer.steps=2 trainer.val_tasks=2 trainer.test_tasks=2 execution=loop run_dir=run"


def series(tasks=10, rows=8):
    """The target tells its task and its time."""
    t, time = np.repeat(range(tasks), rows), np.tile(range(rows), tasks)
    return pd.DataFrame({"t": t, "time": time, "x": np.cos(time), "y": 100.0 * t + time})


def groups(source, split="train"):
    return {int(task.extras["group"]) for task in source.sample(split, range(200))}


def test_lags_come_from_the_same_task_and_only_from_its_past():
    frame = series().sample(frac=1, random_state=0)
    frame.loc[frame.time == 4, "y"] = np.nan
    source = ml.tasks.Table(frame, **COLUMNS, order_column="time", lags=[1, 2], features=[])
    for task in source.sample("train", range(20)):
        y = torch.cat([task.support_y, task.query_y])
        distances = ((y - torch.cat([task.support_x, task.query_x])) * task.extras["scale"]).round()
        # A lag that falls on time 4 takes the value before it.
        assert set(map(tuple, distances.tolist())) <= {(1, 2), (2, 2), (1, 3)}


def test_short_tasks_train_and_a_final_fit_takes_every_task():
    frame = series(20)
    source = ml.tasks.Table(frame[(frame.time < 2) | (frame.t % 4 > 0)], **COLUMNS, shots=5)
    assert len(groups(source)) == len(source.describe()["tasks"]["train"]) == 12
    assert {len(task.support_y) for task in source.sample("train", range(99))} == {1, 5}
    assert {len(task.support_y) for task in source.sample("test", range(99))} == {5}
    assert len(groups(source.with_held_out_data())) == 20


def test_a_given_split_is_taken_and_must_keep_tasks_whole():
    frame = series().assign(part=lambda rows: rows.t.map({0: "Test", 1: "valid"}).fillna("train"))
    source = ml.tasks.Table(frame, **COLUMNS, split_column="part")
    assert [source.describe()["tasks"][split] for split in ("test", "val")] == [["0"], ["1"]]
    assert [column.name for column in source.make_input_format().features] == ["time", "x"]
    for word, message in (("train", "whole groups"), ("later", "'later' in 'part'")):
        frame.loc[0, "part"] = word
        with pytest.raises(ml.InputError, match=message):
            ml.tasks.Table(frame, **COLUMNS, split_column="part")


def test_a_row_counter_is_named(caplog):
    ml.tasks.Table(series().assign(n=range(80), price=np.arange(80) ** 2 % 997), **COLUMNS)
    assert [r.args[0] for r in caplog.records if "row counter" in r.msg] == ["n"]


@pytest.mark.parametrize(
    ("sampling", "ones"), [("balanced", {4}), ("fully_balanced", {4}), ("stratified", {2})]
)
def test_a_support_set_takes_its_classes_as_asked(sampling, ones):
    frame = series(rows=20).assign(x=range(200), y=lambda rows: (rows.time < 5).astype(int))
    source = ml.tasks.Table(frame, task_column="t", target_column="y", shots=4, sampling=sampling)
    tasks = source.sample("test", range(30))
    assert {(len(t.support_y), int(t.support_y.sum())) for t in tasks} == {(8, n) for n in ones}


@pytest.mark.parametrize("counts", [(190, 10), (20, 20, 5), (6, 6), (9, 1)], ids=str)
def test_queries_have_the_groups_own_class_shares(counts):
    y = np.repeat(range(len(counts)), counts)
    frame = series(rows=len(y)).assign(x=range(10 * len(y)), y=np.tile(y, 10))
    source = ml.tasks.Table(frame, task_column="t", target_column="y", features=["x"], shots=5)
    tasks = source.sample("test", range(400))
    shares = torch.cat([task.query_y for task in tasks]).bincount().numpy()
    assert shares / shares.sum() == pytest.approx(np.array(counts) / len(y), rel=0.25)
    for task in tasks[:20]:
        assert not set(task.support_x[:, 0].tolist()) & set(task.query_x[:, 0].tolist())
        assert (task.support_y == 0).sum() == 5


@pytest.mark.parametrize("lags", [10**12, [1, 7]])
def test_lags_beyond_every_series_are_refused_at_once(lags):
    with pytest.raises(ml.InputError, match=r"^lags go \d+ rows back, but the longest group has 8"):
        ml.tasks.Table(series(), **COLUMNS, order_column="time", lags=lags)


def write_windows(kind, frame, windows):
    if kind == "npz":
        np.savez("w.npz", t=frame.t.to_numpy(), y=frame.y.to_numpy(), window=windows)
    elif kind == "csv":
        for number, window in enumerate(windows):
            np.save(f"{number}.npy", window)
        frame.assign(window=[f"{n}.npy" for n in range(len(frame))]).to_csv("w.csv", index=False)
    elif kind == "jsonl":
        frame.assign(window=windows.tolist()).to_json("w.jsonl", orient="records", lines=True)
    else:
        frame.assign(window=windows.tolist()).to_parquet("w.parquet")
    return f"w.{kind}"


@pytest.mark.parametrize(
    "kind", ["parquet", pytest.param("npz", marks=pytest.mark.slow), "csv", "jsonl"]
)
def test_signals_go_from_each_kind_of_file_to_a_predictor(kind, command):
    frame = series()[["t", "y"]]
    windows = np.random.default_rng(0).integers(-99, 99, (80, 2, 16)) * np.array([[1], [100]])
    file = write_windows(kind, frame, windows.astype("i2"))
    x = ml.tasks.Table(file, **COLUMNS).training_rows()[0].view(-1, 2, 16)
    assert_same(x.std((0, 2)), torch.ones(2), 1e-2)
    columns = "data.task_column=t data.target_column=y trainer.compare=false"
    command(f"train experiment=table data.root={file} {columns} model=conv1d {QUICK}")
    command(f"adapt run {file} --out p.pt")
    found = pd.read_csv(io.StringIO(command(f"predict p.pt {file}").out)).prediction
    np.save("first.npy", windows[:8])
    first = pd.read_csv(io.StringIO(command("predict p.pt first.npy --task 0").out)).prediction
    assert list(first) == pytest.approx(list(found[:8]), rel=1e-4) and first.nunique() > 1
    if kind == "npz":
        command("export p.pt --out m.pt2 --task 0")
        exported = torch.export.load("m.pt2").module()(torch.tensor(windows[:8]).float())
        assert exported[:, 0].tolist() == pytest.approx(list(first), rel=1e-3)


def test_the_names_of_array_files_stay_readable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = read_table(write_windows("csv", series()[:2], np.eye(2)), Reading(["window"]))
    assert cells.texts("window") == ["0.npy", "1.npy"]
    assert cells.arrays("window").tolist() == [[1, 0], [0, 1]]


def test_arrays_stay_compact_beside_other_features_and_an_odd_one_is_named(tmp_path):
    counts = (np.random.default_rng(0).random((80, 30)) < 0.1).astype("u1") * 3
    frame = series().assign(bits=list(counts))
    frame.to_parquet(path := tmp_path / "t.parquet")
    source = ml.tasks.Table(path, **COLUMNS)
    assert source._data.x._arrays[0][1].dtype == np.uint8
    form = source.make_input_format()
    assert_same(form.encode(form.read(path)).float(), source._data.x[np.arange(80)], 1e-5)
    assert_same(source._data.x[np.arange(80)][:, 2:], torch.tensor(counts).log1p(), 1e-6)
    frame.at[5, "bits"] = counts[5, :-1]
    frame.to_parquet(path)
    with pytest.raises(ml.InputError, match="row 6"):
        ml.tasks.Table(path, **COLUMNS)
    ml.tasks.Table(path, **COLUMNS, features=["x"])


def test_fsmol_reads_the_authors_folders_and_reports_average_precision(command):
    random = np.random.default_rng(0)
    for number, split in enumerate(["train"] * 3 + ["valid", "test"]):
        Path("fs", split).mkdir(parents=True, exist_ok=True)
        rows = [
            {"Property": f"{int(n < 10)}.0", "fingerprints": random.poisson(0.2, 6).tolist()}
            for n in range(40)
        ]
        with gzip.open(f"fs/{split}/CHEMBL{number}.jsonl.gz", "wt") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))
    command(f"train experiment=fsmol data.root=fs model.hidden=[4] {QUICK}")
    alpaca, expected = ml.load("run").eval(), []
    for task in ml.tasks.FSMol("fs").sample("test", range(2)):
        assert (len(task.support_y), task.support_y.sum(), len(task.query_y)) == (16, 4, 24)
        scores = alpaca.predict(task.query_x, alpaca.adapt_to(task)).detach().diff()[:, 0]
        expected.append(average_precision_score(task.query_y, scores) - 0.25)
    found = json.loads(Path("run/results.json").read_text())["test"]["delta_auprc"]["mean"]
    assert found == pytest.approx(np.mean(expected), abs=1e-5)
