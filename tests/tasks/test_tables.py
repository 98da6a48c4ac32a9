import datetime
import hashlib
import re
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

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


def numbers_in(source, kind="number", decimal=None):
    cells = read_table(source, expected="ab")
    cells.settle_mark([name for name in "ab" if name in cells], decimal)
    return cells.numbers("a", kind)


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(list(row))
    book.save(path)
    return path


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
        ('a,b\n1,"x\ny"\n1 2,x\n', "line 4: '1 2' in 'a' is not a number"),
        ("a;b\n1,5;x\n2.5;x\n", "line 3: '2.5' in 'a' is not a number"),
        ('a,b\n1,"5 inch\n2,x\n', "line 2 opens a quote that is never closed"),
        ("a,b\n1," + "long " * 30_000, [1]),
        ("a,A\n1,2\n", [1]),
        ("a,a\n1,2\n", "Rename one"),
        ("aa,b\n1,2\n", "no column 'a'. Did you mean 'aa'?"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_numbers_are_read_rightly_or_refused_with_the_cause(text, expected, tmp_path):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    if isinstance(expected, list):
        np.testing.assert_equal(numbers_in(tmp_path / "t.csv"), expected)
    else:
        with pytest.raises(ml.MetalearnError) as refusal:
            numbers_in(tmp_path / "t.csv")
        assert expected in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "expected", "warning"),
    [
        ('a,b\n1,"\n2,x\n3,"\n4,x\n', [1, 4], "quotes join lines 2 to 4"),
        ("a,b,c\n1,2,3\n2,3\n1,2,3\n", [1, 2, 1], "lines 3 do not have 3 cells"),
        ("a,b,c\n1,2,\n1,234,5,\n1,2,\n", [1, 1, 1], "lines 3 do not have 3 cells"),
        ('a,b\n1.250,"1,5"\n', [1250], "line 2: '1.250' in 'a' is read as 1250. If that is wrong"),
        ("a,b\n987,x\n1.234,x\n", [987, 1.234], "line 3: '1.234' in 'a' is read as 1.234"),
        ("a;b\n12,345;x\n", [12.345], "set `decimal`"),
        ('a,b,c\n"1,250",0.5,x\n1.250,1,"a\nnote"\n\n', [1250, 1.25], ""),
    ],
)
def test_a_doubtful_reading_is_named(text, expected, warning, tmp_path, caplog):
    (tmp_path / "t.csv").write_text(text)
    assert numbers_in(tmp_path / "t.csv").tolist() == expected
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "ÀÉÎ°µ£½", "€ñß", "encoding=latin1 ü"])
def test_short_texts_survive_each_encoding(text, encoding, tmp_path):
    (tmp_path / "t.csv").write_text(f"a\n{text}\n", encoding)
    assert read_table(tmp_path / "t.csv", expected="a").texts("a") == [text]


def test_stored_numbers_keep_their_value_beside_text(tmp_path):
    path = workbook(tmp_path / "t.xlsx", "ab", [1.125, "0,5"], ["1,5"], ["NA", 1], ["#DIV/0!", 1])
    np.testing.assert_equal(numbers_in(path), [1.125, 1.5, np.nan, np.nan])
    frame = pd.DataFrame({"a": [Decimal("1.250")], "b": ["0,5"]})
    assert numbers_in(frame, decimal=",").tolist() == [1.25]


def test_a_formula_without_a_stored_value_is_named(tmp_path, caplog):
    path = workbook(tmp_path / "t.xlsx", "ab", [1, 2], ["=B3*2", 3])
    np.testing.assert_equal(numbers_in(path), [1, np.nan])
    assert "formulas in 'A3'" in caplog.text
    caplog.clear()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>6</v>", old.read(name)))
    assert (numbers_in(tmp_path / "saved.xlsx").tolist(), caplog.text) == ([1, 6], "")


