import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import metalearn as ml
from tests.files import sales, write_image_backbone, write_images
from tests.support import assert_same

STORED = Path(__file__).parents[1] / "stored" / "format1"
QUICK = "trainer.steps=4 trainer.validate_every=2 trainer.val_tasks=2 trainer.test_tasks=3"


@pytest.fixture
def photos(command, tmp_path):
    write_image_backbone(tmp_path / "own")
    write_images(tmp_path / "support", "abc", count=8)
    write_images(tmp_path / "more", "d", count=8)
    write_images(tmp_path / "all", "abcd", count=8)


def table(output):
    return pd.read_csv(io.StringIO(output.out))


def test_a_backbone_and_a_folder_give_a_predictor_that_is_scored(command, photos):
    said = command("adapt own support --out p.pt").err
    assert "Support set: 'a': 8, 'b': 8, 'c': 8\n" in said
    assert "support examples get accuracy 1.00. Inputs from another place" in said
    shutil.rmtree("own")
    for _ in range(2):  # it replaces its own picture
        scores = json.loads(command("score p.pt support --picture c.png").out)
    assert list(scores) == ["count", "accuracy", "ece", "per_class", "confusion"]
    assert scores["confusion"] == (8 * torch.eye(3)).tolist() and scores["ece"] < 0.1
    unknown = json.loads(command("score p.pt all --picture c.png").out)["confusion"]
    assert torch.tensor(unknown).shape == (4, 3)
    Image.new("L", (9, 9)).save("mine.png")
    assert "left alone" in command("score p.pt support --picture mine.png", 1).err
    assert "gives classes" in command("predict p.pt support --interval 0.9", 1).err
    assert "novelty" not in table(command("predict p.pt all"))
    for _ in range(2):
        command("predict p.pt all --novelty --out a.csv")
    found = pd.read_csv("a.csv")
    assert list(found)[-2:] == ["novelty", "unknown"]
    assert found.unknown[24:].all() and not found.unknown[:24].any()
    assert json.loads(command("score p.pt all --novelty").out)["novelty_auroc"] == 1


def test_a_score_shows_class_names_in_their_own_letters(command, photos):
    Path("support/a").rename("support/Äpple")
    command("adapt own support --out p.pt")
    assert '"Äpple": {"count": 8' in command("score p.pt support").out


@pytest.mark.parametrize("start", ["own", "run"])
def test_adding_a_class_equals_adapting_to_all_of_them(start, command, photos, tmp_path):
    if start == "run":
        write_images(tmp_path / "old", range(10))
        command(f"train experiment=photos data.root=old model.name=own run_dir=run {QUICK}")
    command(f"adapt {start} all --out whole.pt")
    command(f"adapt {start} support --out p.pt")
    for folder in {"support", "own", start}:
        shutil.rmtree(folder)
    command("adapt p.pt more --out p.pt")
    added, whole = (table(command(f"predict {p} all --novelty")) for p in ("p.pt", "whole.pt"))
    pd.testing.assert_frame_equal(added, whole, atol=1e-4)
    assert "Examples that repeat others" in command("adapt p.pt all --out p.pt").err
    pd.testing.assert_frame_equal(table(command("predict p.pt all --novelty")), added)


def test_a_learnt_head_trains_on_the_tests_ways_and_is_replaced(command, photos, tmp_path):
    write_images(tmp_path / "old", range(20))
    command(
        f"train experiment=photos algorithm=anil data.root=old model.name=own run_dir=a {QUICK}"
    )
    assert len(ml.load("a").model.head.weight) == 5
    assert ml.Predictor.from_run("a", "support").predict("support/b").labels == ["b"] * 8


def test_a_stored_run_keeps_its_own_image_size_and_norm(photos, tmp_path):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), "net")

    def protonet(**options):
        return ml.ProtoNet(ml.models.Pretrained("net", 2), loss=F.cross_entropy, **options)

    old, first = write_images(tmp_path / "old", range(10)), protonet(norm="support")
    settings = {"run_dir": "run", "steps": 0, "val_tasks": 1, "test_tasks": 1}
    optimizer = torch.optim.Adam(first.parameters())
    ml.Trainer(first, ml.tasks.Images(old, size=32), optimizer, **settings).fit()
    loaded = ml.load("run", algorithm=protonet())
    predictor = ml.Predictor.from_algorithm(loaded, ml.tasks.Images(old), "support")
    assert (loaded.norm, predictor.input_format.size) == ("support", (32, 32))


