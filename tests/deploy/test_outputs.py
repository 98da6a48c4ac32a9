"""No command loses a user's file or output, or runs code that the user has not trusted."""

import csv
import io
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from metalearn.cli import main
from metalearn.storage.outputs import write_csv
from tests.files import sales

STORED = Path(__file__).parents[1] / "stored/format1/table_cavia"
ADAPT, PREDICT, EXPORT = (
    "adapt run shop.csv",
    "predict predictor.pt shop.csv",
    "export predictor.pt",
)


@pytest.fixture(autouse=True)
def deployed(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    sales()[:6].to_csv("shop.csv", index=False)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"{PREDICT} --out '{out}'", "not a file's name") for out in ("", " ", ".", "new/")),
        (f"{ADAPT} --out -", "not a file's name"),
        (f"{PREDICT} --out run", "is a folder"),
        (f"{PREDICT} --out shop.csv/new.csv", "cannot be written"),
        (f"{PREDICT} --out {'long' * 70}", "cannot be written"),
        (f"{PREDICT} --out loop", "cannot be written"),
        *((f"{PREDICT} --out {out}", "reads") for out in ("run/../shop.csv", "soft", "hard")),
        (f"{PREDICT} --out new.xlsx", "End it in .csv"),
        (f"{ADAPT} --out new.onnx", "End it in .pt"),
        (f"{ADAPT} --out run/results.json", "End it in .pt"),
        (f"{ADAPT} --out run/checkpoints/previous.pt", "a run's checkpoints"),
        (f"{ADAPT} --out weights.pt", "left alone"),
        (f"{PREDICT} --out annotated.csv", "left alone"),
        (f"{EXPORT} --out theirs.onnx", "left alone"),
        (f"{PREDICT} --out predictions.csv", "read-only"),
    ],
)
def test_an_output_that_would_lose_or_mislabel_a_file_is_refused(line, message, command):
    Path("soft").symlink_to("shop.csv")
    Path("hard").hardlink_to("shop.csv")
    Path("loop").symlink_to("loop")
    Path("annotated.csv").write_text("prediction,checked\n1,yes\n")
    Path("theirs.onnx").write_bytes(b"\x08\x0a")
    Path("predictions.csv").chmod(0o444)
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    before = files()
    assert message in command(line, 1).err
    assert files() == before


@pytest.mark.parametrize(
    ("line", "name"),
    [(ADAPT, "run/p.pt"), (PREDICT, "a" * 250 + ".csv"), (EXPORT, "m.pt2"), (EXPORT, "m.onnx")],
    ids=["adapt", "predict", "pt2", "onnx"],
)
def test_an_earlier_output_is_replaced_through_a_link_with_its_permissions(line, name, command):
    target, link = Path(name), Path(f"link{Path(name).suffix}")
    target.touch(0o600)
    link.symlink_to(target)
    command(f"{line} --out {target}")
    first = target.stat()
    command(f"{line} --out {link}")
    assert link.is_symlink() and target.stat().st_ino != first.st_ino
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_or_an_open_descriptor_is_written_to(command):
    expected = command(f"{PREDICT} --out -").out
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        command(f"{PREDICT} --out pipe")
        assert pipe.read() == expected
    with Path("log").open("a") as log:
        print("earlier", file=log, flush=True)
        command(f"{PREDICT} --out /dev/fd/{log.fileno()}")
    assert Path("log").read_text() == f"earlier\n{expected}"


def test_csv_is_utf8_on_any_standard_output_and_holds_no_formula(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    write_csv("-", [["猫", "=1+1", "-1", -1 / 3, 2, None]])
    assert stdout.buffer.getvalue().decode() == "猫,'=1+1,-1,-0.33333333,2,\n"


def test_a_kept_text_stays_one_cell(command):
    notes = ["plain", "first\r=1+1", "a\r\nb", 'say "x",\n@y']
    sales()[:4].assign(note=notes).to_json("new.jsonl", orient="records", lines=True)
    command("predict predictor.pt new.jsonl --keep note --out a.csv")
    with Path("a.csv").open(newline="", encoding="utf-8") as file:
        assert [row["note"] for row in csv.DictReader(file)] == notes


def test_predictions_with_a_kept_column_are_replaced_only_if_it_is_kept_again(command):
    for _ in range(2):
        command(f"{PREDICT} --keep WEEK --out a.csv")
    assert Path("a.csv").read_text().startswith("week,prediction")
    assert "left alone" in command(f"{PREDICT} --out a.csv", 1).err


def test_a_closed_pipe_is_reported_in_one_line(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert main(PREDICT.split()) == 141
    assert capsys.readouterr().err == "Stopped, because a pipe was closed before all was written.\n"


def test_the_current_folder_is_searched_only_with_trust():
    for name in ("numexpr", "bottleneck"):  # pandas tries to import these
        Path(f"{name}.py").write_text("open('ran', 'w').close()\nraise ImportError\n")
    for flags in ([], ["--trust-code"]):
        subprocess.run([sys.executable, "-m", "metalearn", *PREDICT.split(), *flags], check=True)
        assert Path("ran").exists() == bool(flags)
