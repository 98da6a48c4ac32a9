import json
import logging
import signal
import warnings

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


def test_the_same_trainer_resumes_with_its_schedule_where_the_checkpoint_had_it(tmp_path):
    cosine = {"schedule": lambda outer: lr_scheduler.CosineAnnealingLR(outer, 6)}
    expected = trainer(tmp_path / "whole", **cosine).fit()
    broken = trainer(tmp_path / "a", **cosine)
    broken.algorithm.stop_at = 5
    with pytest.raises(Stop):
        broken.fit()
    broken.algorithm.stop_at = None
    assert broken.fit(resume=True) == expected
    assert_same(*(checkpoint(tmp_path / name)["weights"] for name in ("a", "whole")), tolerance=0)


def test_a_monitored_metric_that_only_some_tasks_report_is_named(tmp_path):
    def objective(model, x, y, extras):
        error = F.mse_loss(model(x), y)
        return {"error": error} | ({"rare": 0 * error} if y.equal(first.query_y) else {})

    tasks, maml = ml.tasks.Sinusoids(), ml.MAML(ml.models.MLP(1, 1), objective=objective)
    first, optimizer = tasks.task("val", 0), torch.optim.Adam(maml.parameters())
    options = {"steps": 1, "val_tasks": 2, "execution": "loop", "monitor": "loss/rare"}
    with pytest.raises(ml.InputError, match="monitor cannot be 'loss/rare'"):
        ml.Trainer(maml, tasks, optimizer, run_dir=tmp_path, **options).fit()
    assert (tmp_path / "split.json").exists()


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


@pytest.mark.parametrize("function", [KeepsIntermediate.apply, lambda x: x * x.detach()])
def test_a_wrong_meta_gradient_stops_the_run_before_anything_is_written(tmp_path, caplog, function):
    with pytest.raises(ml.MetalearnError, match=r"differs from finite differences.*The cause is"):
        trainer(tmp_path / "a", Applying(function)).fit()
    assert not (tmp_path / "a").exists()
    trainer(tmp_path, Applying(function), steps=1, check="warn").fit()
    assert "differs from finite differences" in caplog.text


def test_a_check_that_cannot_run_stops_only_a_run_that_insists(tmp_path):
    def only_in_float32(x):
        assert x.dtype == torch.float32
        return x

    assert trainer(tmp_path / "a", Applying(only_in_float32), steps=1).fit().tasks == 4
    with pytest.raises(ml.MetalearnError, match="cannot be checked in float64"):
        trainer(tmp_path / "b", Applying(only_in_float32), check="error").fit()


def shifted(folder, **options):
    """A run whose loss has a trained tensor of its own."""
    torch.manual_seed(0)
    shift = torch.full((), 2.0, requires_grad=True)
    maml = ml.MAML(torch.nn.Linear(1, 1), loss=lambda found, y: F.mse_loss(found + shift, y))
    optimizer = torch.optim.SGD(
        [{"params": maml.parameters(), "lr": 0.01}, {"params": [shift]}], 1.1
    )
    short = {"meta_batch": 2, "val_tasks": 4, "test_tasks": 4, "validate_every": 1}
    run = ml.Trainer(maml, ml.tasks.Sinusoids(), optimizer, run_dir=folder, **short | options)
    return run.fit(resume=True), shift


def test_a_tensor_that_only_the_optimizer_holds_is_resumed_and_tested_at_its_best(tmp_path):
    expected, shift = shifted(tmp_path / "whole", steps=6, execution="loop")
    shifted(tmp_path / "cut", steps=3, execution="loop")
    assert shifted(tmp_path / "cut", steps=6, execution="loop")[0] == expected
    last, best = (checkpoint(tmp_path / "cut", name)["outside"] for name in ("last", "best"))
    assert last == checkpoint(tmp_path / "whole")["outside"] and last != best == [shift]


def test_settings_that_would_silently_not_work_are_refused(tmp_path):
    meta_sgd = ml.MetaSGD(torch.nn.Linear(1, 1), loss=F.mse_loss)
    of_model = torch.optim.Adam(meta_sgd.model.parameters())
    with pytest.raises(ml.InputError, match="would not be learnt"):
        ml.Trainer(meta_sgd, ml.tasks.Sinusoids(), of_model, run_dir=tmp_path, steps=1)
    for wrong in ({"callbacks": [ml.Callback]}, {"test_on": [[]]}, {"autocast": torch.float16}):
        with pytest.raises(ml.InputError, match=f"{min(wrong)} must be"):
            trainer(tmp_path, **wrong)
    with pytest.raises(ml.InputError, match="follows the validation loss"):
        trainer(tmp_path, schedule=lambda outer: lr_scheduler.ReduceLROnPlateau(outer, "max"))


def test_a_run_leaves_the_process_as_it_found_it(tmp_path):
    def switches():
        deterministic = torch.are_deterministic_algorithms_enabled()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return deterministic, handlers, logging.getLogger("metalearn").handlers[:]

    def record(x):
        seen.add((torch.get_default_dtype(), id(warnings.filters)))
        return x

    seen, before = set(), switches()
    cosine = {"schedule": lambda outer: lr_scheduler.CosineAnnealingLR(outer, 6)}
    for steps in (1, 2):
        run = trainer(tmp_path, Applying(record), steps=steps, deterministic=True, **cosine)
        run.fit(resume=True)
    assert switches() == before and seen == {(torch.float32, id(warnings.filters))}


def test_first_order_is_not_reported_as_wrong(tmp_path, caplog):
    run = trainer(tmp_path, steps=1)
    run.algorithm.first_order = True
    run.fit()
    assert not caplog.text
