"""A predictor reads its inputs as training read them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.files import sales
from tests.support import assert_same


def by_price(table, support=None, target="amount", classes=None):
    tasks = ml.tasks.Table(table, task_column="shop", target_column=target, features=["price"])
    algorithm = (
        ml.ProtoNet(ml.models.MLP(1, classes), loss=F.cross_entropy)
        if classes
        else ml.MAML(ml.models.MLP(1, 1), loss=F.mse_loss)
    )
    return ml.Predictor.from_algorithm(
        algorithm, tasks, sales()[:8] if support is None else support
    )


def test_an_unused_column_does_not_decide_the_decimal_mark(tmp_path):
    predictor, path = by_price(sales()), tmp_path / "new.csv"
    path.write_text("host,price\n192.168.100.200,1.250\n")
    assert_same(predictor.predict(path).values, predictor.predict(np.array([[1.25]])).values)


def test_an_unclear_number_is_not_read_against_the_training_files_mark(tmp_path):
    sales().to_csv(tmp_path / "all.tsv", sep="\t", decimal=",", index=False)
    (tmp_path / "new.tsv").write_text("week\tprice\n1\t1.250\n")
    with pytest.raises(ml.MetalearnError, match="decimal or a thousands mark"):
        by_price(tmp_path / "all.tsv").predict(tmp_path / "new.tsv")


def test_an_empty_row_is_answered_or_named(tmp_path, caplog):
    predictor, inputs = by_price(sales()), pd.DataFrame({"price": [1, None, 3]})
    assert len(predictor.predict(inputs).values) == 3
    inputs.to_csv(tmp_path / "new.csv", index=False)
    assert len(predictor.predict(tmp_path / "new.csv").values) == 2
    assert "no input in lines 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("price,b\n,\n1,x\n", "2"),
        ("price,b\n1,x\n,\n\n", "3"),
        ("price\n1\n\n", "3"),
        ('price,b\nprice,b\n1,"x\ny"\n,\n', "2, 5"),
    ],
)
def test_a_row_without_an_answer_is_named_wherever_it_is(text, lines, tmp_path, caplog):
    (tmp_path / "new.csv").write_text(text)
    assert len(by_price(sales()).predict(tmp_path / "new.csv").values) == 1
    assert f"no input in lines {lines}," in caplog.text


def test_a_value_far_outside_the_training_range_is_named(caplog):
    predictor = by_price(sales())
    predictor.predict(pd.DataFrame({"price": [-1, 5]}))
    assert not caplog.text
    predictor.predict(pd.DataFrame({"price": [2, 2500, -999]}))
    assert "line 2: '2500' in 'price' is far outside what was trained on, as are 1" in caplog.text
    predictor.predict(np.array([[2], [2], [30]]))
    assert "Row 3: 'price' is far outside" in caplog.text
    by_price(sales(), pd.DataFrame({"price": [1, 2], "amount": [1000, 3000]}))
    assert "line 2: '3000' in 'amount' is far outside" in caplog.text


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_takes_float64_if_float32_would_round_a_column(suffix, tmp_path):
    table = sales().assign(price=lambda rows: 1714564800 + 10 * rows.week)
    (predictor := by_price(table, table[:8])).export(path := tmp_path / f"m.{suffix}")
    times = table[["price"]][:8].to_numpy(float, copy=True)
    if suffix == "pt2":
        found = torch.export.load(path).module()(torch.tensor(times))
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        found = torch.tensor(session.run(None, {"input": times})[0])
    assert_same(found, predictor.predict(times).values, 1e-5)
    assert len(found.unique()) == 8


def test_the_keys_that_settle_a_table_serve_every_command(command):
    table = sales().assign(price=lambda rows: [f"1.{week}00" for week in rows.week], region="юг")
    table[["shop", "price", "region"]].assign(shop=table.shop.str[-2:], amount=table.index).to_csv(
        "all.csv", sep=";", index=False, encoding="cp1251"
    )
    Path("one.csv").write_bytes(b"".join(Path("all.csv").read_bytes().splitlines(True)[:9]))
    train = (
        "train experiment=table data.root=all.csv data.task_column=shop data.target_column=amount "
        "trainer.steps=1 trainer.val_tasks=2 trainer.test_tasks=2 trainer.compare=false "
        "trainer.check=skip execution=loop run_dir=run"
    )
    for line, key in (
        (train, "data.{}="),
        ("adapt run one.csv --out p", "--{} "),
        ("predict p one.csv", "--{} "),
    ):
        assert f"{key.format('encoding')}cp1252" in command(line, 1).err
        decoded = f"{line} {key.format('encoding')}cp1251"
        assert "line 2: '1.000' in 'price' may" in command(decoded, 1).err
        assert "trained on" not in command(f"{decoded} {key.format('decimal')},").err
    price, region = ml.Predictor.load("p").input_format.features
    assert (price.limits, region.categories) == ([1000, 1800], ["юг"])


def test_numbered_classes_survive_gaps_and_another_spelling():
    table = sales().assign(sold=lambda rows: (rows.week % 2).map({0: "0.0", 1: "1.0"}))
    table.loc[::17, "sold"] = "NA"
    support = pd.DataFrame({"price": [1, 2, 3], "sold": ["0", "1", "NA"]})
    assert by_price(table, support, "sold", classes=2).classes == ["0.0", "1.0"]


def test_bytes_in_a_dict_are_scaled_as_in_training():
    class Reading(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x["pixels"])

    pixels, labels = torch.randint(256, (60, 4), dtype=torch.uint8), torch.arange(60) % 15
    tasks = ml.tasks.Labelled({"pixels": pixels}, labels)
    maml = ml.MAML(Reading(4, 3), loss=F.cross_entropy)
    predictor = ml.Predictor.from_algorithm(maml, tasks, ({"pixels": pixels[:3]}, labels[:3]))
    raw, scaled = (predictor.predict({"pixels": x}).probabilities for x in (pixels, pixels / 255))
    assert_same(raw, scaled)
