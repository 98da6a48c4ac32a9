"""The test that ends a run, its comparison and intervals, and the final fit."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.core.targets import Values
from tests.training.test_trainer import checkpoint


def lines(targets=1, sizes=(20,)):
    def line(generator):
        size = sizes[torch.randint(len(sizes), (), generator=generator)]
        x = torch.randn(size, 1, generator=generator)
        y = x + torch.randn(size, targets, generator=generator)
        return ml.Task(x[:10], y[:10], x[10:], y[10:])

    return ml.tasks.Generated(line)


def make(folder, tasks, algorithm=None, optimizer=None, loss=F.mse_loss, **options):
    algorithm = algorithm or ml.MAML(torch.nn.Linear(1, 1), loss=loss)
    optimizer = optimizer or torch.optim.SGD(algorithm.parameters(), 0.01)
    short = {"steps": 2, "meta_batch": 2, "val_tasks": 4, "test_tasks": 6, "execution": "loop"}
    return ml.Trainer(algorithm, tasks, optimizer, run_dir=folder, **short | options)


def results_of(trainer):
    trainer.fit()
    return json.loads((trainer.run_dir / "results.json").read_text())


def pinball(prediction, y):
    return torch.maximum(0.9 * (y - prediction), 0.1 * (prediction - y)).mean()


def test_the_trained_algorithm_adapts_once_to_each_test_task(tmp_path):
    adaptations, tasks = Counter(), lines()

    class Counting(ml.MAML):
        def loss_at_step(self, support, weights, step):
            adaptations[support.x.sum().item(), weights["bias"].item()] += 1
            return super().loss_at_step(support, weights, step)

    maml = Counting(torch.nn.Linear(1, 1), loss=F.mse_loss)
    found = results_of(make(tmp_path, tasks, maml, compare=True))
    inputs = [tasks.task("test", number).support_x.sum().item() for number in range(6)]
    assert [adaptations[x, maml.model.bias.item()] for x in inputs] == [1] * 6
    assert "intervals" in found and found["comparison"]["metric"] == "squared_error"
    unadapted = found["comparison"]["against"]["no_adaptation"]["mean"]
    assert unadapted == pytest.approx(found["test"]["loss"]["by_step"][0])


@pytest.mark.parametrize(("targets", "sizes"), [(1, (12, 20, 23)), (101, (20,))])
def test_the_kept_errors_are_those_of_all_held_out_queries(tmp_path, targets, sizes):
    tasks, maml = lines(targets, sizes), ml.MAML(torch.nn.Linear(1, targets), loss=F.mse_loss)
    make(tmp_path, tasks, maml).fit()
    drawn = [tasks.task("val", n) for n in range(4)] + [tasks.task("test", n) for n in range(6)]
    errors = [(maml.predict(t.query_x, maml.adapt_to(t)) - t.query_y).abs() for t in drawn]
    kept = json.loads((tmp_path / "intervals.json").read_text())["adapted"]
    torch.testing.assert_close(torch.tensor(kept), torch.cat(errors).sort(0).values)


def test_everyone_in_a_comparison_is_scored_by_the_runs_loss(tmp_path):
    tasks = lines()
    fixed = ml.MAML(torch.nn.Linear(1, 1), loss=F.mse_loss, steps=0)
    rivals = {"rival": make(tmp_path / "rival", tasks, fixed)}
    found = results_of(make(tmp_path / "a", tasks, loss=pinball, compare=True, rivals=rivals))
    comparison, tested = found["comparison"], [tasks.task("test", n) for n in range(6)]
    assert comparison["metric"] == "loss"
    assert comparison["meta_learned"]["mean"] == found["test"]["loss"]["mean"]
    expected = np.mean([pinball(fixed.model(t.query_x), t.query_y).item() for t in tested])
    assert comparison["against"]["rival"]["mean"] == pytest.approx(expected)
    doubled = [task.to(dtype=torch.float64) for task in tested]
    fits = [
        [Values().fit_baseline(t.support_x, t.support_y, p) for t in doubled]
        for p in Values.penalties
    ]
    by_strength = [
        np.mean([pinball(f(t.query_x), t.query_y) for f, t in zip(own, doubled, strict=True)])
        for own in fits
    ]
    assert np.isclose(by_strength, comparison["against"]["ridge"]["mean"]).any()


def test_baselines_are_not_scored_by_a_loss_of_logits(tmp_path):
    def of_logits(prediction, y):
        return F.binary_cross_entropy_with_logits(prediction, (y > 0).to(y))

    found = results_of(make(tmp_path, lines(), loss=of_logits, compare=True))
    assert set(found["comparison"]["against"]) == {"no_adaptation", "untrained_start"}


def spoilt(split, at_steps=None):
    """Returns tasks whose split has a NaN, and a callback that limits that to some steps."""

    class Spoilt(ml.tasks.Sinusoids, ml.Callback):
        step = 0

        def on_step(self, trainer, step, metrics):
            self.step = step

        def sample(self, asked, numbers, *, seed=0):
            tasks = super().sample(asked, numbers, seed=seed)
            if asked == split and 1 in numbers and self.step in (at_steps or [self.step]):
                tasks.query_y[numbers.index(1)] = torch.nan
            return tasks

    return (tasks := Spoilt()), [tasks]


@pytest.mark.parametrize(
    ("split", "at_steps", "stopped_at"), [("test", None, 4), ("val", None, 1), ("val", [2, 3], 3)]
)
def test_a_score_that_is_not_finite_stops_the_run(tmp_path, split, at_steps, stopped_at):
    tasks, callbacks = spoilt(split, at_steps)
    options = {"steps": 4, "validate_every": 1}
    with pytest.raises(ml.MetalearnError, match=f"not finite in 1 of the {split}.* in task 1 "):
        make(tmp_path, tasks, callbacks=callbacks, **options).fit()
    assert checkpoint(tmp_path)["step"] == stopped_at and not (tmp_path / "results.json").exists()
    make(tmp_path, ml.tasks.Sinusoids(), **options).fit(resume=True)
    assert np.isfinite(checkpoint(tmp_path)["trainer"]["validation"][stopped_at])


def test_a_single_lapse_in_validation_is_never_the_best_and_ends_nothing(tmp_path):
    tasks, callbacks = spoilt("val", [0, 3])
    found = results_of(make(tmp_path, tasks, callbacks=callbacks, steps=3, validate_every=1))
    assert (found["steps"], found["best_step"]) == (3, 2)


class Halving(ml.Callback):
    def on_validation(self, trainer, step, evaluation):
        trainer.optimizer.param_groups[0]["lr"] /= 2
        trainer.algorithm.lr *= 1.1


@pytest.mark.parametrize("by", ["plateau", "callback", "plateau, and only then a final fit"])
def test_the_final_fit_repeats_the_rates_of_the_run(tmp_path, by):
    rows = pd.DataFrame({"shop": np.arange(300) % 15, "price": np.sin(np.arange(300))})
    table = ml.tasks.Table(
        rows.assign(sales=-2 * rows.price), task_column="shop", target_column="sales"
    )
    rates, options = [], {"steps": 6, "validate_every": 2}

    def fit(**more):
        torch.manual_seed(0)
        maml = ml.MAML(torch.nn.Linear(1, 1), loss=F.mse_loss)
        optimizer = torch.optim.SGD(maml.parameters(), 0.01)
        optimizer.register_step_pre_hook(
            lambda *_: rates.append((optimizer.param_groups[0]["lr"], maml.lr))
        )
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        more |= {"callbacks": [Halving()]} if by == "callback" else {"scheduler": plateau}
        make(tmp_path, table, maml, optimizer, **options | more).fit(resume=True)

    if "then" in by:  # the run keeps its start, but no record of its rates
        fit(compare=True)
    fit(final_fit=True)
    assert len(rates) == 12 and rates[6:] == rates[:6] and rates[5] != rates[0]