def test_long_ids_stay_apart_beside_a_gap_or_are_named(tmp_path, caplog):
    ids = [2**62 + 1, None, 2**62 + 2]
    parquet.write_table(pa.table({"a": ids}), tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", pd.DataFrame({"a": pd.array(ids, "Int64")})):
        assert read_table(source, expected="a").texts("a") == [str(id or "") for id in ids]
    ml.tasks.Table(sales().assign(shop=lambda f: "1.2" + f.shop.str[-2:] + "E+18"), **COLUMNS)
    assert "long ids that were rounded" in caplog.text


@pytest.mark.skipif(pd.__version__.startswith("2."), reason="years after 2261 need pandas 3")
def test_the_last_date_of_all_is_read_and_named(caplog):
    days = ["1970-01-02", "1970-01-02 08:00:00 +0200", datetime.date(9999, 12, 31)]
    assert numbers_in(pd.DataFrame({"a": days}), "date").tolist() == [1, 1.25, 2932896]
    ml.tasks.Table(sales().assign(until=["9999-12-31"] + ["2024-01-31"] * 126), **COLUMNS)
    assert "line 1: '9999-12-31' in 'until' counts as a real date" in caplog.text


def by_week(form):
    return sales().assign(x=lambda rows: [form.format(10 + week) for week in rows.index % 12])


@pytest.mark.parametrize(
    "form",
    [
        "¥{}00",
        "R$ {}",
        "USD {}",
        "{} zł",
        "{}kg",
        "{}°C",
        "{}.5k",
        "2024-W{}",
        "20{}Q1",
        "2024年01月{}日",
        "{} März 2024",
        "1/{}/2024 9:30 AM",
        "Mon, {} Jan 2024 09:30:00",
    ],
)
def test_amounts_and_local_dates_are_categories_only_on_request(form):
    with pytest.raises(ml.MetalearnError, match=r"line 1: .* `categorical`"):
        ml.tasks.Table(by_week(form), **COLUMNS)
    tasks = ml.tasks.Table(by_week(form), **COLUMNS, categorical=["x"])
    assert len(tasks.make_input_format().features[-1].categories) == 12


@pytest.mark.parametrize("form", ["{}th", "{}A", "S{}", "Room {}", "<={}K", "{}80p", "ABC {}"])
def test_names_with_digits_are_categories(form):
    assert ml.tasks.Table(by_week(form), **COLUMNS).make_input_format().features[-1].kind == "text"


@pytest.mark.parametrize(
    "levels", [["16GB", "8GB"], ["10mg", "5mg", "placebo"], ["2023Q4", "2024Q1"]], ids=str
)
def test_a_few_levels_with_a_suffix_are_categories_and_are_named(levels, caplog):
    frame = sales().assign(x=(levels * 127)[:127])
    ml.tasks.Table(frame, **COLUMNS, categorical=["x"])
    assert not caplog.text
    assert ml.tasks.Table(frame, **COLUMNS).make_input_format().features[-1].categories == levels
    assert "The numbers in 'x' count as categories" in caplog.text


def test_numbers_among_mostly_text_are_named(caplog):
    dose = [str(row) if row % 3 == 0 else "not taken" for row in range(127)]
    ml.tasks.Table(sales().assign(dose=dose), **COLUMNS)
    assert "The numbers in 'dose' count as categories" in caplog.text


@pytest.mark.parametrize("form", ["{m:02}.{y}", "{m},{y}", "{y}.{m}", "{m:02}{y}", "15{m:02}{y}"])
def test_dates_that_would_sort_wrongly_as_numbers_are_refused(form):
    def table(form):
        months = [form.format(y=2023 + n // 12, m=n % 12 + 1) for n in sales().week + 7]
        return sales().assign(week=months)

    with pytest.raises(ml.MetalearnError, match=r"out of order.*`decimal`"):
        ml.tasks.Table(table(form), **COLUMNS, order_column="week")
    as_numbers = {"order_column": "week", "decimal": "," if "," in form else "."}
    for frame, options in (
        (table(form), as_numbers),
        (table("{y}{m:02}"), {"order_column": "week"}),
    ):
        order = ml.tasks.Table(frame, **COLUMNS, **options).task("test", 0).extras["order"]
        assert (order.diff() >= 0).all()


@pytest.mark.parametrize(
    ("times", "is_named"),
    [
        ("11.23 12.23 01.24", True),
        ("30.01 31.01 01.02", True),
        ("301223 311223 010124", True),
        ("2024.9 2024.12 2024.13", True),
        ("1.25 1.75 2.25", False),
        ("09.30 12.45 14.15", False),
        ("000009 000010 000011", False),
        ("2024.0 2024.25 2024.5", False),
    ],
)
def test_short_dates_that_may_sort_wrongly_are_named(times, is_named, caplog):
    frame = sales().assign(week=lambda rows: [times.split()[week // 3] for week in rows.week])
    ml.tasks.Table(frame, **COLUMNS, order_column="week")
    assert ("would be out of order" in caplog.text) == is_named


def test_a_column_without_a_name_is_named(tmp_path, caplog):
    (tmp_path / "t.csv").write_text(CLEAN.replace("price", ""))
    ml.tasks.Table(tmp_path / "t.csv", **COLUMNS)
    assert "columns without a name: 'column 3'" in caplog.text


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        *((*pair, True) for pair in [("7", "007"), ("1", "1.0"), ("Café", "Cafe"), ("a_1", "a 1")]),
        *((*pair, False) for pair in [("1-11", "11-1"), ("A-", "A"), ("-1", "1"), ("1.05", "1.5")]),
    ],
)
def test_tasks_that_may_be_one_are_named(one, other, are_alike, caplog):
    ml.tasks.Table(sales().replace({"Café 00": one, "Café 01": other}), **COLUMNS)
    assert ("count as different tasks" in caplog.text) == are_alike


def test_support_labels_that_may_be_one_are_named(caplog):
    tasks = ml.tasks.Labelled(torch.rand(60, 1), torch.arange(60) % 15)
    support = pd.DataFrame({"x": [1, 2, 3], "y": ["ant", "Ant", "bee"]})
    protonet = ml.ProtoNet(ml.models.MLP(1, 2), loss=torch.nn.CrossEntropyLoss())
    assert ml.Predictor.from_algorithm(protonet, tasks, support).classes == ["Ant", "ant", "bee"]
    assert "'Ant', 'ant' count as different classes" in caplog.text


def test_a_task_that_is_copied_into_another_split_is_named(caplog):
    ml.tasks.Table(sales(), **COLUMNS)
    assert not caplog.text
    copies = sales()[::-1].assign(shop=lambda rows: rows.shop + " (old)")
    ml.tasks.Table(pd.concat([sales(), copies]), **COLUMNS)
    assert "identical tasks are in different splits" in caplog.text


def test_categories_are_expanded_only_in_the_rows_that_are_drawn():
    frame = sales().assign(code=lambda rows: (rows.index % 50).where(rows.week != 3))
    tasks = ml.tasks.Table(frame, **COLUMNS, categorical=["code"])
    form = tasks.make_input_format()
    dense = form.encode(form.read(frame)).float()
    assert tasks._x.compact.shape == (127, 4)
    assert_same(tasks._x[np.arange(127)], dense, 0)
    # Stored runs hold the digest of the expanded rows.
    content = torch.cat([dense.flatten(), tasks._y.flatten()]).numpy().round(3) + 0.0
    assert tasks.describe()["content"] == hashlib.sha256(content).hexdigest()[:16]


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
    assert "line 1'" in caplog.text and "Café 02" not in caplog.text
    drawn = [task for split in ("train", "val", "test") for task in tasks.sample(split, range(60))]
    assert {len(task.query_x) for task in drawn} == {1, 4, 5, 6}
    assert all((t.query_x[:, 1] == 0).all() == (t.extras["group"] == 1) for t in drawn)


def test_classes_keep_their_meaning_unless_ways_is_given():
    frame = sales()
    frame["amount"] = np.where(frame.week % 2, "007", "NA")
    shared = ml.tasks.Table(frame, **COLUMNS, shots=2)
    assert shared.make_input_format().classes == ["007", "NA"]
    assert shared.task("test", 0).support_y.tolist() == [0, 0, 1, 1]
    frame["amount"] += frame.shop
    with pytest.raises(ml.MetalearnError, match=r"set `ways`"):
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
        ({"amount": "18-24"}, {}, "set kind='classification'"),
        ({}, {"order_column": "Amount"}, "also the target"),
        ({}, {"order_column": "shop"}, "also the task"),
        ({}, {"order_column": "region"}, r"dates as 2024-12-31\.$"),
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
