"""A run on a pretrained model opens by every route, whatever has become of the model's files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.files import messages, write_text_backbone
from tests.support import assert_same

pytest.importorskip("transformers")

SHORT = {"steps": 1, "meta_batch": 1, "val_tasks": 2, "test_tasks": 2, "check": "skip"}
TRAIN = "train experiment=text data.root=texts.csv model.name=own run_dir=run execution=loop "
TRAIN += " ".join(f"trainer.{key}={value}" for key, value in SHORT.items())
TRAIN += " trainer.compare=false trainer.final_fit=false"


@pytest.fixture(autouse=True)
def texts_and_backbone(command):
    write_text_backbone("own")
    messages(range(25)).to_csv("texts.csv", index=False)


def assert_run_works(command):
    then = json.loads(Path("run/results.json").read_text())["test"]["loss"]["mean"]

    now = json.loads(command("evaluate run").out)["test"]["loss"]["mean"]
    assert now == pytest.approx(then, 1e-5)
    command("adapt run texts.csv --out p.pt")
    command("train run_dir=run resume=true trainer.steps=2")


def test_a_run_does_not_need_its_backbones_files_again(command):
    command(f"{TRAIN} model.tune=1")
    shutil.rmtree("own")
    assert_run_works(command)
    messages(range(25, 30)).to_csv("other.csv", index=False)
    command("evaluate run data=text data.root=other.csv")


def test_frozen_weights_that_were_not_stored_are_read_from_the_backbone(command):
    command(f"{TRAIN} trainer.store_frozen=false")
    assert_run_works(command)
    assert not any("body" in name for name in torch.load("run/checkpoints/last.pt")["weights"])


@pytest.mark.parametrize("store_frozen", [True, False])
def test_a_run_made_in_python_opens(store_frozen):
    r2d2 = ml.R2D2(ml.models.Pretrained("own", 5, tune=1, adapter=True), loss=F.cross_entropy)
    parts = r2d2, ml.tasks.Texts("texts.csv"), torch.optim.Adam(r2d2.parameters())
    ml.Trainer(*parts, run_dir="run", execution="loop", store_frozen=store_frozen, **SHORT).fit()
    assert_same(ml.load("run").state_dict(), r2d2.state_dict(), 0)
    (made := ml.Predictor.from_run("run", "texts.csv")).save("p.pt")
    answers = [
        each.predict("texts.csv").probabilities for each in (made, ml.Predictor.load("p.pt"))
    ]
    assert_same(*answers)
