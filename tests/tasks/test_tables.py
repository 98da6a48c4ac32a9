import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

import metalearn as ml
from metalearn.tasks.tables.reading import read_table
from tests.files import sales
from tests.support import assert_same

COLUMNS = {"task_column": "shop", "target_column": "amount"}
CLEAN = sales().to_csv(index=False)
EUROPEAN = sales().to_csv(index=False, sep=";", decimal=",")
FORMS = {
    "tabs": sales().to_csv(index=False, sep="\t").encode(),
    "decimal commas": EUROPEAN.encode(),
    "quoted decimal commas": sales().to_csv(index=False, decimal=",").encode(),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": CLEAN.encode("utf-16"),
    "spaces and case": CLEAN.replace("shop,", " SHOP ,")
    .replace("amount", "Amount ")
    .replace(",", ", ")
    .encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n").encode(),
    "a title": f"Sales by shop, 2024\n\n{CLEAN}".encode(),
    "Excel's hint": f"sep=;\n{EUROPEAN}".encode(),
    "a row of totals": f"{CLEAN}Total,500,250.5,,140000\n".encode(),
    "an index": sales().to_csv().encode(),
}


def contents(tasks):
    task = tasks.task("test", 0)
    return task.support_x, task.support_y, task.query_x, task.query_y


@pytest.mark.parametrize("form", [*FORMS, "parquet", "xlsx"])
def test_every_form_of_a_table_gives_the_same_tasks(form, tmp_path):
    path = tmp_path / f"sales.{form if form not in FORMS else 'csv'}"
    if form == "parquet":
        sales().to_parquet(path)
    elif form == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"Read me": ["notes"]}).to_excel(book, sheet_name="About")
            sales().to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    else:
        path.write_bytes(FORMS[form])
    found, expected = (ml.tasks.Table(source, **COLUMNS) for source in (path, sales()))
    assert_same(contents(found), contents(expected), 0)
    assert found.describe() == expected.describe()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.234,x\n", [1.234]),
        ("a;b\n1,234;x\n", [1.234]),
        ("a;b\n1.234;0,5\n", [1234]),
        ('a,b\n"1,234.5",x\nNA,x\n', [1234.5, np.nan]),
        ("a\n1,5\n\u22122\n", [1.5, -2]),
        ("a;b\n1.234;x\n", "line 2: '1.234' in 'a' may have a decimal or a thousands mark"),
        ("a,b\n1,x\n\n12 kg,x\n", "line 4: '12 kg' in 'a' is not a number"),
        ("a,b\n1,5,x\n", "line 2 has more cells than the header"),
        ("a,A\n1,2\n", [1]),
        ("a,a\n1,2\n", "Rename one"),
        ("aa,b\n1,2\n", "no column 'a'. Did you mean 'aa'?"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_numbers_are_read_rightly_or_refused_with_the_cause(text, expected, tmp_path):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    if isinstance(expected, list):
        np.testing.assert_equal(
            read_table(tmp_path / "t.csv", expected="ab").numbers("a"), expected
        )
    else:
        with pytest.raises(ml.MetalearnError) as refusal:
            read_table(tmp_path / "t.csv", expected="ab").numbers("a")
        assert expected in str(refusal.value)


def test_a_workbook_that_unpacks_to_too_much_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2**26))
    with pytest.raises(ml.MetalearnError, match="would unpack to 64 MB"):
        ml.tasks.Table(tmp_path / "t.xlsx", **COLUMNS)


def test_held_out_tasks_do_not_shape_the_coding():
    frame = sales()
    tasks = ml.tasks.Table(frame, **COLUMNS)
    is_held_out = ~frame.shop.isin(tasks.describe()["tasks"]["train"])
    frame.loc[is_held_out, ["price", "region", "amount"]] = [99.0, "west", 0.5]
    changed = ml.tasks.Table(frame, **COLUMNS)
    assert changed.make_input_format() == tasks.make_input_format()
    assert changed.make_input_format().targets[0].mean == pytest.approx(
        frame.amount[~is_held_out].mean()
    )
    assert not changed.task("test", 0).query_x[:, 2:].any()


