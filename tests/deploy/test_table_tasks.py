import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import metalearn as ml
from metalearn.cli import main
from metalearn.core.trees import tensors_in
from metalearn.evaluation.lag_errors import _errors
from tests.support import assert_same

STORED = Path(__file__).parents[1] / "stored" / "format1"
TABLE = "train experiment=table data.task_column=shop data.target_column=amount execution=loop"
QUICK = "trainer.steps=2 trainer.val_tasks=4 trainer.test_tasks=2 trainer.compare=false"


def shops(names, rows=12, seed=0):
    """A mixed model: a shared slope, an offset for each shop, and noise of deviation 1."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"shop": np.repeat(names, rows), "week": np.tile(range(rows), len(names))})
    frame["price"] = random.normal(size=len(frame))
    offsets = np.repeat(3 * random.normal(size=len(names)), rows)
    return frame.assign(amount=50 + 2 * frame.price + offsets + random.normal(size=len(frame)))


def table(output):
    return pd.read_csv(io.StringIO(output.out), dtype={"shop": str})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    shops([f"s{n}" for n in range(150)]).to_csv(folder / "all.csv", index=False)
    line = f"{TABLE} data.root={folder}/all.csv run_dir={folder}/run data.shots=4 execution=batched"
    short = "trainer.steps=200 trainer.validate_every=100 trainer.test_tasks=100"
    assert main(f"{line.replace('execution=loop', '')} {short}".split()) == 0
    return folder / "run"


def test_the_default_matches_a_mixed_model_and_is_compared_with_one(run):
    results = json.loads((run / "results.json").read_text())
    comparison = results["comparison"]
    errors = {name: other["mean"] for name, other in comparison["against"].items()}
    assert errors["linear_with_offsets"] == pytest.approx(1.25, abs=0.25)  # noise and its mean of 4
    assert errors["pooled_linear"] > 4 and comparison["best_other"] == min(errors, key=errors.get)
    assert comparison["meta_learned"]["mean"] < 1.1 * errors["linear_with_offsets"]
    assert (run / "predictions.png").exists() and (run / "checkpoints/final.pt").exists()


def test_intervals_cover_new_tasks_and_narrow_with_more_rows(run, command):
    new = shops([f"n{n}" for n in range(200)], seed=1)
    widths = []
    for shots in (1, 4):
        new[new.week < shots].to_csv("support.csv", index=False)
        new[new.week >= 4].to_csv("later.csv", index=False)
        command(f"adapt {run} support.csv --out p.pt")
        assert 0.85 < json.loads(command("score p.pt later.csv").out)["coverage"] < 0.95
        found = table(command("predict p.pt later.csv --interval 0.9 --keep shop --keep week"))
        assert list(found) == ["shop", "week", "prediction", "lower", "upper"]
        widths.append((found.upper - found.lower).mean())
    assert widths[1] < 0.9 * widths[0]
    assert "between 0 and 1" in command("predict p.pt later.csv --interval 90", 1).err


@pytest.mark.parametrize(
    "algorithm", ["alpaca", "maml", "r2d2", "cavia", "maml model.norm=support"]
)
def test_each_row_gets_what_its_own_tasks_predictor_gives(algorithm, command):
    shops(list("abcdefghij")).to_csv("all.csv", index=False)
    command(f"{TABLE} data.root=all.csv run_dir=run algorithm={algorithm} {QUICK}")
    new = shops(["007", "x", "y"], rows=4, seed=1)[:-1]
    asked = pd.concat([new, new[:1].assign(shop="none")]).sample(frac=1, random_state=0)
    new.to_csv("new.csv", index=False)
    asked.to_csv("asked.csv", index=False)
    command("adapt run new.csv --out p.pt")
    output = command("predict p.pt asked.csv --keep shop --interval 0.5")
    assert "'none' had no support rows" in output.err
    found = table(output)
    assert list(found.shop) == list(asked.shop)
    for name, rows in new.groupby("shop"):
        alone = ml.Predictor.from_run("run", rows).predict(asked[asked.shop == name], interval=0.5)
        own = torch.tensor(found[found.shop == name][["prediction", "upper"]].to_numpy())
        assert_same(own, torch.cat([alone.values, alone.upper], 1), 1e-4)
    new.drop(columns="shop").to_csv("nameless.csv", index=False)
    assert "a table with the task column" in command("predict p.pt nameless.csv", 1).err
    if algorithm in ("cavia", "maml model.norm=support"):
        assert "--task" in command("export p.pt --out m.pt2", 1).err
    elif algorithm != "r2d2":
        suffix = "onnx" if algorithm == "alpaca" else "pt2"
        command(f"export p.pt --out m.{suffix}")
        numbers = [["007", "x", "y", name].index(name) for name in asked.shop]
        feed = {"input": asked[["week", "price"]].to_numpy("f4"), "task": np.array(numbers)}
        if suffix == "onnx":
            (exported,) = (
                pytest.importorskip("onnxruntime").InferenceSession("m.onnx").run(None, feed)
            )
        else:
            exported = torch.export.load("m.pt2").module()(*map(torch.tensor, feed.values()))
        assert exported[:, 0].tolist() == pytest.approx(list(found.prediction), rel=1e-4)
    as_x = table(command("predict p.pt nameless.csv --task x")).prediction[4:8]
    assert sorted(as_x) == pytest.approx(sorted(found[found.shop == "x"].prediction))


def test_a_predictor_of_one_task_answers_for_no_other(run):
    new = shops(["x", "y"])
    own = new[new.shop == "x"]
    named, part = ml.Predictor.from_run(run, own), ml.Predictor.from_run(run, new).for_task("x")
    nameless = ml.Predictor.from_run(run, own.drop(columns="shop"))
    for predictor in (named, part, nameless):
        assert_same(predictor.predict(own).values, named.predict(own).values, 1e-4)
        for use in (predictor.predict, predictor.score):
            with pytest.raises(ml.InputError, match=r"rows of .*'y'"):
                use(new)


def test_one_groups_file_holds_nothing_of_the_others(run, tmp_path):
    def saved(support):
        ml.Predictor.from_run(run, support).for_task("y").save(tmp_path / "p.pt")
        tensors = tensors_in(torch.load(tmp_path / "p.pt"))
        return [bytes(tensor.untyped_storage()) for tensor in tensors]

    new = shops(["x", "y", "z"])
    assert saved(new) == saved(new.assign(amount=new.amount + 5 * (new.shop == "z")))


def test_a_group_whose_steps_diverge_gets_the_prior_and_the_others_are_adapted(caplog):
    tasks = ml.tasks.Table(
        shops(list("abcdefghij")), task_column="shop", target_column="amount", features=["price"]
    )
    maml = ml.MAML(torch.nn.Linear(1, 1), loss=torch.nn.MSELoss(), lr=0.1, steps=40)
    new = shops(["x", "y"], seed=1)
    new.loc[0, "price"] = 5000
    predictor = ml.Predictor.from_algorithm(maml, tasks, new)
    assert "adaptation to 'x' diverged" in caplog.text
    x, y, other = predictor.predict(pd.DataFrame({"shop": ["x", "y", "other"], "price": 1})).values
    assert x == other != y


def test_classes_are_routed_too(command):
    rows = shops(list("abcdefghij"))
    rows.assign(amount=np.where(rows.amount > 50, "high", "low")).to_csv("all.csv", index=False)
    said = command(f"{TABLE} data.root=all.csv run_dir=run {QUICK} trainer.compare=true").err
    assert "linear with offsets" in said
    new = shops(["x", "y"], seed=1).assign(amount=["high"] * 12 + ["low"] * 12)
    assert ml.Predictor.from_run("run", new).score(new)["accuracy"] == 1


def test_with_lags_each_series_has_its_own_scale_and_each_step_its_own_interval(command):
    generator = np.random.default_rng(0)
    walks = generator.normal(size=(41, 30)).cumsum(1) + 100
    levels = np.r_[10 ** generator.uniform(0, 5, 40), 0.05]
    rows = pd.DataFrame(walks * levels[:, None]).rename_axis("shop")
    rows = rows.reset_index().melt("shop", var_name="week", value_name="amount")
    rows[rows.shop < 40].to_csv("all.csv", index=False)
    keys = (
        "data.order_column=week data.lags=1 data.features=[] trainer.steps=20 trainer.val_tasks=9"
    )
    command(f"{TABLE} data.root=all.csv run_dir=run {QUICK} {keys} execution=batched")
    past, future = rows.query("shop == 40 and week < 22"), rows.query("shop == 40 and week >= 22")
    found = ml.Predictor.from_run("run", past).predict(future.drop(columns="amount"), interval=0.9)
    assert found.values.sub(5).abs().max() < 1
    assert 1.3 < (found.upper - found.lower)[-1] / (found.upper - found.lower)[0] < 6
    several = ml.Predictor.from_run("run", rows.query("shop > 38 and week < 22"))
    several.export("several.pt2")
    exported = torch.export.load("several.pt2").module()
    first = exported(torch.tensor([[past.amount.iloc[-1]]]).float(), torch.tensor([1]))
    assert first.item() == pytest.approx(found.values[0].item(), rel=1e-4)


def test_the_errors_behind_intervals_are_those_of_a_predictors_own_forecast():
    rows = shops(list("abcdefghij"), rows=40)
    rows["amount"] = rows.groupby("shop").amount.transform(lambda own: own.ewm(alpha=0.4).mean())
    columns = {"task_column": "shop", "target_column": "amount", "order_column": "week"}
    table = ml.tasks.Table(rows, **columns, lags=[1, 3])
    form, task = table.make_input_format(), next(table.held_out_runs())
    assert 0.3 < form.persistence < 0.9
    maml = ml.MAML(ml.models.MLP(3, 1), loss=torch.nn.functional.mse_loss, lr=0.01)
    measured = _errors(maml, task, maml.adapt_to(task), None, form)[0] * task.extras["scale"]
    own, count = rows[rows.shop == "abcdefghij"[task.extras["group"]]], len(task.query_y)
    predictor = ml.Predictor.from_algorithm(maml, table, own[:-count])
    found = predictor.predict(own[-count:].drop(columns="amount")).values[:, 0].numpy()
    assert measured[:count].tolist() == pytest.approx(list(abs(found - own.amount[-count:])), 1e-3)


def test_a_series_is_continued_from_its_support_rows(command):
    shops(list("abcdefghij"), rows=16).to_csv("all.csv", index=False)
    lags = "data.order_column=week data.lags=2 data.features=[price]"
    said = command(f"{TABLE} data.root=all.csv run_dir=run {lags} {QUICK} trainer.compare=true").err
    assert "last value" in said
    new = shops(["x", "y"], seed=1)
    past, future = new[new.week < 8], new[new.week >= 8][::-1]
    predictor = ml.Predictor.from_run("run", past)
    alone = predictor.for_task("x")

    def by_hand(takes_truth):
        series = list(past[past.shop == "x"].amount)
        for row in future[future.shop == "x"][::-1].itertuples():
            found = alone.predict(np.array([[row.price, series[-1], series[-2]]])).values.item()
            series.append(row.amount if takes_truth else found)
            yield found

    forecast = predictor.predict(future.drop(columns="amount"), interval=0.5)
    assert forecast.values.flip(0)[:4, 0].tolist() == pytest.approx(list(by_hand(False)))
    errors = forecast.values[:, 0].numpy() - future.amount
    by_step = errors.abs().groupby(future.week).mean().tolist()
    assert predictor.score(future)["mae_by_step"] == pytest.approx(by_step)
    skipping = predictor.predict(future[future.week > 9].drop(columns="amount").assign(price=1))
    every = predictor.predict(future.drop(columns="amount").assign(price=1))
    assert skipping.values.equal(every.values[(future.week > 9).to_list()])
    with pytest.raises(ml.InputError, match="is 23 steps ahead"):
        predictor.predict(future[:1].assign(week=30), interval=0.5)
    with pytest.raises(ml.InputError, match="no earlier target"):
        predictor.predict(future.drop(columns="amount").assign(shop=future.shop + "new"))
    one_step = predictor.predict(future).values.flip(0)[:4, 0]
    assert one_step.tolist() == pytest.approx(list(by_hand(True)))
    with pytest.raises(ml.InputError, match="twice"):
        predictor.predict(pd.concat([future, future]))


def test_intervals_work_for_tasks_from_no_table_and_not_for_format_1(command, tmp_path):
    command("train trainer.steps=2 trainer.val_tasks=2 trainer.test_tasks=2 run_dir=sine")
    pd.DataFrame({"x": [0.0, 1.0], "y": [1.0, 2.0]}).to_csv("s.csv", index=False)
    command("adapt sine s.csv --out p.pt")
    found = table(command("predict p.pt s.csv --interval 0.9 --keep x"))
    assert (found.lower < found.prediction).all() and list(found.x) == [0, 1]
    shutil.copy(STORED / "table_cavia/predictor.pt", "old.pt")
    assert "resume=true" in command("predict old.pt s.csv --interval 0.9", 1).err


def test_many_targets_get_intervals_and_fewer_steps_get_those_of_the_prior(tmp_path):
    def spectrum(generator):
        x = torch.randn(20, 1, generator=generator)
        y = x + 0.1 * torch.randn(20, 101, generator=generator)
        return ml.Task(x[:10], y[:10], x[10:], y[10:])

    tasks = ml.tasks.Generated(spectrum)
    maml = ml.MAML(ml.nn.Linear(1, 101), loss=torch.nn.MSELoss(), lr=20.0, steps=3)
    short = {"steps": 0, "val_tasks": 8, "test_tasks": 8, "execution": "loop", "compare": False}
    ml.Trainer(maml, tasks, torch.optim.Adam(maml.parameters()), run_dir=tmp_path, **short).fit()
    task = tasks.task("train", 0)
    for steps in (None, 0):
        predictor = ml.Predictor.from_run(
            tmp_path, (task.support_x, task.support_y), steps=steps, trust_code=True
        )
        assert predictor.score((task.query_x, task.query_y))["coverage"] > 0.75


def test_threads_do_not_see_one_anothers_tasks(run):
    new = shops([f"n{n}" for n in range(30)], rows=3)
    predictor = ml.Predictor.from_run(run, new)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: predictor.predict(new).values, range(12)))
    assert_same(answers, [predictor.predict(new).values] * 12)


def test_a_row_without_its_task_gets_the_prior(run):
    new = shops(["x", "y"], rows=3)
    asked = pd.concat([new[:1], new[:1].assign(shop=""), new[:1].assign(shop="other")])
    predictor = ml.Predictor.from_run(run, new)
    own, blank = predictor.predict(asked[:2]).values
    assert blank == predictor.predict(asked[2:]).values[0] != own


def test_irregular_rows_that_start_long_after_the_support_set_get_a_warning(caplog):
    times = np.random.default_rng(0).uniform(1, 2, (10, 20)).cumsum(1)
    rows = pd.DataFrame({"shop": np.arange(200) // 20, "time": times.flatten()})
    rows["amount"] = np.sin(rows.time)
    columns = {"task_column": "shop", "target_column": "amount", "order_column": "time"}
    table, own = ml.tasks.Table(rows, **columns, lags=1, shots=4, queries=2), rows[:20]
    maml = ml.MAML(ml.models.MLP(1, 1), loss=torch.nn.functional.mse_loss)
    predictor = ml.Predictor.from_algorithm(maml, table, own[:10])
    predictor.predict(own[10:12])
    assert "start well after" not in caplog.text
    predictor.predict(own[18:])
    assert "start well after" in caplog.text
