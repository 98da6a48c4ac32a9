"""Callbacks, the monitored metric, and what happens during validation and the test."""

import json
import os
import signal
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.training.callbacks import progress
from tests.support import assert_same
from tests.training.test_trainer import Stop, checkpoint, events, trainer


class Log(ml.Callback):
    def __init__(self):
        self.seen = []

    def on_start(self, trainer):
        self.seen.append(f"start {trainer.step}")

    def on_step(self, trainer, step, metrics):
        self.seen.append(f"step {step}")
        trainer.log("mine/twice", 2 * metrics["loss"].item())

    def on_validation(self, trainer, step, evaluation):
        self.seen.append(f"validation {step}")

    def on_test(self, trainer, step, evaluation):
        self.seen.append("test")

    def on_end(self, trainer):
        self.seen.append("end")


class Losses(ml.Callback):
    def __init__(self):
        self.losses = []

    def on_step(self, trainer, step, metrics):
        self.losses.append(metrics["loss"].item())

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Scripted(ml.MAML):
    """Its metric "mae" follows a list, with one entry for each outer step."""

    def __init__(self, model, script):
        super().__init__(model, loss=F.mse_loss)
        self.script = script
        self.register_buffer("mae", torch.tensor(0.0))

    def set_progress(self, step, total):
        self.mae.fill_(self.script[step])

    def score(self, weights, x, y):
        outcome = super().score(weights, x, y)
        return replace(outcome, metrics=outcome.metrics | {"mae": self.mae, "odd": self.mae})


def scripted(folder, script, **options):
    algorithm = Scripted(ml.nn.Linear(1, 1), script)
    settings = {"steps": len(script), "validate_every": 1, "meta_batch": 1, "execution": "loop"}
    settings |= {"val_tasks": 2, "test_tasks": 2, "check": "skip", "run_dir": folder} | options
    optimizer = torch.optim.SGD(algorithm.parameters(), 0.001)
    return ml.Trainer(algorithm, ml.tasks.Sinusoids(), optimizer, **settings)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_callback_hears_of_every_event_in_order(tmp_path):
    trainer(tmp_path, steps=3, callbacks=[log := Log()]).fit()
    expected = "start 0,validation 0,step 1,step 2,validation 2,step 3,validation 3,test,end"
    assert log.seen == expected.split(",")
    mine, theirs = (events(tmp_path).Scalars(tag) for tag in ("mine/twice", "train/loss"))
    assert [(p.step, p.value) for p in mine] == [(p.step, 2 * p.value) for p in theirs]


def test_the_state_of_callbacks_survives_a_crash(tmp_path):
    trainer(tmp_path / "whole", callbacks=[whole := Losses()]).fit()
    broken = trainer(tmp_path / "cut", callbacks=[log := Log(), Losses(), Losses()])
    broken.algorithm.stop_at = 5
    with pytest.raises(Stop):
        broken.fit()
    assert log.seen[-1] == "end"
    resumed = [Losses(), Losses()]
    trainer(tmp_path / "cut", callbacks=resumed).fit(resume=True)
    assert [each.losses for each in resumed] == [whole.losses] * 2


def test_state_that_a_checkpoint_cannot_hold_is_refused(tmp_path):
    losses = Losses()
    losses.losses = [tmp_path]
    with pytest.raises(ml.MetalearnError, match=r"Losses.state_dict returned a \w*Path"):
        trainer(tmp_path, callbacks=[losses]).fit()


def test_callbacks_can_be_listed_in_a_configuration(command, tmp_path):
    listed = f"'trainer.callbacks=[{{_target_:{__name__}.Losses}}]'"
    quick = "run_dir=a trainer.val_tasks=2 trainer.test_tasks=2 execution=loop"
    command(f"train {quick} trainer.steps=2 {listed}")
    command("train run_dir=a resume=true trust_code=true trainer.steps=3")
    assert len(checkpoint(tmp_path / "a")["callbacks"]["user.Losses"]["losses"]) == 3


@pytest.mark.parametrize(
    ("options", "best"),
    [({"monitor": "mae"}, 2), ({"monitor": "odd", "monitor_mode": "max"}, 3)],
)
def test_the_monitored_metric_chooses_the_best_checkpoint(tmp_path, options, best):
    script = [3.0, 1.0, 4.0, 2.0]
    evaluation = scripted(tmp_path, script, **options).fit()
    assert checkpoint(tmp_path, "best")["step"] == best
    assert results(tmp_path)["val"] == {options["monitor"]: script[best - 1]}
    assert results(tmp_path)["test"]["mae"]["mean"] == evaluation.metrics["mae"].mean
    assert [point.value for point in events(tmp_path).Scalars("val/mae")] == [0, *script]


@pytest.mark.parametrize(("monitor", "advice"), [("mea", "mae"), ("odd", "monitor_mode")])
def test_a_monitor_that_is_unclear_is_refused_before_anything_is_written(tmp_path, monitor, advice):
    with pytest.raises(ml.MetalearnError, match=advice):
        scripted(tmp_path / "a", [1.0], monitor=monitor).fit()
    assert not (tmp_path / "a").exists()


def test_patience_counts_validations_and_holds_after_a_resume(tmp_path):
    script = [3.0, 4.0, 2.0, 2.0, 5.0, 1.0, 1.0]
    for resume in (False, True):
        scripted(tmp_path, script, monitor="mae", patience=2).fit(resume=resume)
        assert (results(tmp_path)["steps"], results(tmp_path)["stopped_early"]) == (5, True)


@pytest.mark.parametrize("phase", ["validation", "test"])
def test_a_signal_ends_scoring_at_once_and_the_run_resumes(tmp_path, phase):
    class Signalling(ml.Callback):
        done = None

        def on_progress(self, trainer, now, done, total):
            if now == phase and trainer.step and done:
                if self.done is None:
                    os.kill(os.getpid(), signal.SIGTERM)
                self.done = done

    many = {"steps": 2, "val_tasks": 100, "test_tasks": 100}
    expected = trainer(tmp_path / "whole", **many).fit()
    with pytest.raises(KeyboardInterrupt):
        trainer(tmp_path / "cut", callbacks=[signalling := Signalling()], **many).fit()
    assert signalling.done < 50
    assert checkpoint(tmp_path / "cut")["step"] == 2
    assert_same(trainer(tmp_path / "cut", **many).fit(resume=True).per_task, expected.per_task, 0)


def test_validation_and_the_test_show_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    trainer(tmp_path, steps=1, val_tasks=7, test_tasks=9).fit()
    shown = capsys.readouterr().err
    assert "validation 1/7 tasks" in shown and "test 1/9 tasks" in shown
