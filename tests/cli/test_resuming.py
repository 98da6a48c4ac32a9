"""A stored run keeps its configuration, and imports only code that the user vouches for."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from metalearn.cli.composition import CONFIGS, folder_override, typed_values, with_values
from metalearn.cli.resuming import own_code_in
from tests.cli.test_recipes import write_recipe
from tests.files import sales

QUICK = "trainer.steps=2 trainer.meta_batch=2 trainer.val_tasks=2 trainer.test_tasks=3"
QUICK += " trainer.check=skip execution=loop run_dir=run"
THEIR_CODE = """
import torch, metalearn as ml
Net, Optimizer, Callback = ml.models.MLP, torch.optim.SGD, ml.Callback
loss, Tasks, Rule = torch.nn.functional.l1_loss, ml.tasks.Sinusoids, ml.inner.SGD
"""


def stored():
    return yaml.safe_load(Path("run/config.yaml").read_text())


def test_a_run_of_format_1_resumes_with_the_command_that_started_it(command):
    shutil.copytree(Path(__file__).parents[1] / "stored/format1/run", "run")
    typed = f"train {QUICK} algorithm=metasgd model.hidden=[3] pruning=magnitude resume=true"
    assert "algorithm._target_ was" in command(f"{typed} algorithm=anil", 1).err
    for steps in (3, 4):
        assert f"at step {steps - 1}" in command(f"{typed} trainer.steps={steps}").err
    assert stored()["algorithm"]["eval_steps"] == 10 and "skip" not in stored()["model"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_run_on_a_windows_table_resumes_and_keeps_its_encoding(version, command):
    shutil.copytree(Path(__file__).parents[1] / f"stored/format{version}/table_cavia/run", "run")
    sales().to_csv("sales.csv", index=False, encoding="cp1252")
    resume = "train run_dir=run resume=true data.root=sales.csv trainer.steps=3"
    assert "data.encoding was None" in command(f"{resume} data.encoding=cp1252", 1).err
    assert "at step 2" in command(resume).err


def test_only_a_group_that_is_typed_with_another_option_is_a_change(command):
    command(f"train {QUICK} algorithm=maml algorithm.first_order=true optimizer.lr=0.05")
    resume = "train run_dir=run resume=true"
    command(f"{resume} experiment=sinusoid algorithm=maml scheduler=cosine trainer.steps=3")
    config = stored()
    assert config["algorithm"]["first_order"] and config["optimizer"]["lr"] == 0.05
    assert config["scheduler"]["T_max"] == 3
    assert "algorithm._target_ was" in command(f"{resume} algorithm=anil", 1).err
    assert "data.shots was 10" in command(f"{resume} experiment=sinusoid_maml", 1).err
    assert "algorithm.steps was 1" in command(f"{resume} suggested.steps=2", 1).err


def test_only_what_is_edited_in_the_users_recipe_is_a_change(command):
    def resume(status=0, **recipe):
        write_recipe("own", **{"optimizer": {"lr": 0.1}} | recipe)
        return command(f"train --config-dir mine experiment=own {QUICK} resume=true", status).err

    write_recipe("own", optimizer={"lr": 0.1}, suggested={"lr": 0.02})
    command(f"train --config-dir mine experiment=own {QUICK} optimizer.lr=0.05")
    assert "Changed" not in resume(suggested={"lr": 0.02})
    assert "algorithm.lr was 0.02 and is now 0.03." in resume(suggested={"lr": 0.03})
    assert "algorithm.lr was 0.03 and is now 0.01." in resume()
    assert stored()["optimizer"]["lr"] == 0.05
    assert "data.shots was 10" in resume(1, data={"shots": 3})
    assert "algorithm._target_ was" in resume(1, defaults=[{"override /algorithm": "anil"}])


def test_an_escaped_interpolation_stays_text(command, monkeypatch):
    monkeypatch.setenv("UNIT", "dollars")
    sales().rename(columns={"amount": "in ${oc.env:UNIT}"}).to_csv("sales.csv", index=False)
    table = "experiment=table data.root=sales.csv data.task_column=shop trainer.compare=false"
    column = shlex.quote(r"data.target_column='in \${oc.env:UNIT}'")
    command(f"train {table} {column} {QUICK}")
    for line in ("evaluate run", "train run_dir=run", f"train {table} {column} {QUICK}"):
        command(line.replace("train ", "train resume=true ", 1))
    assert stored()["data"]["target_column"] == "in ${oc.env:UNIT}"


@pytest.mark.parametrize("text", ["${seed}", r"\${a}", r"a\\${b} c\d", "${", "a,b", "it's ${a},b"])
def test_stored_text_and_a_printed_folder_are_read_back_unchanged(text):
    assert with_values({"key": [text]}, {}) == {"key": [text]}
    assert with_values({}, typed_values([folder_override(Path(text))])) == {"run_dir": text}


@pytest.mark.parametrize(
    "key",
    [
        "model._target_=theirs.Net",
        "data._target_=theirs.Tasks",
        "algorithm.loss=theirs.loss",
        "algorithm.rule=theirs.Rule",
        "optimizer._target_=theirs.Optimizer",
        "trainer.callbacks=[theirs.Callback]",
        "trainer.test_on.other._target_=theirs.Tasks",
    ],
)
def test_code_that_only_the_run_names_is_imported_only_with_trust(key, command, monkeypatch):
    Path("theirs.py").write_text(THEIR_CODE)
    monkeypatch.syspath_prepend(".")

    def imports(line, status=0):
        errors = command(line, status).err
        assert not status or "trust" in errors
        return sys.modules.pop("theirs", None) is not None

    assert imports(f"train {QUICK} {key} trust_code=true")
    Path("run/config.yaml").write_text(yaml.safe_dump(stored() | {"trust_code": True}))
    assert not imports("train run_dir=run resume=true", 1)
    assert not imports("evaluate run", int(not key.startswith("trainer.")))
    command(f"evaluate run {key}")
    assert json.loads(command("evaluate run --trust-code").out)["test"]["tasks"] == 3
    assert imports("train run_dir=run resume=true trust_code=true")
    assert imports(f"train run_dir=run resume=true {key}")


def test_an_environments_function_needs_trust_wherever_it_is_named():
    source = {"_target_": "metalearn.rl.GymnasiumTasks"}
    config = {"data": source | {"make_env": "a.make"}, "x": [source | {"_args_": ["b.make"]}]}
    assert own_code_in(config) == ["a.make", "b.make"]


def test_no_built_in_file_names_code_that_needs_trust():
    for path in CONFIGS.glob("*/*.yaml"):
        content = yaml.safe_load(path.read_text().replace("???", "null"))
        assert not own_code_in({path.parent.name: content} | content), path
