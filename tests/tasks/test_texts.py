import pandas as pd
import pytest

import metalearn as ml
from metalearn.tasks.text.format import TextFormat
from tests.files import messages, write_text_backbone
from tests.support import assert_same


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return str(write_text_backbone(tmp_path_factory.mktemp("bert")))


def test_a_string_is_a_text_and_a_path_is_a_table(backbone, tmp_path):
    form, frame = TextFormat.of_model(backbone), messages(range(2))
    frame.to_csv(path := tmp_path / "w1.csv", index=False)
    assert len(form.read(str(path))["input_ids"]) == 1
    assert_same([form.read(path), form.read([path])], [form.read(frame.text)] * 2, 0)


@pytest.mark.parametrize(("length", "width"), [(None, 32), (1000, 32), (8, 8)])
def test_long_texts_are_cut_at_the_models_length_and_counted(backbone, length, width, caplog):
    tokens = TextFormat.of_model(backbone, length).read(["w1 " * 200, "w2"])
    assert tokens["attention_mask"].sum(1).tolist() == [width, 3]
    assert f"1 of 2 texts were truncated to their first {width} tokens" in caplog.text


def test_copies_of_a_text_are_left_out(backbone):
    frame = messages(range(15))
    copies = frame.assign(text=frame.text.str.upper().str.replace(" ", "  "))
    found, expected = (
        ml.tasks.Texts(rows, tokenizer=backbone)
        for rows in (pd.concat([frame, frame, copies.assign(label="x" + frame.label)]), frame)
    )
    assert_same(found.task("test", 0).query_x, expected.task("test", 0).query_x, 0)


def test_a_stored_tokenizer_is_used_without_loading_the_named_one(backbone):
    source = ml.tasks.Texts(messages(range(15)), tokenizer="no such model")
    source.use_preprocessing({"tokenizer": TextFormat.of_model(backbone, 4)})
    assert source.task("test", 0).query_x["input_ids"].shape[1] == 4
