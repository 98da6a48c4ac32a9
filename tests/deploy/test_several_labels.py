import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

import metalearn as ml
from metalearn.core.targets import Labels
from metalearn.core.targets.base import Answers
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.settings import Reading
from tests.files import write_image_backbone, write_images, write_text_backbone
from tests.support import assert_same, fitted_ridge

SHORT = "run_dir=run trainer.steps=2 trainer.val_tasks=2 trainer.test_tasks=2 trainer.check=skip"


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    return write_text_backbone(tmp_path_factory.mktemp("bert"))


def tagged(words, count):
    """A text has up to two of the words, which are its labels, and two of the others."""
    generator, rows = np.random.default_rng(0), []
    for number in range(count):
        own = [f"w{n}" for n in sorted(generator.choice(words, number % 3, replace=False))]
        rows.append((" ".join([*own * 4, f"w{30 + number % 10} w{20 + number // 10}"]), own))
    return pd.DataFrame(rows, columns=["text", "label"])


def joined(rows, mark=";"):
    return rows.assign(label=rows.label.map(mark.join))


def noisy(count, shares, width=16):
    """Each label adds a direction of its own to noise."""
    y = torch.rand(count, len(shares)) < torch.tensor(shares)
    return 1.5 * F.pad(y.float(), (0, width - len(shares))) + torch.randn(count, width), y


def test_the_commands_adapt_predict_score_correct_and_export(backbone, command):
    joined(rows := tagged(range(3), 45), "|").to_csv("s.csv", index=False)
    assert "--label-separator to '|'" in command(f"adapt {backbone} s.csv --out p.pt").err
    command(f"adapt {backbone} s.csv --out p.pt --label-separator '|'")
    found = pd.read_csv(io.StringIO(command("predict p.pt s.csv").out), keep_default_na=False)
    assert list(found) == ["prediction", "probability_w0", "probability_w1", "probability_w2"]
    assert (found.prediction == joined(rows, "|").label).mean() > 0.9
    scores = json.loads(command("score p.pt s.csv --novelty").out)
    assert scores["count"] == 45 and min(scores[n] for n in ("micro_f1", "macro_f1", "map")) > 0.9
    rows.at[1, "label"] = ["w0", "w9"]
    rows[1:2].to_parquet("fix.parquet")
    command("adapt p.pt fix.parquet --out p.pt")
    corrected = ml.Predictor.load("p.pt").without(classes=["w1"])
    rest = rows.assign(label=[[name for name in own if name != "w1"] for own in rows.label])
    expected = ml.Predictor.from_backbone(backbone, rest).predict(rows)
    assert corrected.classes == ["w0", "w2", "w9"]
    assert corrected.predict(rows).labels == expected.labels
    assert_same(corrected.predict(rows).probabilities, expected.probabilities, 1e-3)


@pytest.mark.parametrize("items", [["a", "b c", "é"], [3, 10, 200]], ids=["names", "numbers"])
@pytest.mark.parametrize("kind", ["frame", "parquet", "jsonl", "csv"])
def test_cells_that_hold_lists_need_no_separator(kind, items, tmp_path):
    source = rows = pd.DataFrame({"id": range(4), "label": [items[:1], [], items, items[1:]]})
    if kind != "frame":
        options = {"orient": "records", "lines": True} if kind == "jsonl" else {}
        getattr(rows, f"to_{kind.removesuffix('l')}")(source := tmp_path / f"t.{kind}", **options)
    expected = [tuple(sorted(map(str, own))) for own in rows.label]
    assert read_table(source, Reading(["label"])).labels("label") == expected


def test_ranges_are_class_names_and_a_matrix_has_a_column_for_each_label():
    ranges = ["[0, 5]", "[6, 9]"]
    assert read_table(pd.DataFrame({"y": ranges}), Reading(["y"])).labels("y") == ranges
    for flags in (y := torch.tensor([[0, 1, 1], [1, 0, 0]]), y.bool().numpy(), y.tolist()):
        assert torch.equal(Labels().read_support(flags, (), torch.neg)[1], y.bool())
    with pytest.raises(ml.InputError, match="matrix of 0 and 1"):
        ml.tasks.Labelled(torch.randn(20, 2), torch.arange(20).unsqueeze(1))


