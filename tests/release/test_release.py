"""Programs written against the release keep working, and what they stored still opens."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from tests.files import messages
from tests.release import observations
from tests.release.record import write_data

HERE = Path(__file__).parent
STORED = sorted(path.parent for path in HERE.parent.glob("stored/format*/*/command.json"))
#: These recipes have other defaults now, but each key remains. The overrides give the old values.
AS_RELEASED = {
    "experiment=table": "algorithm=maml suggested.adam_lr=0.001 suggested.weight_decay=0.01",
    "experiment=omniglot_quick": (
        "model=conv4_embedding optimizer=adamw execution=loop suggested.channels=64 "
        "suggested.adam_lr=0.01 suggested.distance_scale=0.1"
    ),
}


def released(name):
    return json.loads((HERE / f"{name}.json").read_text())


def test_every_released_argument_keeps_its_place_and_default():
    now = observations.signatures()
    for path, arguments in released("signatures").items():
        assert path in now
        if "Norm" in path and "bias" not in now[path] and torch.__version__ < "2.14":
            arguments.pop("bias", None)  # torch's own argument, which older releases lack
        for name, (place, default) in arguments.items():
            assert name in now[path], (path, name)
            assert place in (None, now[path][name][0]), (path, name)
            assert default in ("required", now[path][name][1]), (path, name)
        added = [now[path][name][1] for name in now[path] if name not in arguments]
        assert "required" not in added, path


@pytest.mark.parametrize("command", released("flags"))
def test_every_released_flag_remains(command):
    assert set(observations.flags(command)) >= set(released("flags")[command])


@pytest.mark.parametrize("option", list(released("configurations"))[1:])
def test_every_released_option_gives_its_released_values(option):
    default, changes = (released("configurations")[key] for key in ("default", option))
    absent = changes.pop("absent")
    expected = {key: value for key, value in default.items() if key not in absent} | changes
    found = observations.configuration(option)
    if option in AS_RELEASED:
        assert found.keys() >= expected.keys()
        needed = observations.NEEDED.get(option, "")
        found = observations.configuration(f"{option} {needed} {AS_RELEASED[option]}")
    assert {key: found.get(key, "missing") for key in expected} == expected


@pytest.mark.parametrize("case", released("meta_gradients"))
def test_every_meta_gradient_is_the_released_one(case):
    found = observations.meta_gradient(*case.split())
    assert found == pytest.approx(released("meta_gradients")[case], rel=1e-7, abs=1e-7)


def assert_same_predictions(found, expected):
    def cells(text):
        for row in csv.reader(io.StringIO(text)):
            for cell in row:
                try:
                    yield float(cell)
                except ValueError:
                    yield cell

    assert list(cells(found)) == [
        cell if isinstance(cell, str) else pytest.approx(cell, rel=1e-3, abs=1e-5)
        for cell in cells(expected)
    ]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_and_its_predictor_answer_as_they_did(stored, command, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    write_data()
    started = json.loads(Path("command.json").read_text())
    then = json.loads(Path("run/results.json").read_text())["test"]
    now = json.loads(command("evaluate run").out)["test"]
    assert now.keys() >= then.keys()
    assert now["loss"]["by_step"] == pytest.approx(then["loss"]["by_step"], 1e-4)
    command(f"adapt run {started['support']} --out again.pt")
    for file in ("predictor.pt", "again.pt"):
        found = command(f"predict {file} {started['support']}").out
        assert_same_predictions(found, Path("predictions.csv").read_text())
    assert "run" in command("compare run").out.splitlines()[1]
    assert "at step 2" in command(f"{started['train']} resume=true trainer.steps=3").err
    assert json.loads(Path("run/results.json").read_text())["steps"] == 3


def test_a_released_omniglot_quick_run_resumes_with_its_own_settings(small_omniglot, command):
    typed = (
        f"train experiment=omniglot_quick data.root={small_omniglot} data.split=lake run_dir=run "
        "data.train_ways=5 trainer.val_tasks=2 trainer.test_tasks=2 trainer.check=skip"
    )
    command(
        f"{typed} {AS_RELEASED['experiment=omniglot_quick']} "
        "data.train_group_size=1 trainer.steps=1"
    )
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["data"]["train_group_size"], config["data"]["within_alphabet"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert "at step 1" in command(f"{typed} resume=true trainer.steps=2").err
    resumed = yaml.safe_load(Path("run/config.yaml").read_text())
    for section in ("data", "model", "algorithm", "optimizer", "execution"):
        assert resumed[section] == config[section]
    assert "optimizer._target_" in command(f"{typed} resume=true optimizer=muon", 1).err


@pytest.mark.parametrize("stored", sorted(HERE.parent.glob("stored/*/text_predictor.pt")))
def test_a_stored_text_predictor_answers_as_it_did(stored, command):
    pytest.importorskip("transformers")
    messages(range(3)).to_csv("texts.csv", index=False)
    found = command(f"predict {stored} texts.csv --novelty").out
    assert_same_predictions(found, stored.with_name("text_predictions.csv").read_text())
