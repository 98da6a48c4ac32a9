"""Frequencies from dates and numbers, and lags that count time."""

import numpy as np
import pandas as pd
import pytest
import torch

import metalearn as ml
from metalearn.tasks.timeline import Frequency, days_of

COLUMNS = {"task_column": "shop", "target_column": "sales", "order_column": "time"}


@pytest.mark.parametrize(
    ("spacing", "season"),
    [
        *[
            ("MS", 12),
            ("ME", 12),
            ("QS", 4),
            ("QE", 4),
            ("YS", 1),
            ("YE", 1),
            ("6MS", 2),
            ("BME", 12),
            ("BQS", 4),
        ],
        *[
            ("W-TUE", 52),
            ("28D", 13),
            ("D", 7),
            ("B", 5),
            ("h", 24),
            ("30min", 48),
            ("6h", 4),
            ("10min", 144),
        ],
    ],
)
def test_dates_with_gaps_give_their_season_and_continue_as_pandas_does(spacing, season):
    dates = days_of(pd.date_range("2019-01-01", periods=44, freq=spacing))
    kept = np.delete(np.arange(40), [1, 7, 8, 20])
    frequency = Frequency.inferred(dates[kept], 0 * kept, are_dates=True)
    assert frequency.season == season
    steps = frequency.steps(dates[kept], 0 * kept)
    assert (steps - steps[0]).tolist() == kept.tolist()
    assert frequency.after(dates[[39] * 4], np.arange(1, 5), dates[kept]) == pytest.approx(
        dates[40:], abs=1e-10
    )


@pytest.mark.parametrize(
    ("times", "following", "season"),
    [
        ([1952, 1957, 1967, 1972], 1977, 1),
        ([202410, 202411, 202412], 202501, 12),
        ([202450, 202451, 202452, 202501], 202502, 52),
        ([20241229, 20241230, 20241231], 20250101, 7),
    ],
)
def test_whole_numbers_may_be_dates(times, following, season):
    times = np.array(times, float)
    frequency = Frequency.inferred(times, np.zeros(len(times), int), are_dates=False)
    assert (frequency.after(times[-1:], np.array([1]), times)[0], frequency.season) == (
        following,
        season,
    )


def test_a_month_keeps_its_day_and_any_day_stands_for_it():
    dates = days_of(pd.to_datetime(["2022-12-28", "2023-01-28", "2023-02-28", "2023-03-28"]))
    frequency = Frequency.inferred(dates[:3], np.zeros(3, int), are_dates=True)
    assert frequency.after(dates[2:3], np.array([1]), dates[:3]) == dates[3]
    assert np.diff(frequency.places(days_of(pd.to_datetime(["2023-04-01", "2023-05-31"])))) == 1


def test_each_series_may_start_its_weeks_on_another_day():
    times, series = np.r_[0:70:7, 3:70:7].astype(float), np.repeat([0, 1], 10)
    frequency = Frequency.inferred(times, series, are_dates=True)
    assert frequency == Frequency("day", 7) and not frequency.misplaced(times, series).any()


def counting(times, shops=10):
    """Each value is its time plus 1000 for each shop, and the time is also a feature."""
    rows = [(f"s{s}", t, 1000 * s + t) for s in range(shops) for t in times]
    return pd.DataFrame(rows, columns=["shop", "time", "sales"])


def test_days_follow_their_own_clock_and_an_empty_flag_means_no():
    days = pd.date_range(end="2024-10-25", periods=190, freq="B", tz="Europe/Berlin")
    rows = counting(range(190), 1).assign(time=days, holiday=[1, *[None] * 9] * 19)
    source = ml.tasks.Series(rows, **COLUMNS, horizon=2)
    assert (source.form.season, [column.name for column in source.form.ahead]) == (5, ["holiday"])
    times = source.history.times
    following = source.form.frequency.after(times[-1:], np.array([1]), times)
    _, written = source.spelling.columns(["s0"], np.array([0]), following)
    assert written[0] == pd.Timestamp("2024-10-28", tz="Europe/Berlin")


def test_codes_that_jump_at_each_year_are_not_taken_for_gaps():
    quarters = counting([10 * year + q for year in range(2010, 2020) for q in (1, 2, 3, 4)])
    with pytest.raises(ml.InputError, match="code for a period"):
        ml.tasks.Series(quarters, **COLUMNS, horizon=2)
    assert ml.tasks.Table(quarters, **COLUMNS, lags=1).make_input_format().frequency is None


def lagged_by(table):
    """The distances between targets and their lags, in the user's units."""
    tasks = [table.task(split, n) for split in ("train", "test") for n in range(30)]
    found = torch.cat([(t.query_y - t.query_x) * t.extras["scale"] for t in tasks])
    return set(found.round().flatten().tolist())


def test_a_lag_counts_time_where_it_is_regular_and_else_rows():
    regular = counting([t for t in range(40) if t not in (9, 31)])
    assert lagged_by(ml.tasks.Table(regular, **COLUMNS, lags=[3], features=[])) == {3}
    visits = counting(np.cumsum([3, 7, 12] * 8))
    assert lagged_by(ml.tasks.Table(visits, **COLUMNS, lags=[3], features=[])) == {22}


def test_with_lags_training_ends_before_validation_and_that_before_the_test():
    table = ml.tasks.Table(counting(range(40)), **COLUMNS, lags=1, shots=4, features=["time"])
    column = table.make_input_format().features[0]

    def times(source, split):
        coded = torch.cat([source.task(split, n).query_x[:, 0] for n in range(60)])
        return (coded * column.scale + column.mean).round()

    train, val, test = (times(table, split) for split in ("train", "val", "test"))
    assert train.max() < val.min() and val.max() < test.min()
    assert times(table.with_held_out_data(), "train").max() == 39


@pytest.mark.parametrize("wanders", [True, False])
def test_with_lags_an_output_of_zero_is_about_the_best_plain_forecast(wanders):
    noise = np.random.default_rng(0).normal(size=(10, 100))
    rows = counting(range(100)).assign(sales=50 + (noise.cumsum(1) if wanders else noise).flatten())
    tasks = ml.tasks.Table(rows, **COLUMNS, lags=2).sample("test", range(100))
    errors = torch.cat([task.query_y * task.extras["scale"] for task in tasks])
    assert errors.square().mean() == pytest.approx(1, abs=0.3)


def test_small_counts_with_lags_are_amounts():
    rows = counting(range(20)).assign(sales=np.random.default_rng(0).poisson(0.4, 200))
    task = ml.tasks.Table(rows, **COLUMNS, lags=2).task("train", 0)
    assert task.target.is_continuous and task.support_x.shape[1] == 2  # the time is no feature