def test_support_rows_come_strictly_before_the_queries():
    frame = sales().sample(frac=1, random_state=0)
    frame["week"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.week // 2 * 7, "D")
    tasks = ml.tasks.Table(frame, **COLUMNS, order_column="week", shots=3, queries=2)
    for task in tasks.sample("train", range(30)):
        assert len(task.support_x) == 3
        assert task.support_x[:, 0].max() < task.query_x[:, 0].min()


def test_missing_values_and_short_tasks_follow_the_rule(caplog):
    frame = sales()
    frame.loc[0, "amount"] = frame.loc[frame.shop == "Café 01", "price"] = np.nan
    frame = frame[(frame.shop != "Café 02") | (frame.week < 2)]
    tasks = ml.tasks.Table(frame, **COLUMNS, shots=3, queries=9)
    assert "line 1'" in caplog.text and "Café 02: 2" in caplog.text
    drawn = [task for split in ("train", "val", "test") for task in tasks.sample(split, range(60))]
    assert {len(task.query_x) for task in drawn} == {4, 5, 6}
    assert all((t.query_x[:, 1] == 0).all() == (t.extras["group"] == 1) for t in drawn)


def test_classes_keep_their_meaning_unless_ways_is_given():
    frame = sales()
    frame["amount"] = np.where(frame.week % 2, "007", "NA")
    shared = ml.tasks.Table(frame, **COLUMNS, shots=2)
    assert shared.make_input_format().classes == ["007", "NA"]
    assert shared.task("test", 0).support_y.tolist() == [0, 0, 1, 1]
    frame["amount"] += frame.shop
    with pytest.raises(ml.MetalearnError, match=r"set data\.ways"):
        ml.tasks.Table(frame, **COLUMNS)
    own = ml.tasks.Table(frame, **COLUMNS, ways=2).sample("test", range(20))
    assert {bool(task.extras["classes"].diff() > 0) for task in own} == {True, False}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"note": lambda f: "n" + f.index.astype(str)}, {}, "looks like an id"),
        ({"day": "31/12/2024"}, {}, "dates as 2024-12-31"),
        ({"day": "31 Jan 2024"}, {}, "dates as 2024-12-31"),
        ({"mass": "12 kg"}, {}, "is not a number"),
        ({"share": "12%"}, {}, "is not a number"),
        ({"price": np.inf}, {}, "is not finite"),
        ({}, {"features": ["week", "amount"]}, "must all be different"),
        ({}, {"shots": 9}, "Lower the shots"),
        ({"shop": "one"}, {}, "too few to hold out"),
    ],
)
def test_a_table_that_cannot_serve_is_refused(change, options, message):
    with pytest.raises(ml.MetalearnError, match=message):
        ml.tasks.Table(sales().assign(**change), **COLUMNS, **options)


def test_the_interval_is_over_the_held_out_tasks():
    tasks = ml.tasks.Table(sales(), **COLUMNS, order_column="week", shots=5, queries=9)
    maml = ml.MAML(ml.models.MLP(4, 1), loss=torch.nn.functional.mse_loss)
    found = ml.evaluate(maml, tasks, count=60, execution="batched")
    each = {
        int(task.extras["group"]): maml(task).item() for task in tasks.sample("test", range(60))
    }
    losses = torch.tensor(list(each.values()))
    assert (found.groups, found.loss.mean) == (3, pytest.approx(losses.mean().item(), 1e-4))
    assert found.loss.ci95 == pytest.approx(4.3027 * losses.std().item() / 3**0.5, 1e-3)


def test_a_column_of_lists_may_go_unused(tmp_path):
    sales().assign(tags=lambda rows: [[1, 2]] * len(rows)).to_parquet(tmp_path / "sales.parquet")
    found, expected = (
        ml.tasks.Table(table, **COLUMNS, features=["price"])
        for table in (tmp_path / "sales.parquet", sales())
    )
    assert_same(contents(found), contents(expected))
