"""Series as tasks, a run on them, and its predictor."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import metalearn as ml
from metalearn.cli import main
from metalearn.evaluation.forecast_baselines import simple_forecasts
from metalearn.evaluation.intervals import errors_by_step
from metalearn.tasks.series.smoothing import smoothed

COLUMNS = {"task_column": "shop", "target_column": "sales", "order_column": "month"}
DATA = " ".join(f"data.{key}={value}" for key, value in COLUMNS.items())
MONTHS = pd.period_range("2020-01", periods=52, freq="M").astype(str)


def shops(names, seed=0):
    """Of very different sizes, with a season, and a price that each one answers to differently."""
    generator, parts = np.random.default_rng(seed), []
    for name in names:
        price, level = generator.normal(size=52), 10 ** generator.uniform(0, 6)
        effect = generator.choice([-0.15, 0.15]) * price + 0.1 * np.sin(np.arange(52) * np.pi / 6)
        sales = level * (1 + effect + generator.normal(0, 0.01, 52))
        own = {"region": generator.choice(["north", "south"]), "price": price, "sales": sales}
        parts.append(pd.DataFrame({"shop": name, "month": MONTHS, **own}))
    rows = pd.concat(parts, ignore_index=True)
    return rows[rows.month < MONTHS[48]], rows[rows.month >= MONTHS[48]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    shops(range(60))[0].to_csv(folder / "past.csv", index=False)
    keys = f"{DATA} data.horizon=4 data.root={folder}/past.csv run_dir={folder}/run"
    short = "trainer.steps=60 trainer.validate_every=60 trainer.meta_batch=8 model.hidden=8"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "statsforecast.models", None)
        words = (
            f"train experiment=forecast {keys} {short} suggested.prior_scale=1 execution=batched"
        )
        assert main(words.split()) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def new(run):
    """A predictor of shops that were not trained on, with their past and their future."""
    past, future = shops(range(100, 130), seed=1)
    return ml.Predictor.from_run(run, past), past, future


def test_the_run_reports_what_the_future_then_gives_and_adaptation_finds_each_price_effect(
    run, new
):
    results, (predictor, _, future) = json.loads((run / "results.json").read_text()), new
    against, real = results["comparison"]["against"], predictor.score(future)
    assert against.keys() == {"no_adaptation", "smoothing_alone", "seasonal_naive", "pooled_linear"}
    assert all(results["test"]["mase"]["mean"] < 0.7 * other["mean"] for other in against.values())
    assert real["mase"] == pytest.approx(results["test"]["mase"]["mean"], rel=0.3)
    assert 0.8 < real["coverage"] <= 1
    for series in ("known", "held_out"):
        own = results["forecast"][series]
        assert len(own["mase_by_step"]) == len(own["coverage_by_step"]) == 4
    assert (run / "predictions.png").exists()


def test_evaluate_gives_the_mase_of_the_runs_test(run, command):
    expected = json.loads((run / "results.json").read_text())["test"]["mase"]["mean"]
    source = ml.tasks.Series(run.parent / "past.csv", **COLUMNS, horizon=4)
    in_python = ml.evaluate(ml.load(run, "best"), source).metrics["mase"].mean
    printed = json.loads(command(f"evaluate {run}").out)["test"]["mase"]["mean"]
    assert [in_python, printed] == pytest.approx([expected] * 2, rel=1e-4)


def test_score_and_predict_measure_what_forecast_gives(new):
    predictor, past, future = new
    found = predictor.forecast(interval=0.9, future=future.drop(columns="sales"))
    assert list(found) == ["shop", "month", "prediction", "lower", "upper"]
    both = future.merge(found, on=["shop", "month"], validate="1:1")
    assert len(both) == len(future)
    naive = past.groupby("shop").sales.apply(lambda own: own.diff(12).abs().mean())
    errors = (both.sales - both.prediction).abs() / both.shop.map(naive)
    scores = predictor.score(future)
    assert scores["mase_by_step"] == pytest.approx(errors.groupby(both.month).mean().tolist())
    assert scores["coverage"] == both.sales.between(both.lower, both.upper).mean()
    some = predictor.predict(future[::-7].assign(sales=0)).values
    assert some.flatten().tolist() == pytest.approx(both.prediction[::-7].tolist(), rel=1e-4)


def test_new_rows_update_a_saved_predictor_as_if_it_had_always_had_them(run, new, command):
    predictor, past, future = new
    is_early = (past.month < MONTHS[45]) & (past.shop < 128)
    past[is_early].assign(sales=past.sales.where(past.month != MONTHS[44], 7)).to_csv("early.csv")
    past[~is_early | (past.month == MONTHS[44])].to_csv("since.csv", index=False)
    future.to_csv("future.csv", index=False)
    command(f"adapt {run} early.csv --out early.pt")
    out = command("forecast early.pt since.csv --future future.csv --interval 0.8").out
    expected = predictor.forecast(interval=0.8, future=future)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(out)), expected, rtol=1e-4)
    assert "'price', such as those of '100' at 2023-10" in command("forecast early.pt", 1).err
    assert (
        "left alone"
        in command("forecast early.pt since.csv --future future.csv --out early.csv", 1).err
    )


def test_updating_one_series_moves_no_other(run, new):
    _, past, future = new
    rows = pd.concat([past, future.assign(sales=np.nan)]).query("shop < 102")
    rows["month"] = pd.to_datetime(rows.month).add(pd.Timedelta(days=27)).dt.strftime("%d/%m/%Y")
    predictor = ml.Predictor.from_run(run, rows)
    row = pd.DataFrame({"shop": [100], "month": "28/01/2024", "sales": past.sales.iloc[47]})
    found = predictor.with_examples(row).forecast()
    assert found.groupby("shop").month.first().tolist() == ["28/02/2024", "28/01/2024"]
    with pytest.raises(ml.InputError, match="3 such steps apart"):
        ml.Predictor.from_run(run, past[::3])


def test_threads_share_a_predictor(new):
    predictor, _, future = new
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: predictor.forecast(future=future), range(3)))
    pd.testing.assert_frame_equal(found[0], found[2], rtol=1e-4)


def test_awkward_series_get_sound_forecasts(run, caplog):
    values = {
        "one": [5.0],
        "three": [5.0, 5.2, 4.9],
        "zeros": [0.0] * 30,
        "flat": [1e12] * 30,
        "falling": list(np.linspace(60, 0, 30)),
        "signed": list(np.linspace(30, -30, 30)),
        "holes": [5.0, np.nan, np.nan, 5.2] * 7 + [5.1, np.nan],
        "empty": [np.nan] * 3,
    }
    rows = [(n, m, v) for n, own in values.items() for m, v in zip(MONTHS[30 - len(own) : 30], own)]  # noqa: B905
    late = ["one", "holes"]
    rows += [
        (name, month, np.nan) for name in values for month in MONTHS[30:34] if name not in late
    ]
    table = pd.DataFrame(rows, columns=["shop", "month", "sales"]).assign(price=0, region="north")
    table = table.assign(month=pd.to_datetime(table.month)).sample(frac=1, random_state=0)
    ahead = pd.DataFrame({"shop": np.repeat(late, 4), "month": [*MONTHS[30:34]] * 2, "price": 0})
    found = ml.Predictor.from_run(run, table).forecast(interval=0.9, future=ahead)
    assert "the series 'empty'" in caplog.text
    assert set(found.month) == set(pd.to_datetime(MONTHS[30:34])) and len(found) == 28
    found = found.set_index("shop")
    assert ((found.lower <= found.prediction) & (found.prediction <= found.upper)).all()
    assert found.lower.drop("signed").min() == 0 and found.prediction["signed"].max() < 0
    assert found.prediction[["one", "three", "holes"]].between(4, 6).all()
    assert found.prediction["flat"].tolist() == pytest.approx([1e12] * 4, rel=0.1)


@pytest.mark.parametrize(
    "ending", [None, *(pytest.param(e, marks=pytest.mark.slow) for e in ("pt2", "onnx"))]
)
def test_an_export_takes_the_users_units(new, ending, tmp_path, monkeypatch):
    (predictor, past, future), networks = new, []
    if ending is None:  # only the network that would be traced, which takes long
        monkeypatch.setattr(
            "metalearn.deploy.predictor.export_network", lambda n, *_: networks.append(n)
        )
    predictor.export(path := tmp_path / f"model.{ending}")
    window, rows = predictor.input_format.window, pd.concat([past, future]).query("shop == 103")
    months = pd.to_datetime(rows.month).dt
    columns = rows.sales, 12 * months.year + months.month - 1, rows.price, rows.region == "south"
    raw = np.stack(columns, 1).astype(np.float32)[None, -window - 4 :]
    if ending != "onnx":
        network = torch.export.load(path).module() if ending else networks[0]
        found = network(torch.from_numpy(raw), torch.tensor([3]))
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        (found,) = session.run(None, {"input": raw, "task": np.array([3])})
    expected = predictor.for_task(103).forecast(future=rows[-4:]).prediction
    assert found[0].tolist() == pytest.approx(expected.tolist(), rel=1e-4)


def test_series_that_differ_in_more_than_the_head_are_exported_one_at_a_time(tmp_path):
    past = shops(range(3))[0].drop(columns="price")
    source = ml.tasks.Series(past, **COLUMNS, horizon=4)
    model = ml.models.Forecaster(**source.model_arguments(), hidden=3, features=2)
    predictor = ml.Predictor.from_algorithm(
        ml.MAML(model, objective=source.objective), source, past
    )
    with pytest.raises(ml.InputError, match="more than the head"):
        predictor.export(tmp_path / "model.pt2")
    one = predictor.for_task(1)
    raw = np.stack([past.sales[48:96], 12 * 2020 + np.arange(48), 0 * past.sales[:48]], 1)
    raw[:, 2] = source.history.values[48, 1]
    raw = np.r_[raw, raw[-4:] + np.array([0, 4, 0])].astype(np.float32)
    found = one._content.exported()(torch.from_numpy(raw)[None])
    assert found[0].tolist() == pytest.approx(one.forecast().prediction.tolist(), rel=1e-4)


def test_no_training_task_depends_on_a_later_period_or_a_held_out_series():
    past = shops(range(10))[0].query("shop < 8 or month < '2023'")
    source = ml.tasks.Series(past, **COLUMNS, horizon=4)
    val, test = (MONTHS[step - 12 * 2020] for step in source.held_out.periods)
    held_out = past.shop.astype(str).isin(source.describe()["tasks"]["test"])

    def changes(is_changed, split, pooled=False):
        other = past.assign(sales=past.sales.mask(is_changed, -past.sales))
        sources = source, ml.tasks.Series(other, **COLUMNS, horizon=4)
        a, b = (
            (s.with_held_out_data() if pooled else s).sample(split, range(100)) for s in sources
        )
        pairs = [
            (a.query_y, b.query_y),
            (a.support_y, b.support_y),
            (a.query_x["past"], b.query_x["past"]),
        ]
        return not all(x.allclose(y, equal_nan=True) for x, y in pairs)

    assert not changes((past.month >= val) | held_out, "train")
    assert not changes(past.month >= test, "val") and changes(past.month >= val, "val")
    assert changes(past.month == MONTHS[47], "train", pooled=True)
    tasks = source.sample("test", range(9))
    assert tasks.support_y[:, -1, 1:].isnan().all() and tasks.support_y[:, -1, 0].isfinite().all()


@pytest.mark.parametrize("method", [ml.ALPaCA, ml.ANIL, ml.MAML])
def test_the_meta_gradient_agrees_with_finite_differences_despite_missing_targets(method):
    source = ml.tasks.Series(shops(range(5))[0], **COLUMNS, horizon=4, shots=8)
    model = ml.models.Forecaster(**source.model_arguments(), hidden=3, features=2)
    torch.nn.init.normal_(model.head.weight, std=0.1)
    task = source.task("val", 0)
    assert task.support_y.isnan().any()
    assert ml.check(method(model, objective=source.objective), [task], executions=[]).ok


def test_smoothing_follows_a_growing_season_through_missing_values():
    truth = (100 + torch.arange(60.0)) * torch.tensor([0.7, 1.0, 1.5, 0.8]).repeat(15)
    values = truth[None, :56].double().index_fill(1, torch.tensor([0, 1, 17, 40]), torch.nan)
    found = smoothed(values, 4, 4, 1.0).forecast[0]
    assert found.tolist() == pytest.approx(truth[56:].tolist(), rel=0.03)


def test_a_closing_day_does_not_disturb_the_season():
    week = [100, 50, 50, 50, 50, 80, torch.nan]
    found = smoothed(torch.tensor([week * 6]).double(), 7, 6, 1.0).forecast[0]
    assert found.tolist() == pytest.approx(week[:6], rel=0.01)


def test_each_step_has_its_own_errors_unless_it_has_too_few():
    errors = torch.rand(300, 3) * torch.tensor([1, 5, 9])
    errors[:, 2] = torch.nan
    assert errors_by_step(errors).amax(0).tolist() == pytest.approx([1, 5, 5], rel=0.05)


def test_the_baselines_continue_a_season():
    rows = shops(range(3))[0].assign(sales=np.tile(np.arange(1.0, 13), 12))
    source = ml.tasks.Series(rows, **COLUMNS, horizon=4)
    origins = source.held_out.origins["test"].at(slice(2))
    truth = source.held_out.outcomes(source.history, "test", origins, source.form.horizon)
    found = simple_forecasts(source, origins, lambda done, total: None)
    assert found["seasonal_naive"].tolist() == truth.tolist()
    pytest.importorskip("statsforecast")
    assert all(found[name].numpy() == pytest.approx(truth, abs=0.1) for name in ("theta", "ets"))


@pytest.mark.parametrize(
    ("change", "horizon", "message"),
    [
        (lambda t: pd.concat([t, t[50:51]]), 4, "line 145: '2020-03' .* twice for '1': line 51 "),
        (lambda t: t.replace({"month": {"2021-01": "2020-12-17"}}), 4, "line 13: .* of 1 month"),
        (lambda t: t, 46, "longest series has 48 steps"),
        (lambda t: t.assign(shop=range(len(t))), 4, "has two rows"),
    ],
)
def test_a_table_that_cannot_be_forecast_says_why(change, horizon, message):
    with pytest.raises(ml.InputError, match=message):
        ml.tasks.Series(change(shops(range(3))[0]), **COLUMNS, horizon=horizon)
