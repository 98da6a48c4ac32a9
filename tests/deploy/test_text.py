import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import metalearn as ml
from tests.files import messages, write_text_backbone
from tests.support import assert_same

ODD = ["", 'w1\nw1, "w1"', "Привет 世界 🙂", "007", "NA", "=1+1", "w2 " * 100]
WRITERS = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "tsv": lambda rows, path: rows.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "xlsx": lambda rows, path: rows.replace("=1+1", "1+1").to_excel(path, index=False),
    "parquet": lambda rows, path: rows.to_parquet(path),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    return write_text_backbone(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def predictor(backbone):
    return ml.Predictor.from_backbone(backbone, messages(range(3)))


@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_of_file_gives_the_answers_of_plain_strings(kind, backbone, predictor, command):
    texts = [text for text in ODD if kind != "xlsx" or text != "=1+1"]
    WRITERS[kind](messages(range(3)), f"support.{kind}")
    WRITERS[kind](pd.DataFrame({"id": range(len(texts)), "text": texts}), f"new.{kind}")
    command(f"adapt {backbone} support.{kind} --out p.pt")
    output = command(f"predict p.pt new.{kind}")
    assert f"1 of {len(texts)} texts were truncated" in output.err
    assert f"1 of {len(texts)} texts are empty" in output.err
    found = pd.read_csv(io.StringIO(output.out)).drop(columns="prediction")
    assert_same(
        torch.tensor(found.to_numpy()).float(), predictor.predict(texts).probabilities, 1e-4
    )


def test_an_answer_does_not_depend_on_the_other_texts(predictor):
    together = predictor.predict(ODD)
    alone = torch.cat([predictor.predict(text).probabilities for text in ODD])
    assert_same(together.probabilities, alone, 1e-4)
    assert (together.labels[1], together.labels[-1]) == ("w1", "w2")


@pytest.mark.parametrize(
    ("start", "names"), [("body;intent", "'body', 'intent'"), ("\nbody", "'body'")]
)
def test_a_text_with_commas_is_not_listed_as_the_columns(start, names, backbone, command, tmp_path):
    (tmp_path / "s.csv").write_text(f"{start}\nwell, yes, please;a\n")
    assert f"It has {names}. Name" in command(f"adapt {backbone} s.csv --out p.pt", 1).err


def test_other_columns_are_named_once(backbone, command):
    messages(range(3)).set_axis(["body", "intent"], axis=1).to_csv("s.csv", index=False)
    assert "--text-column" in command(f"adapt {backbone} s.csv --out p.pt", 1).err
    command(f"adapt {backbone} s.csv --out p.pt --text-column body --label-column intent")
    assert json.loads(command("score p.pt s.csv").out)["accuracy"] == 1


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_takes_the_ids_and_the_mask_of_its_tokenizer(suffix, predictor, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    predictor.export(path := tmp_path / f"m.{suffix}")
    tokenizers = pytest.importorskip("tokenizers")
    found = tokenizers.Tokenizer.from_file(str(tmp_path / "m.tokenizer.json")).encode_batch(ODD)
    ids, mask = np.array([t.ids for t in found]), np.array([t.attention_mask for t in found])
    if suffix == "pt2":
        output = torch.export.load(path).module()(torch.tensor(ids), torch.tensor(mask))
    else:
        feed = {"input_ids": ids, "attention_mask": mask}
        output = torch.tensor(runtime.InferenceSession(path).run(None, feed)[0])
    assert_same(output, predictor.predict(ODD).probabilities, 1e-3)


def test_an_export_leaves_another_tokenizer_alone(predictor, tmp_path):
    (tmp_path / "m.tokenizer.json").write_text("mine")
    with pytest.raises(ml.InputError, match="overwritten"):
        predictor.export(tmp_path / "m.pt2")


@pytest.mark.parametrize("tune", [0, 1])
def test_the_text_recipe_holds_out_whole_groups_and_is_deployed(tune, backbone, command):
    shutil.copytree(backbone, "own")
    rows = messages(range(20))
    rows.assign(domain=[f"d{int(label[1:]) // 4}" for label in rows.label]).to_csv("all.csv")
    said = command(
        f"train experiment=text data.root=all.csv data.group_column=domain model.name=own "
        f"model.tune={tune} run_dir=run trainer.steps=2 trainer.val_tasks=2 trainer.test_tasks=2"
    ).err
    assert "logistic regression" in said and "run for every task" not in said
    splits = json.loads(Path("run/split.json").read_text())["classes"]
    assert len({int(label[1:]) // 4 for label in splits["test"]}) == len(splits["test"]) / 4
    shutil.rmtree("own")
    messages(range(25, 28)).to_csv("new.csv", index=False)
    command("adapt run new.csv --out p.pt")
    assert ml.Predictor.load("p.pt").predict(["w26 w26", "w25 w25"]).labels == ["w26", "w25"]


def test_a_dict_of_columns_is_a_table_and_a_mistyped_option_is_refused(backbone, predictor):
    assert predictor.score(messages(range(3)).to_dict("list"))["accuracy"] == 1
    with pytest.raises(ml.InputError, match="text_column"):
        predictor.predict(["w1"], txt_column="body")
