"""Recipes that inherit, keys that nothing reads, and the defaults of every algorithm."""

import json
import math
from functools import wraps
from pathlib import Path

import pytest
import yaml

import metalearn as ml
from metalearn.cli.composition import CONFIGS, for_hydra
from metalearn.cli.validation import compose_checked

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


def test_a_built_in_recipe_takes_a_model_that_lacks_its_keys():
    model = compose_checked(["experiment=photos", "model=conv4", "data.root=a"], None)["model"]
    assert model["_target_"] == "metalearn.models.Conv4" and "adapter" not in model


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


@pytest.mark.parametrize(
    ("typed", "norm"),
    [
        ("model=conv4", "support"),
        ("model._target_=tests.cli.users_code.Network", "support"),
        ("experiment=omniglot_20w5s", "transductive"),
        ("experiment=cifarfs_5w5s", "transductive"),
        ("experiment=omniglot_5w1s algorithm=protonet", "tracked"),
    ],
)
def test_only_the_papers_recipes_are_transductive(typed, norm):
    assert compose_checked(typed.split(), None)["model"]["norm"] == norm


@pytest.mark.parametrize(
    ("typed", "steps"),
    [
        ("algorithm=maml", 10),
        ("algorithm=metasgd", None),
        ("algorithm=metacurvature", None),
        ("algorithm.learn_rates=true", None),
        ("algorithm.learn_rates=true algorithm.eval_steps=3", 3),
    ],
)
def test_learnt_rates_are_tested_for_the_steps_that_they_were_learnt_for(typed, steps):
    config = compose_checked(list(map(for_hydra, typed.split())), None)
    assert config["algorithm"]["eval_steps"] == steps


ALGORITHMS = sorted(path.stem for path in CONFIGS.glob("algorithm/*.yaml"))
FOR_ENVIRONMENTS = {"maml_trpo", "maml_vpg", "promp", "rl2"}
FOR_VALUES = {*ALGORITHMS} - FOR_ENVIRONMENTS - {"protonet", "protomaml"}
#: How each generated source is chosen, and the algorithms that suit it.
SOURCES = {
    "experiment=sinusoid": FOR_VALUES,
    "experiment=oscillator": FOR_VALUES - {"alpaca", "r2d2"},  # no closed form fits an equation
    "experiment=bandit": FOR_ENVIRONMENTS,
    "experiment=navigation data.horizon=5": FOR_ENVIRONMENTS,
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("source", SOURCES)
def test_every_algorithm_works_on_the_sources_that_suit_it(source, algorithm, command):
    short = "trainer.steps=2 trainer.meta_batch=2 trainer.val_tasks=2 trainer.test_tasks=4"
    line = f"train {source} algorithm={algorithm} {short} trainer.compare_finetune=false run_dir=a"
    if algorithm not in SOURCES[source]:
        errors = command(line, 1).err
        assert "--traceback" not in errors and not Path("a").exists(), errors
        return
    command(line)
    assert math.isfinite(json.loads(Path("a/results.json").read_text())["test"]["loss"]["mean"])
    assert Path("a/checkpoints/best.pt").exists()
