import json

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler

import metalearn as ml
from tests.custom_functions import Applying, KeepsIntermediate
from tests.support import assert_same


class Stop(Exception):
    pass


class Interruptible(ml.MAML):
    stop_at = None

    def set_progress(self, step, total):
        if step == self.stop_at:
            raise Stop


def trainer(folder, *middle, optimizer=torch.optim.Adam, schedule=None, rate=0.01, **options):
    torch.manual_seed(0)
    layers = ml.nn.Linear(1, 8), *middle, torch.nn.Tanh(), ml.nn.Linear(8, 1)
    maml = Interruptible(ml.nn.Sequential(*layers), loss=F.mse_loss)
    outer = optimizer(maml.parameters(), lr=rate)
    settings = {"steps": 6, "meta_batch": 2, "val_tasks": 4, "test_tasks": 4, "execution": "loop"}
    settings |= {"validate_every": 2, "checkpoint_every": 3, "log_every": 1} | options
    scheduler = schedule and schedule(outer)
    return ml.Trainer(
        maml, ml.tasks.Sinusoids(), outer, run_dir=folder, scheduler=scheduler, **settings
    )


def checkpoint(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True)


def events(folder):
    return EventAccumulator(str(folder / "tensorboard")).Reload()


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        lambda outer: lr_scheduler.CosineAnnealingLR(outer, 6),
        lambda outer: lr_scheduler.OneCycleLR(outer, 0.1, total_steps=6),
        lambda outer: lr_scheduler.ReduceLROnPlateau(outer, patience=0, threshold=0.9),
    ],
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, schedule):
    def start(name):
        return trainer(tmp_path / name, torch.nn.Dropout(0.2), schedule=schedule)

    expected, broken = start("whole").fit(), start("broken")
    broken.algorithm.stop_at = 5
    with pytest.raises(Stop):
        broken.fit()
    assert start("broken").fit(resume=True) == expected
    whole, resumed = (checkpoint(tmp_path / name) for name in ("whole", "broken"))
    assert_same(resumed["weights"], whole["weights"], tolerance=0)
    assert [e.step for e in events(tmp_path / "broken").Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]


def test_a_new_outer_rate_takes_effect_on_resume(tmp_path):
    trainer(tmp_path, steps=2).fit()
    before = checkpoint(tmp_path)
    trainer(tmp_path, steps=4, rate=0.0).fit(resume=True)
    assert checkpoint(tmp_path)["step"] == 4
    assert_same(checkpoint(tmp_path)["weights"], before["weights"], tolerance=0)


def test_the_best_checkpoint_is_chosen_on_validation_tasks_and_tested(tmp_path):
    run = trainer(tmp_path, rate=1.5, validate_every=1, steps=7)
    scores = run.fit()
    losses = {event.step: event.value for event in events(tmp_path).Scalars("val/loss")[1:]}
    best = checkpoint(tmp_path, "best")
    assert best["step"] == min(losses, key=losses.get) != 7
    assert_same(dict(run.algorithm.model.state_dict()), best["weights"], tolerance=0)
    assert ml.evaluate(run.algorithm, run.tasks, count=4, execution="loop") == scores
    assert json.loads((tmp_path / "results.json").read_text())["test"] == scores.as_dict()


@pytest.mark.parametrize(("option", "order"), [("clip_norm", 2), ("clip_value", torch.inf)])
def test_clipping_bounds_the_step(tmp_path, option, order):
    run = trainer(tmp_path, optimizer=torch.optim.SGD, rate=1.0, steps=1, **{option: 0.01})
    before = torch.nn.utils.parameters_to_vector(run.algorithm.parameters())
    run.fit()
    moved = torch.nn.utils.parameters_to_vector(run.algorithm.parameters()) - before
    assert moved.norm(order).item() == pytest.approx(0.01, rel=1e-3)


def test_an_optimizer_that_needs_a_closure_works(tmp_path):
    run = trainer(tmp_path, optimizer=torch.optim.LBFGS, rate=0.1, steps=1)
    tasks = run.tasks.sample("train", range(2))
    before = ml.evaluate(run.algorithm, tasks).loss.mean
    run.fit()
    assert ml.evaluate(run.algorithm, tasks).loss.mean < 0.8 * before


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tmp_path):
    run = trainer(tmp_path, optimizer=torch.optim.SGD, rate=1e20)
    with pytest.raises(ml.MetalearnError, match=r"Outer step 2.*Lower"):
        run.fit()
    assert all(parameter.isfinite().all() for parameter in run.algorithm.parameters())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "is not readable"),
        (lambda path: torch.save({"format": 99}, path), "format 99"),
        (lambda path: path.unlink(), r"would overwrite best\.pt"),
    ],
)
def test_a_bad_checkpoint_stops_a_resume(tmp_path, spoil, message):
    trainer(tmp_path, steps=1).fit()
    for name in ("last.pt", "previous.pt"):
        spoil(tmp_path / "checkpoints" / name)
    with pytest.raises(ml.MetalearnError, match=message):
        trainer(tmp_path).fit(resume=True)


@pytest.mark.parametrize(
    ("function", "is_wrong"),
    [(torch.relu, False), (KeepsIntermediate.apply, True), (lambda x: x * x.detach(), True)],
)
def test_a_wrong_meta_gradient_is_reported_before_step_one(tmp_path, caplog, function, is_wrong):
    if is_wrong:
        with pytest.raises(ml.MetalearnError, match="differs from finite differences"):
            trainer(tmp_path, Applying(function), check="error").fit()
    trainer(tmp_path, Applying(function), steps=1).fit()
    assert ("differs from finite differences" in caplog.text) == is_wrong


def test_first_order_is_not_reported_as_wrong(tmp_path, caplog):
    run = trainer(tmp_path, steps=1)
    run.algorithm.first_order = True
    run.fit()
    assert not caplog.text
