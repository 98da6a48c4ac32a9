import csv
import datetime
import hashlib
import re
import zipfile
from contextlib import nullcontext
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import metalearn as ml
from metalearn.storage.loading import input_format_from
from metalearn.storage.upgrading import upgraded
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.settings import Reading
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
    "Windows": EUROPEAN.replace("\n", "\r\n").encode(),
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


def numbers_in(source, kind="number", decimal=None, strict=True):
    cells = read_table(source, Reading("ab", {"decimal": decimal}, strict=strict))
    cells.settle_mark([name for name in "ab" if name in cells])
    return cells.days("a") if kind == "date" else cells.numbers("a")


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
        ("a,b\n$5,x\n-$1.5,x\nNA,x\n", [5, -1.5, np.nan]),
        ("a;b\n1.234,5 €;x\n2 €;x\n", [1234.5, 2]),
        ("a,b\n12 kg,x\n3kg,x\n4 lb,x\n", "line 4: '4 lb' in 'a' is not a number"),
        ("a,b,c\n1,2,3\n2,2,3\n3,9\n", [1, 2, 3]),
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
        ('a,b\n1.250,"1,5"\n', [1250], "line 2: '1.250' in 'a' is read as 1250. If that is wrong"),
        ("a;b\n12,345;x\n", [12.345], "set `decimal`"),
        ('a,b,c\n"1,250",0.5,x\n1.250,1,"a\nnote"\n\n', [1250, 1.25], ""),
    ],
)
def test_a_doubtful_reading_is_named(text, expected, warning, tmp_path, caplog):
    (tmp_path / "t.csv").write_text(text)
    assert numbers_in(tmp_path / "t.csv").tolist() == expected
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


@pytest.mark.parametrize(
    ("text", "message", "read"),
    [
        ('a,b\n1,"\n2,x\n3,"\n4,x\n', "quotes join lines 2 to 4", [1, 4]),
        ("a,b,c\n1,2,3\n2,3\n1,2,3\n", "lines 3 do not have 3 cells", [1, 2, 1]),
        ("a,b,c\n1,2,\n1,234,5,\n1,2,\n", "lines 3 do not have 3 cells", [1, 1, 1]),
        ("a,b\n987,x\n1.234,x\n", "line 3: '1.234' in 'a' may have a decimal", [987, 1.234]),
    ],
)
def test_what_may_be_misread_is_refused_unless_strict_is_off(text, message, read, tmp_path, caplog):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(ml.InputError, match=message):
        numbers_in(path)
    assert numbers_in(path, strict=False).tolist() == read and message in caplog.text


def test_a_huge_cell_changes_no_limit_and_is_quoted_briefly(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n1,x\n" + "long " * 100_000 + ",x\n")
    limit = csv.field_size_limit()
    with pytest.raises(ml.InputError, match="line 3: 'long") as refusal:
        numbers_in(path)
    assert len(str(refusal.value)) < 500 and csv.field_size_limit() == limit < 500_000


def test_a_workbooks_merged_ranges_and_escapes_keep_their_meaning(tmp_path):
    rows = (
        ["Sales"],
        "abc",
        ["x_x000D_\n", 5, "p_x000D_\nq"],
        [None, None, "r"],
        ["y", 6],
        ["A note"],
    )
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", *rows))
    for merged in ("A1:C1", "A3:A4", "B3:B4", "B5:C5", "A6:C6"):
        book.active.merge_cells(merged)
    book.save(path)
    found = map(read_table(path, Reading("ab")).texts, "abc")
    assert list(found) == [["x", "x", "y", "A note"], ["5", "5", "6", ""], ["p\r\nq", "r", "6", ""]]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("café".encode(), "café"),
        (datetime.timedelta(hours=36), "1.5"),
        (True, "True"),
        *((cell, None) for cell in (b"\xff", ["billing", "urgent"], [1, 2], {"k": 1})),
    ],
    ids=str,
)
def test_a_typed_cell_keeps_its_meaning_or_is_refused_when_used(cell, text, tmp_path):
    (frame := pd.DataFrame({"a": [cell], "b": ["x"]})).to_parquet(tmp_path / "t.parquet")
    for cells in (read_table(each, Reading("a")) for each in (frame, tmp_path / "t.parquet")):
        assert cells.texts("b") == ["x"]
        if text is None:
            with pytest.raises(ml.InputError, match=r"line 1: .* in 'a' is not a single number"):
                cells.texts("a")
        else:
            assert cells.texts("a") == [text]