@pytest.mark.parametrize("cell", ["1;0", [1, 0], [0, 1], [1, 1, 0], []])
def test_one_corrected_example_may_have_the_labels_0_and_1(cell):
    assert Labels().read_support([cell], "012", torch.neg)[1].tolist() == [[bool(cell)] * 2 + [0]]


@pytest.mark.parametrize("width", [2, 12])
def test_probabilities_have_the_columns_of_a_matrix_in_their_order(width):
    target, y = Labels().read_support(torch.eye(width).long().tolist(), (), torch.neg)
    assert target.names == list(map(str, range(width))) and torch.equal(y, torch.eye(width) > 0)


def test_images_take_their_labels_from_a_table_or_from_several_folders(tmp_path):
    backbone, photos = write_image_backbone(tmp_path / "vit"), write_images(tmp_path / "p", "abc")
    tags = {"a": "x; y", "b": "y", "c": ""}
    rows = [(path, tags[path.parent.name]) for path in sorted(photos.glob("*/*"))]
    frame = pd.DataFrame(rows, columns=["path", "label"]).astype(str)
    frame.to_json(table := tmp_path / "t.jsonl", orient="records", lines=True)
    listed = ml.Predictor.from_backbone(backbone, table, label_separator=";")
    assert listed.predict(photos).labels[::4] == [["x", "y"], ["y"], []]
    folders = {"x": photos / "a", "y": [photos / "a", photos / "b"], "": photos / "c"}
    filed = ml.Predictor.from_backbone(backbone, folders, label_separator=";")
    assert_same(filed.predict(photos).probabilities, listed.predict(photos).probabilities, 1e-3)


def test_probabilities_are_calibrated_and_thresholds_beat_one_half_on_new_examples():
    shares = [0.5, 0.2, 0.1, 0.05]
    fit, (x, y) = fitted_ridge(*noisy(400, shares), Labels(4)), noisy(5000, shares)
    probabilities = fit.target.decode(fit.head(x), torch.neg)
    assert_same(probabilities.mean(0), y.float().mean(0), 0.06)
    bins = (5 * probabilities).long().flatten()
    assert bins.bincount((probabilities - y.float()).flatten()).abs().sum() / y.numel() < 0.03
    own, half = (probabilities >= torch.tensor(t) for t in (fit.target.thresholds, 0.5))
    assert metrics.f1_score(y, own, average="macro") > metrics.f1_score(y, half, average="macro")


def test_labels_that_mean_nothing_get_their_shares():
    fit = fitted_ridge(torch.randn(200, 100), torch.rand(200, 3) < 0.2, Labels(3))
    probabilities = fit.target.decode(fit.head(torch.randn(300, 100)), torch.neg)
    assert probabilities.min() > 0.08 and probabilities.max() < 0.4


def test_scores_and_metrics_agree_with_scikit_learn():
    y, shares = torch.rand(40, 4) < 0.3, torch.randint(1, 9, (40, 3)) / 9
    lists = [[name for name, has in zip("abcd", row, strict=True) if has] for row in y]
    found = Labels(3, list("abc")).score_answers(Answers(shares), lists)
    chosen = F.pad(shares >= 0.5, (0, 1))
    for average in ("micro", "macro"):
        assert found[f"{average}_f1"] == pytest.approx(metrics.f1_score(y, chosen, average=average))
    precision = metrics.average_precision_score(y[:, :3], shares)
    assert found["map"] == pytest.approx(precision * 3 / 4)  # the unknown label scores 0
    padded = (F.pad(t, (0, 0, 0, 5), value=1) for t in (shares.logit(), y[:, :3]))
    during = Labels(3).metrics(*padded, [], torch.arange(45) < 40)
    assert during["map"].item() == pytest.approx(precision)
    assert during["micro_f1"] == pytest.approx(
        metrics.f1_score(y[:, :3], chosen[:, :3], average="micro")
    )


