import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.core.targets import Classes
from metalearn.deploy import ridge_head
from tests.files import messages, write_image_backbone, write_images, write_text_backbone
from tests.support import assert_same, fitted_ridge

ROWS, QUERIES = messages(range(4)), ["w0 w1", "w2 w2 w9", "w3", "w7 w30"]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    return write_text_backbone(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def predictor(backbone):
    return ml.Predictor.from_backbone(backbone, ROWS)


def assert_alike(found, fresh, queries):
    assert sorted(found.classes) == fresh.classes
    columns = [found.classes.index(name) for name in fresh.classes]
    one, other = (each.predict(queries, novelty=True) for each in (found, fresh))
    assert_same(one.probabilities[:, columns], other.probabilities, 1e-3)
    assert_same(one.novelty, other.novelty, 1e-3)
    assert torch.equal(one.unknown, other.unknown)


def stored_bytes(predictor):
    with zipfile.ZipFile(predictor) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def test_a_series_of_corrections_equals_a_fresh_fit_on_what_remains(predictor, backbone):
    before, texts = predictor.predict(QUERIES).probabilities, list(ROWS.text)
    corrected = (
        predictor.with_examples({"a": ["w9 w9", "w9 w8", texts[0]], "w2": [texts[4]]})
        .without(texts[5])
        .without(classes=["w3"])
    )
    rows = [(texts[0], "a"), (texts[4], "w2"), ("w9 w9", "a"), ("w9 w8", "a")]
    remaining = pd.concat([pd.DataFrame(rows, columns=ROWS.columns), ROWS[:12].drop([0, 4, 5])])
    assert corrected.classes == ["w0", "w1", "w2", "a"]
    assert_alike(corrected, ml.Predictor.from_backbone(backbone, remaining), QUERIES)
    assert torch.equal(predictor.predict(QUERIES).probabilities, before)
    assert corrected._content.model is predictor._content.model


def test_the_command_leaves_nothing_of_a_removed_example_or_class(backbone, command):
    rows = pd.concat([ROWS, pd.DataFrame({"text": ["w20 w21"], "label": ["secret"]})])
    rows.to_csv("all.csv", index=False)
    rows[["text"]].tail(2).to_csv("wrong.csv", index=False)
    command(f"adapt {backbone} all.csv --out p.pt")
    before = torch.load("p.pt")["support"]["features"]
    assert b"secret" in stored_bytes("p.pt")
    command("adapt p.pt wrong.csv --remove --out p.pt")
    after = stored_bytes("p.pt")
    assert sum(row.numpy().tobytes() in after for row in before) == len(rows) - 2
    assert b"secret" not in after and len(torch.load("p.pt")["ridge_head"]["state"]["centres"]) < 20
    assert "not have number 1, 2" in command("adapt p.pt wrong.csv --remove --out p.pt", 1).err
    assert "--remove does not" in command(f"adapt {backbone} all.csv --remove --out p.pt", 1).err


def test_images_are_removed_by_their_folder_or_by_a_table_of_paths(command, tmp_path):
    backbone = write_image_backbone(tmp_path / "vit")
    photos = write_images(tmp_path / "photos", "abc", count=3)
    ml.Predictor.from_backbone(backbone, photos).save("p.pt")
    Path("wrong.csv").write_text("path,label\nphotos/a/0.png,a\n")
    command("adapt p.pt photos/c --remove --out p.pt")
    command("adapt p.pt wrong.csv --remove --out p.pt")
    remaining = {"a": sorted(photos.glob("a/[12].png")), "b": photos / "b"}
    assert_alike(ml.Predictor.load("p.pt"), ml.Predictor.from_backbone(backbone, remaining), photos)


def test_a_head_that_was_adapted_to_a_removed_example_is_not_saved(tmp_path):
    x, y = torch.randn(40, 4), torch.arange(40) % 10
    protonet = ml.ProtoNet(ml.models.MLP(4, 3), loss=F.cross_entropy)
    tasks, files = ml.tasks.Labelled(x, y), []
    for odd in x[-2:]:
        support = torch.cat([x[:9], odd[None]]), list("aaabbbccca")
        predictor = ml.Predictor.from_algorithm(protonet, tasks, support, calibrate=True)
        predictor.without(odd[None]).save(tmp_path / "p")
        files.append(torch.load(io.BytesIO((tmp_path / "p").read_bytes())))
    for key in ("weights", "support"):
        assert_same(*({n: t for n, t in f[key].items() if t is not None} for f in files), 1e-6)


@pytest.mark.parametrize("method", [ml.ProtoNet, ml.R2D2])
def test_an_algorithms_own_head_is_refused_and_its_ridge_head_equals_a_fresh_fit(method):
    x, y = torch.randn(40, 4), torch.arange(40) % 10
    algorithm = method(ml.models.MLP(4, 5), loss=F.cross_entropy)
    make = partial(ml.Predictor.from_algorithm, algorithm, ml.tasks.Labelled(x, y))
    with pytest.raises(ml.InputError, match=r"Make it again.*calibrate=True"):
        make((x[:9], y[:9] % 3)).without(x[:1])
    corrected = make((x[:9], y[:9] % 3), calibrate=True).without(x[:1])
    assert_alike(corrected, make((x[1:9], y[1:9] % 3), calibrate=True), x)


def test_a_predictor_of_format_2_can_be_corrected():
    old = ml.Predictor.load(Path(__file__).parents[1] / "stored/format2/text_predictor.pt")
    corrected = old.without(messages([0])).with_examples(messages([5]))
    assert corrected.classes == [*old.classes[1:], "w5"]
    assert corrected.predict(["w5 w5 w5", "w1 w1 w1"]).labels == ["w5", "w1"]


def test_what_cannot_be_corrected_is_named(predictor):
    with pytest.raises(ml.InputError, match="w9"):
        predictor.without(classes=["w9"])
    with pytest.raises(ml.InputError, match="only 'w3'"):
        predictor.without(classes=["w0", "w1", "w2"])
    x = torch.linspace(-5, 5, 10).unsqueeze(1)
    maml = ml.MAML(ml.models.MLP(1, 1), loss=F.mse_loss)
    with pytest.raises(ml.InputError, match="Make it again from all the examples"):
        ml.Predictor.from_algorithm(maml, ml.tasks.Sinusoids(), (x, x.sin())).without(x[:1])


def test_a_service_answers_from_threads_while_it_is_corrected(predictor, tmp_path):
    path, lock = tmp_path / "p.pt", threading.Lock()

    def correct(label):
        nonlocal predictor
        with lock:
            predictor = predictor.with_examples(([f"{label} " * 4], [label]))
            predictor.save(path)

    with ThreadPoolExecutor(4) as pool:
        edits = [pool.submit(correct, name) for name in ("w8", "w9")]
        answers = pool.map(lambda text: predictor.predict([text]).labels[0], ROWS.text)
        assert list(answers) == list(ROWS.label)
    assert [edit.result() for edit in edits] == [None, None]
    assert ml.Predictor.load(path).predict(["w8 " * 5, "w9 " * 5]).labels == ["w8", "w9"]


def test_settings_that_a_sample_chooses_do_not_depend_on_the_order_of_the_classes(monkeypatch):
    monkeypatch.setattr(ridge_head, "_MOST_TO_CHOOSE_ON", 20)
    y, order = torch.arange(60) % 15, torch.randperm(15)
    x = torch.randn(15, 8)[y] + torch.randn(60, 8)
    one, other = (fitted_ridge(x, labels, Classes(15)) for labels in (y, order[y]))
    assert_same(one.head(x), other.head(x)[:, order], 1e-5)