def test_the_photos_recipe_deploys_its_final_fit_and_compares_on_frozen_features(
    command, photos, tmp_path
):
    write_images(tmp_path / "old", range(10))
    line = f"train experiment=photos data.root=old model.name=own run_dir=run {QUICK}"
    said = command(f"{line} model.tune=1").err
    assert "this is chance" in said and "class means" in said and "logistic regression" in said
    optimizer = torch.load("run/checkpoints/last.pt")["optimizer"]
    assert [group["initial_lr"] for group in optimizer["state"]["param_groups"]] == [0.003, 0.0001]
    command("adapt run support --out p.pt")
    best, final, deployed = (
        torch.load(path)["weights"]["adapter.weight"]
        for path in ("run/checkpoints/best.pt", "run/checkpoints/final.pt", "p.pt")
    )
    assert torch.equal(deployed, final) and not torch.equal(final, best)
    results = json.loads(Path("run/results.json").read_text())
    again = json.loads(command("evaluate run").out)
    assert again["test"]["loss"]["mean"] == pytest.approx(results["test"]["loss"]["mean"])
    Path("run/checkpoints/final.pt").unlink()
    assert "Resume it" in command("adapt run support --out p.pt").err
    command(f"{line} model.tune=1 resume=true")
    assert_same(torch.load("run/checkpoints/final.pt")["weights"]["adapter.weight"], final, 1e-4)


def test_a_run_that_adapts_its_body_is_calibrated_by_folds(command, photos, tmp_path):
    write_images(tmp_path / "old", range(10))
    command(f"train experiment=images data.root=old data.size=16 run_dir=run {QUICK}")
    command("adapt run support --out p.pt")
    command("adapt run support --out plain.pt --no-calibrate")
    files = sorted(Path("all").glob("*/*"))
    found, plain = (ml.Predictor.load(p).predict(files) for p in ("p.pt", "plain.pt"))
    temperature = torch.load("p.pt")["temperature"]
    assert temperature != 1
    assert_same(found.probabilities, (plain.probabilities.log() / temperature).softmax(1), 1e-3)
    assert table(command("predict p.pt all --novelty")).novelty.idxmax() >= 24
    assert "--no-calibrate" in command("predict plain.pt all --novelty", 1).err
    assert "from all the examples" in command("adapt p.pt more --out q.pt", 1).err


def test_a_support_set_may_hold_iterators_and_one_path_is_one_input(photos):
    predictor = ml.Predictor.from_backbone("own", {c: Path("support", c).glob("*") for c in "ab"})
    assert predictor.predict("support/b/0.png").labels == ["b"]


def test_a_format_1_predictor_says_how_to_get_novelty(command, photos):
    stored = STORED / "images_protomaml"
    assert "metalearn adapt" in command(f"predict {stored}/predictor.pt all --novelty", 1).err
    command(f"adapt {stored}/run support --out p.pt")
    assert torch.load("p.pt")["temperature"] == 1
    assert len(table(command("predict p.pt all --novelty")).novelty) == 32


def test_one_example_of_each_class_is_enough_but_gives_no_threshold(command, photos, tmp_path):
    write_images(tmp_path / "one", "abc", count=1)
    assert "not calibrated" in command("adapt own one --out p.pt").err
    assert json.loads(command("score p.pt support").out)["accuracy"] == 1
    assert "two or more" in command("predict p.pt all --novelty", 1).err


def test_values_are_scored_in_their_own_units(command):
    rows = sales()
    rows.to_csv("all.csv", index=False)
    task, *_, target = rows.columns
    (own := rows[rows[task] == rows[task][0]]).to_csv("own.csv", index=False)
    columns = f"data.task_column={task} data.target_column={target}"
    command(f"train experiment=table data.root=all.csv {columns} run_dir=run {QUICK}")
    command("adapt run own.csv --out p.pt")
    errors = table(command("predict p.pt own.csv")).prediction - own[target].to_numpy()
    expected = {"count": len(own), "mse": (errors**2).mean(), "mae": errors.abs().mean()}
    refused = command("score p.pt own.csv --picture c.png", 1)
    assert "--picture is for classes" in refused.err and not refused.out
    bounds = table(command("predict p.pt own.csv --interval 0.9"))
    expected["coverage"] = (errors.abs() <= (bounds.upper - bounds.lower) / 2).mean()
    assert json.loads(command("score p.pt own.csv").out) == pytest.approx(expected, rel=1e-4)
    assert "for classes" in command("predict p.pt own.csv --novelty", 1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("adapt resnet18 support --out p.pt", "timm/resnet18"),
        ("adapt all/missing support --out p.pt", "run"),
        ("adapt timm/resnet19 support --out p.pt", "resnet18"),
        ("adapt own support --out p.pt --steps 3", "--steps does not apply"),
        ("adapt own support --out p.pt --label-column kind", "label_column"),
        ("adapt own support --out p.pt --length 5", "for texts"),
        ("adapt own more --out p.pt", "two or more"),
    ],
)
def test_a_mistake_is_named(line, message, command, photos):
    assert message in command(line, 1).err


def test_the_version_is_printed(command):
    assert command("--version").out.split()[0] == "metalearn"


def test_a_run_on_too_few_classes_points_to_adapt(command, tmp_path):
    for name, count in zip("abcd", range(1, 5), strict=True):
        write_images(tmp_path / "few", name, count=count)
    said = command("train experiment=images data.root=few run_dir=run", 1).err
    assert "split has 1 class ('c'), too few" in said and "'metalearn adapt'" in said
