import errno
import json
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from benchmarks.stress import outcome, survive_kills
from metalearn.storage import run_folder
from metalearn.storage.run_folder import RunFolder

STORED = Path(__file__).parents[1] / "stored"
RUN = """train trainer.steps=6 trainer.meta_batch=2 trainer.val_tasks=2 trainer.test_tasks=2
    trainer.checkpoint_every=2 trainer.log_every=2
    algorithm._target_=tests.cli.users_code.Eventful"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_run_that_is_killed_ends_as_an_unbroken_one(tmp_path):
    assert survive_kills(tmp_path, kills=4, steps=60, seed=0)["kills"] == 4


@pytest.mark.parametrize("files", [1, 2])
def test_a_command_that_ends_between_its_first_files_resumes_with_its_settings(files, command):
    written, atomic_write = [], run_folder.atomic_write

    def write_or_end(path):
        if len(written) == files:
            raise KeyboardInterrupt
        written.append(path)
        return atomic_write(path)

    quick = "trainer.steps=1 trainer.val_tasks=2 trainer.test_tasks=2 run_dir=a"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_folder, "atomic_write", write_or_end)
        command(f"train {quick} algorithm=anil", 130)
    assert "already holds a run" in command(f"train {quick}", 1).err
    command(f"train {quick} resume=true")
    assert RunFolder("a").read_config()["algorithm"]["_target_"].endswith("ANIL")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_and_prints_how_to_resume(
    number, command, monkeypatch, tmp_path
):
    command(f"{RUN} run_dir=whole")
    monkeypatch.setenv("EVENT", f"0 2 {number:d}")
    before = signal.getsignal(number)
    errors = command(f"{RUN} 'run_dir=my run'", 128 + number).err
    assert torch.load("my run/checkpoints/last.pt")["step"] == 3
    assert signal.getsignal(number) == before
    command(shlex.join(shlex.split(errors.splitlines()[-1])[1:]))
    assert outcome(tmp_path / "my run") == outcome(tmp_path / "whole")


def test_under_torchrun_the_printed_command_starts_as_many_ranks(command, monkeypatch):
    job = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"}
    for name, value in (job | {"EVENT": "0 2 15"}).items():
        monkeypatch.setenv(name, value)
    printed = command(f"{RUN} run_dir=a", 143).err.splitlines()[-1].strip()
    assert printed.startswith("torchrun --nproc-per-node=4 --nnodes=2 ")
    assert printed.endswith(" -m metalearn train run_dir=a resume=true trust_code=true")


def test_auto_makes_the_same_picks_after_a_resume(command, monkeypatch, tmp_path):
    run = f"{RUN} trainer.steps=24 trainer.meta_batch=16 trainer.checkpoint_every=24"
    assert "Execution: batched" in command(f"{run} run_dir=whole").err
    monkeypatch.setenv("EVENT", "0 22 15")
    command(f"{run} run_dir=cut", 143)
    command(f"{run} run_dir=cut resume=true")
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("damage", ["cut short", "one bit", "deleted"])
def test_a_damaged_checkpoint_costs_one_interval_in_a_moved_folder(damage, command, tmp_path):
    command(f"{RUN} run_dir=a")
    expected, last = outcome(tmp_path / "a"), tmp_path / "b/checkpoints/last.pt"
    (tmp_path / "a").rename("b")
    content = bytearray(last.read_bytes())
    content[content.index(torch.load(last)["weights"]["head.weight"].numpy().tobytes())] ^= 1
    last.write_bytes(content[: 999 if damage == "cut short" else None])
    if damage == "deleted":
        last.unlink()
    assert "previous.pt, at step 4" in command("train run_dir=b resume=true trust_code=true").err
    assert outcome(tmp_path / "b") == expected


def test_a_full_disk_keeps_the_last_checkpoint(command, monkeypatch, tmp_path):
    command(f"{RUN} run_dir=whole")
    writes, write = [], Path.write_bytes

    def until_full(path, content):
        writes.append(path)
        write(path, content[: 99 if len(writes) == 3 else None])
        if len(writes) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", until_full)
    assert "disk is full" in command(f"{RUN} run_dir=a", 1).err
    assert "at step 2" in command("train run_dir=a resume=true trust_code=true").err
    assert outcome(tmp_path / "a") == outcome(tmp_path / "whole")


def test_a_second_writer_and_other_surroundings_are_noticed(command):
    command(f"{RUN} run_dir=a")
    with RunFolder("a").locked():
        assert (
            "Another process is writing"
            in command("train run_dir=a resume=true trust_code=true", 1).err
        )
    checkpoint = torch.load("a/checkpoints/last.pt")
    checkpoint["surroundings"]["threads"] = 99
    torch.save(checkpoint, "a/checkpoints/last.pt")
    assert "threads was 99" in command("train run_dir=a resume=true trust_code=true").err


def fit(tmp_path, loss, spoil=lambda y: y, rate=1e-3, **options):
    class Spoilt(ml.tasks.Sinusoids):
        def sample(self, split, numbers, seed):
            tasks = super().sample(split, numbers, seed=seed)
            if split == "train" and 7 in numbers:
                tasks.support_y[numbers.index(7)] = spoil(tasks.support_y[numbers.index(7)])
            return tasks

    maml = ml.MAML(ml.models.MLP(1, 1, activation="tanh"), loss=loss, **options)
    optimizer = torch.optim.SGD(maml.parameters(), rate)
    settings = {"steps": 4, "meta_batch": 3, "val_tasks": 1, "checkpoint_every": 1, "check": "skip"}
    with pytest.raises(ml.MetalearnError) as refusal:
        ml.Trainer(maml, Spoilt(), optimizer, run_dir=tmp_path, **settings).fit()
    stored = torch.load(tmp_path / "checkpoints/last.pt")["weights"]
    assert all(weight.isfinite().all() for weight in stored.values())
    return str(refusal.value), all(p.isfinite().all() for p in maml.parameters())


def root_of_zero(prediction, y):
    return F.mse_loss(prediction, y) + (0 * prediction.sum()).sqrt()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"spoil": lambda y: y * torch.nan}, ["Outer step 3", "task 7, the data", "inner step 1"]),
        (
            {"lr": 1e6, "steps": 5},
            ["Outer step 1", "task 0, inner step 3 of 5 diverges", "the algorithm's lr"],
        ),
        ({"loss": root_of_zero, "steps": 0}, ["Outer step 1", "task 0", "its gradient is not"]),
    ],
)
def test_what_is_not_finite_is_named_and_never_reaches_the_weights(options, words, tmp_path):
    message, is_finite = fit(tmp_path, **{"loss": F.mse_loss} | options)
    assert is_finite and all(word in message for word in words), message


def test_an_update_that_overflows_reaches_no_checkpoint(tmp_path):
    message, _ = fit(tmp_path, lambda p, y: 1e6 * F.mse_loss(p, y), rate=1e38, steps=0)
    assert "no checkpoint was written" in message


def test_running_out_of_memory_suggests_the_mends():
    maml = ml.MAML(ml.models.MLP(1, 1), loss=lambda prediction, y: torch.empty(2**60))
    with pytest.raises(torch.OutOfMemoryError, match=r"chunk_size.*recompute"):
        ml.MetaGradient(maml)(ml.tasks.Sinusoids().sample("train", range(2)))


def test_the_first_stored_example_still_opens(command, tmp_path):
    stored = STORED / "format1"
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    then = json.loads((stored / "run/results.json").read_text())["test"]["loss"]["by_step"]
    now = json.loads(command("evaluate run").out)["test"]["loss"]["by_step"]
    assert now == pytest.approx(then, 1e-4)
    command("adapt run support.csv --out again.pt")
    expected = [float(value) for value in (stored / "predictions.csv").read_text().split()[1:]]
    for file in ("predictor.pt", "again.pt"):
        found = command(f"predict {file} support.csv").out.split()[1:]
        assert list(map(float, found)) == pytest.approx(expected, 1e-4)
    assert "at step 2" in command("train run_dir=run resume=true trainer.steps=3").err


@pytest.mark.pictures
def test_a_picture_that_cannot_be_drawn_does_not_end_the_run(tmp_path, caplog):
    def goal(generator):
        return ml.Task(*[torch.rand(2, generator=generator)] * 4)

    def reach(model, x, y, extras):
        return (model(torch.zeros(1, 2)) - x).square().sum()

    maml, short = ml.MAML(ml.models.MLP(2, 2), objective=reach), {"val_tasks": 2, "test_tasks": 2}
    optimizer, tasks = torch.optim.Adam(maml.parameters()), ml.tasks.Generated(goal)
    ml.Trainer(maml, tasks, optimizer, run_dir=tmp_path, steps=2, execution="loop", **short).fit()
    assert (tmp_path / "results.json").exists() and caplog.text.count("no picture") == 1