def test_lists_of_texts_in_parquet_stay_the_categories_of_an_older_run(tmp_path):
    parquet.write_table(pa.table({"a": [["p", "q"], ["r"]]}), path := tmp_path / "t.parquet")
    assert read_table(path, Reading("a", legacy=True)).labels("a") == ["['p' 'q']", "['r']"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "ÀÉÎ°µ£½", "€ñß", "encoding=latin1 ü"])
def test_short_texts_survive_each_encoding(text, encoding, tmp_path):
    (tmp_path / "t.csv").write_text(f"a\n{text}\n", encoding)
    options = {"encoding": encoding} if encoding == "cp1252" else {}
    assert read_table(tmp_path / "t.csv", Reading("a", legacy=True)).texts("a") == [text]
    assert read_table(tmp_path / "t.csv", Reading("a", options)).texts("a") == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café", "cp1252"), ("東京", "shift_jis"), ("юг", "cp1251")],
)
def test_an_encoding_other_than_unicode_must_be_named(text, encoding, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"a\n{text}\n", encoding)
    with pytest.raises(ml.InputError, match="encoding='cp1252'"):
        read_table(path, Reading("a"))
    assert read_table(path, Reading("a", {"encoding": encoding})).texts("a") == [text]


def test_an_older_predictor_reads_cells_as_it_was_trained_to(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a"], ["x_x000D_y"], ["merged"], [None], [datetime.timedelta(hours=36)], ["end"]):
        book.active.append([*row, 1])
    book.active.merge_cells("A3:A4")
    book.save(path := tmp_path / "t.xlsx")
    categories = ["x_x000D_y", "merged", "1 day, 12:00:00", "b'tea'"]
    features = [{"name": "a", "kind": "text", "categories": categories}]
    stored = {"kind": "table", "features": features, "targets": [{"name": "y"}]}
    stored = upgraded("inputs", {"format": 2, "inputs": stored}, "inputs.json")["inputs"]
    form = input_format_from(input_format_from(stored, "", False).describe(), "", False)
    np.testing.assert_equal(form.read(path).numpy()[:, 0], [0, 1, np.nan, 2, np.nan])
    assert form.read(pd.DataFrame({"a": [b"tea"]})).item() == 3


def test_an_error_that_strict_turns_off_names_it():
    table = sales().replace({"shop": {sales().shop[0]: "1.23457E+15"}})
    with pytest.raises(ml.InputError, match="strict=False"):
        ml.tasks.Table(table, **COLUMNS)


def test_stored_numbers_keep_their_value_beside_text(tmp_path):
    path = workbook(tmp_path / "t.xlsx", "ab", [1.125, "0,5"], ["1,5"], ["NA", 1], ["#DIV/0!", 1])
    np.testing.assert_equal(numbers_in(path), [1.125, 1.5, np.nan, np.nan])
    frame = pd.DataFrame({"a": [Decimal("1.250")], "b": ["0,5"]})
    assert numbers_in(frame, decimal=",").tolist() == [1.25]


def test_a_formula_without_a_stored_value_is_refused(tmp_path, caplog):
    path = workbook(tmp_path / "t.xlsx", "ab", [1, 2], ["=B3*2", 3])
    with pytest.raises(ml.InputError, match=r"line 3: .* in 'a' is a formula without its result"):
        numbers_in(path)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>6</v>", old.read(name)))
    assert (numbers_in(tmp_path / "saved.xlsx").tolist(), caplog.text) == ([1, 6], "")


def test_long_ids_stay_apart_beside_a_gap_or_are_refused(tmp_path):
    ids = [2**62 + 1, None, 2**62 + 2]
    parquet.write_table(pa.table({"a": ids}), tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", pd.DataFrame({"a": pd.array(ids, "Int64")})):
        assert read_table(source, Reading("a")).texts("a") == [str(id or "") for id in ids]
    with pytest.raises(ml.InputError, match="in 'shop' looks like a long id that was rounded"):
        ml.tasks.Table(sales().assign(shop=lambda f: "1.2" + f.shop.str[-2:] + "E+18"), **COLUMNS)


@pytest.mark.skipif(pd.__version__.startswith("2."), reason="years after 2261 need pandas 3")
def test_the_last_date_of_all_is_read_but_is_no_feature():
    days = ["1970-01-02", "1970-01-02 08:00:00 +0200", datetime.date(9999, 12, 31)]
    assert numbers_in(pd.DataFrame({"a": days}), "date").tolist() == [1, 1.25, 2932896]
    with pytest.raises(
        ml.InputError, match="line 1: '9999-12-31' in 'until' would count as a real"
    ):
        ml.tasks.Table(sales().assign(until=["9999-12-31"] + ["2024-01-31"] * 126), **COLUMNS)


def by_week(form):
    return sales().assign(x=lambda rows: [form.format(10 + week) for week in rows.index % 12])


@pytest.mark.parametrize("form", ["¥{}", "R$ {}", "USD {}", "{} zł", "{}kg", "{}°C", "{}%", "{} %"])
def test_amounts_in_one_unit_are_their_numbers_and_no_other_unit_is_taken(form):
    found, expected = (ml.tasks.Table(by_week(each), **COLUMNS) for each in (form, "{}"))
    assert_same(contents(found), contents(expected), 0)
    inputs = TableFormat.from_settings(found.make_input_format().settings())
    assert_same(inputs.read(by_week(form)), inputs.read(by_week("{}")), 0)
    with pytest.raises(ml.InputError, match="'10 lb' in 'x' has another unit"):
        inputs.read(by_week("{} lb"))


@pytest.mark.parametrize(
    ("form", "step"),
    [
        *((f, "5D") for f in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%-d %B %Y", "%b %d, %Y")),
        *((f, "5D") for f in ("%Y年%m月%d日", "%d-%b-%y", "%A, %B %d, %Y")),
        *((f, "125h") for f in ("%-m/%-d/%Y %I:%M %p", "%a, %d %b %Y %H:%M:%S")),
        *((f, "MS") for f in ("%Y-%-m", "%m/%Y", "%B %Y")),
        ("%G-W%V", "7D"),
    ],
)
def test_local_dates_give_the_tasks_that_iso_dates_give(form, step):
    frame = sales()
    days = pd.date_range("2024-09-02", periods=9, freq=step)[frame.week]
    found, expected = (
        ml.tasks.Table(frame.assign(week=week)[::-1], **COLUMNS, order_column="week")
        for week in (days.strftime(form), days)
    )
    assert_same(contents(found), contents(expected), 0)


def test_a_date_with_two_readings_follows_training_or_is_refused():
    days = pd.DataFrame({"a": ["1970Q2", "1971-Q1"]})
    assert numbers_in(days, "date").tolist() == [90, 365]
    unclear = sales().assign(x="01/02/1970")
    with pytest.raises(ml.InputError, match="line 1: '01/02/1970' in 'x' can be read as two"):
        ml.tasks.Table(unclear, **COLUMNS)
    for form, day in (("1{}/01/1970", 31), ("01/1{}/1970", 1)):
        table = ml.tasks.Table(sales().assign(x=lambda f, s=form: f.week.map(s.format)), **COLUMNS)
        assert table.make_input_format().read(unclear)[0, -1] == day
    with pytest.raises(ml.InputError, match="line 2: '32/01/2024' in 'a' is not a date"):
        numbers_in(pd.DataFrame({"a": ["31/01/2024", "32/01/2024"]}), "date")


@pytest.mark.parametrize("form", ["{} März 2024", "({})", "{}:30"])
def test_other_amounts_and_dates_are_categories_only_on_request(form):
    with pytest.raises(ml.MetalearnError, match=r"line 1: .* `categorical`"):
        ml.tasks.Table(by_week(form), **COLUMNS)
    tasks = ml.tasks.Table(by_week(form), **COLUMNS, categorical=["x"])
    assert len(tasks.make_input_format().features[-1].categories) == 12


@pytest.mark.parametrize("form", ["{}th", "{}A", "S{}", "Room {}", "<={}K", "{}80p", "ABC {}"])
def test_names_with_digits_are_categories(form):
    assert ml.tasks.Table(by_week(form), **COLUMNS).make_input_format().features[-1].kind == "text"


@pytest.mark.parametrize("levels", [["1TB", "8GB"], ["10mg", "5mg", "placebo"]], ids=str)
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


@pytest.mark.parametrize(
    "form", ["{m:02}.{y}", "{m},{y}", "{y}.{m}", "{y}{m}", "{y}{m}7", "{m:02}{y}", "15{m:02}{y}"]
)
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
    ("times", "is_refused"),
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
def test_short_dates_that_may_sort_wrongly_are_refused(times, is_refused):
    frame = sales().assign(week=lambda rows: [times.split()[week // 3] for week in rows.week])
    with pytest.raises(ml.InputError, match="out of order") if is_refused else nullcontext():
        ml.tasks.Table(frame, **COLUMNS, order_column="week")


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
def test_tasks_that_may_be_one_are_named_and_stay_together(one, other, are_alike, caplog):
    frame, together = sales().replace({"Café 00": one, "Café 01": other}), set()
    for seed in range(8):
        splits = ml.tasks.Table(frame, **COLUMNS, split_seed=seed).describe()["tasks"]
        together.add(any({one, other} <= set(names) for names in splits.values()))
    assert ("count as different groups" in caplog.text) == are_alike == all(together)


def test_support_labels_that_may_be_one_are_named(caplog):
    tasks = ml.tasks.Labelled(torch.rand(60, 1), torch.arange(60) % 15)
    support = pd.DataFrame({"x": [1, 2, 3], "y": ["ant", "Ant", "bee"]})
    protonet = ml.ProtoNet(ml.models.MLP(1, 2), loss=torch.nn.CrossEntropyLoss())
    assert ml.Predictor.from_algorithm(protonet, tasks, support).classes == ["Ant", "ant", "bee"]
    assert "'Ant', 'ant' count as different classes" in caplog.text


def test_a_copied_group_stays_with_its_original():
    splits = ml.tasks.Table(sales(), **COLUMNS).describe()["tasks"]
    both = pd.concat([sales(), sales()[::-1].assign(shop=lambda rows: rows.shop + " (old)")])
    expected = {
        s: [n + end for n in names for end in ("", " (old)")] for s, names in splits.items()
    }
    assert ml.tasks.Table(both, **COLUMNS).describe()["tasks"] == expected
    assert ml.tasks.Table(both, **COLUMNS, keep_copies=True).describe()["tasks"] != expected
    both["part"] = np.where(
        both.shop.isin(["Café 00 (old)", "Café 01", "Café 01 (old)"]), "test", "train"
    )
    tested = ml.tasks.Table(both, **COLUMNS, split_column="part").describe()["tasks"]["test"]
    assert tested == ["Café 01", "Café 01 (old)"]


def test_rows_are_copies_only_where_a_whole_group_is_repeated():
    with_equal_rows = pd.concat([sales(), sales()[::5]])
    once, twice, kept = (
        ml.tasks.Table(pd.concat([with_equal_rows] * times), **COLUMNS, keep_copies=keep)
        for times, keep in ((1, False), (2, False), (1, True))
    )
    assert once.describe() == kept.describe()
    assert_same(*(table.training_rows()[1].sort(0).values for table in (once, twice)), 1e-6)


def test_one_table_is_like_a_list_of_one(tmp_path):
    form = ml.tasks.Table(sales(), **COLUMNS).make_input_format()
    (path := tmp_path / "t.csv").write_text(CLEAN)
    assert_same(
        [*form.read_batches(path), *form.read_batches([str(path)])], [form.read(sales())] * 2
    )


def test_categories_are_expanded_only_in_the_rows_that_are_drawn():
    frame = sales().assign(code=lambda rows: (rows.index % 50).where(rows.week != 3))
    tasks = ml.tasks.Table(frame, **COLUMNS, categorical=["code"])
    form = tasks.make_input_format()
    dense = form.encode(form.read(frame)).float()
    assert tasks._data.x.compact.shape == (127, 4)
    assert_same(tasks._data.x[np.arange(127)], dense, 0)
    # Stored runs hold the digest of the expanded rows.
    content = torch.cat([dense.flatten(), tasks._data.y.flatten()]).numpy().round(3) + 0.0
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
    frame.loc[is_held_out, ["price", "region"]] = [99.0, "west"]
    frame.loc[is_held_out, "amount"] *= 2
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
        ({"price": np.inf}, {}, "is not finite"),
        ({}, {"features": ["week", "amount"]}, "must all be different"),
        ({"amount": "18-24"}, {}, "set kind='classification'"),
        ({}, {"order_column": "Amount"}, "also the target"),
        ({}, {"order_column": "shop"}, "also the group"),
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
    assert str(found).endswith("60 tasks from 3 groups")


def test_a_column_of_lists_may_go_unused(tmp_path):
    sales().assign(tags=lambda rows: [[1, 2]] * len(rows)).to_parquet(tmp_path / "sales.parquet")
    found, expected = (
        ml.tasks.Table(table, **COLUMNS, features=["price"])
        for table in (tmp_path / "sales.parquet", sales())
    )
    assert_same(contents(found), contents(expected))
