"""Recipes that inherit, and keys that nothing reads."""

from functools import wraps
from pathlib import Path

import pytest
import yaml

import metalearn as ml

QUICK = "trainer.steps=1 trainer.val_tasks=2 trainer.test_tasks=2 execution=loop run_dir=a"


def write_recipe(name, **content):
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path(f"mine/experiment/{name}.yaml").write_text(
        f"# @package _global_\n{yaml.safe_dump(content)}"
    )


def test_the_inherited_keys_of_a_replaced_target_are_dropped_but_a_typo_is_not(command):
    network = {"_target_": "tests.cli.users_code.Network"}
    write_recipe("parent", model={"_target_": "metalearn.models.MLP", "hidden": [3]})
    write_recipe("child", defaults=["parent", "_self_"], model=network | {"width": 2})
    write_recipe("typo", defaults=["parent", "_self_"], model=network | {"widht": 2})
    assert "width" in command(f"train --config-dir mine experiment=typo {QUICK}", 1).err
    command(f"train --config-dir mine experiment=child {QUICK}")
    model = yaml.safe_load(Path("a/config.yaml").read_text())["model"]
    assert model["width"] == 2 and "hidden" not in model


@pytest.mark.parametrize(("algorithm", "warns"), [("maml", False), ("r2d2", True)])
def test_a_suggestion_that_nothing_reads_gets_a_warning(algorithm, warns, command):
    errors = command(f"train {QUICK} algorithm={algorithm} suggested.steps=2").err
    assert ("suggested.steps has no effect" in errors) == warns


def test_a_run_builds_its_model_and_its_algorithm_once(command, monkeypatch):
    built = []
    for cls in (ml.Algorithm, ml.models.MLP, ml.tasks.Sinusoids):

        def counted(self, *args, original=cls.__init__, **kwargs):
            built.append(type(self).__name__)
            original(self, *args, **kwargs)

        monkeypatch.setattr(cls, "__init__", wraps(cls.__init__)(counted))
    command(f"train {QUICK}")
    assert sorted(built) == ["MAML", "MLP", "Sinusoids"]