def test_tasks_have_enough_of_each_label_and_no_example_serves_two_splits():
    y = torch.rand(900, 15) < torch.linspace(0.04, 0.2, 15)
    tasks, seen = ml.tasks.Labelled(torch.arange(900.0).unsqueeze(1), y, ways=3, shots=4), {}
    names = tasks.class_names
    for split in ("train", "val", "test"):
        for task in tasks.sample(split, range(20)):
            columns = [int(names[number]) for number in task.extras["classes"]]
            assert set(map(str, columns)) <= set(tasks.describe()["classes"][split])
            assert task.support_y.sum(0).min() >= 4 and task.query_y.sum(0).min() >= 5
            rows = torch.cat([task.support_x, task.query_x])[:, 0].long()
            assert len(rows.unique()) == len(rows) == 36
            assert torch.equal(torch.cat([task.support_y, task.query_y]), y[rows][:, columns])
            assert {seen.setdefault(row, split) for row in rows.tolist()} == {split}
    assert not y[list(seen)].any(1).all()


@pytest.mark.parametrize("method", [ml.R2D2, ml.ProtoNet, ml.ProtoMAML, ml.ALPaCA, ml.FineTune])
def test_heads_adapt_to_several_labels(method):
    x, y = noisy(600, [0.2] * 12)
    tasks = ml.tasks.Labelled(x + F.pad(3.0 * y, (0, 4)), y, ways=2, shots=8)
    options = {ml.FineTune: {"classes": 12, "lr": 0.3, "steps": 3}, ml.ProtoMAML: {"lr": 0.01}}
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 2))
    torch.nn.init.eye_(model[0].weight)
    algorithm = method(model, loss=Labels.loss, **options.get(method, {}))
    assert algorithm.objective(tasks.task("train", 0)).metrics["map"] > 0.85


def test_a_text_run_is_compared_with_logistic_regression_and_remembers_its_separator(
    backbone, command
):
    joined(tagged(range(10), 100), "|").to_csv("all.csv", index=False)
    said = command(
        f"train experiment=text data.root=all.csv data.label_separator='|' model.name={backbone} "
        f"data.ways=2 data.shots=2 data.queries=2 execution=loop {SHORT}"
    ).err
    assert "logistic regression" in said and "run for every task" not in said
    assert json.loads(Path("run/results.json").read_text())["comparison"]["metric"] == "map"
    joined(tagged(range(12, 15), 30), "|").to_csv("new.csv", index=False)
    assert ml.Predictor.from_run("run", Path("new.csv")).classes == ["w12", "w13", "w14"]


def test_a_run_of_classes_lends_its_features_to_several_labels():
    x, y = noisy(200, [0.3] * 3)
    protonet = ml.ProtoNet(ml.models.MLP(16, 5), loss=F.cross_entropy)
    tasks = ml.tasks.Labelled(x, torch.arange(200) % 20)
    predictor = ml.Predictor.from_algorithm(protonet, tasks, (x, y))
    assert predictor.score((x, y))["map"] > 0.6
    with pytest.raises(ml.InputError, match="Train it on examples with several labels"):
        ml.Predictor.from_algorithm(protonet, tasks, (x, y), calibrate=False)


def test_a_table_is_trained_calibrated_over_its_groups_and_exported(command):
    x = torch.randn(300, 2)
    tags = [["hot"] * bool(a > 0.5) + ["wet"] * bool(b > 0) for a, b in x]
    rows = pd.DataFrame({"site": np.arange(300) % 10, "a": x[:, 0], "b": x[:, 1], "tags": tags})
    rows.to_parquet("t.parquet")
    task = ml.tasks.Table(rows, task_column="site", target_column="tags", shots=3).task("val", 0)
    assert task.support_y.sum(0).min() >= 3
    said = command(
        "train experiment=table data.root=t.parquet data.task_column=site data.target_column=tags "
        f"trainer.final_fit=false execution=batched {SHORT}"
    ).err
    assert "logistic regression" in said and "pooled boosting" in said
    assert "Held out in turn" in command("adapt run t.parquet --out p.pt").err
    predictor = ml.Predictor.load("p.pt")
    assert predictor.score(rows)["micro_f1"] > 0.8
    predictor.export("m.pt2")
    metadata = {"metalearn.json": ""}
    exported = torch.export.load("m.pt2", extra_files=metadata).module()
    thresholds = torch.tensor(json.loads(metadata["metalearn.json"])["thresholds"])
    found, expected = exported(x, torch.tensor(rows.site)), predictor.predict(rows)
    assert_same(found, expected.probabilities.float(), 1e-4)
    chosen = [list(np.array(["hot", "wet"])[row]) for row in (found >= thresholds).numpy()]
    assert chosen == expected.labels and (thresholds != 0.5).all()
