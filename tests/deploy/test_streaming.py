from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch.nn.functional as F

import metalearn as ml
from tests.files import messages

WRITERS = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "tsv": lambda rows, path: rows.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "parquet": lambda rows, path: (
        rows.set_index(pd.RangeIndex(12, name="n")).drop(columns="n").to_parquet(path)
    ),
    "jsonl": lambda rows, path: path.write_text(
        "\n".join(row.dropna().to_json() for _, row in rows.iterrows())
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    generator, count = np.random.default_rng(0), 120
    rows = pd.DataFrame({"shop": np.arange(count) % 10, "price": 3 * generator.random(count)})
    rows["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(count) * 3, "D")
    rows["sales"] = rows.price + generator.random(count)
    tasks = ml.tasks.Table(rows, task_column="shop", target_column="sales", shots=3)
    anil = ml.ANIL(ml.models.MLP(2, 1), loss=F.mse_loss)
    ml.Predictor.from_algorithm(anil, tasks, rows).save(
        path := tmp_path_factory.mktemp("p") / "p.pt"
    )
    return path


def in_parts(monkeypatch):
    """From now on tables are read four rows at a time. Returns the sizes that ``predict`` gets."""
    sizes, predict = [], ml.Predictor.predict

    def counting(self, cells, **options):
        sizes.append(len(cells.lines))
        return predict(self, cells, **options)

    monkeypatch.setattr("metalearn.tasks.tables.settings._ROWS_IN_A_PART", 4)
    monkeypatch.setattr(ml.Predictor, "predict", counting)
    return sizes


def new_rows():
    """Only the last row shows the decimal mark and the order of day and month."""
    days = [f"0{n % 9 + 1}/02/2024" for n in range(11)]
    prices = ["1,250"] * 4 + [None] * 4 + ["2,125"] * 3
    rows = {"shop": np.arange(12) % 3, "price": [*prices, "0,5"], "day": [*days, "25/02/2024"]}
    return pd.DataFrame(rows).assign(n=range(12))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_table_in_parts_is_read_and_answered_as_a_whole(kind, saved, command, monkeypatch):
    WRITERS[kind](new_rows(), Path(f"new.{kind}"))
    command(f"predict {saved} new.{kind} --keep n --out whole.csv")
    sizes = in_parts(monkeypatch)
    command(f"predict {saved} new.{kind} --keep n --out parts.csv")
    pd.testing.assert_frame_equal(pd.read_csv("parts.csv"), pd.read_csv("whole.csv"), rtol=1e-5)
    assert sizes == [4, 4, 4]


def test_a_late_bad_cell_is_named_by_its_line_and_nothing_is_written(saved, command, monkeypatch):
    in_parts(monkeypatch)
    new_rows().replace("0,5", "soon").to_csv("new.csv", index=False)
    output = command(f"predict {saved} new.csv", 1)
    assert "line 13: 'soon'" in output.err and not output.out
    Path("new.csv").write_bytes(new_rows().to_csv(index=False).encode() + b"1,2,\xe9,4\n")
    assert "not UTF-8" in command(f"predict {saved} new.csv --out out.csv", 1).err
    assert sorted(path.name for path in Path().iterdir()) == ["new.csv"]


def test_texts_in_parts_keep_their_line_breaks_and_their_order(command, monkeypatch):
    pytest.importorskip("transformers")
    stored = Path(__file__).parents[1] / "stored/format2/text_predictor.pt"
    rows = messages(range(3), 3)
    rows.assign(text=rows.text.str.replace(" ", "\n")).to_csv("new.csv", index=False)
    sizes = in_parts(monkeypatch)
    command(f"predict {stored} new.csv --keep label --out out.csv")
    assert list(pd.read_csv("out.csv").prediction) == list(rows.label) and sizes == [4, 4, 1]
