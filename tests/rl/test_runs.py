import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metalearn as ml
from metalearn.storage.upgrading import upgraded
from tests.rl.environments import Corridor, Rail
from tests.support import assert_same

SMALL = """model.hidden=[8] trainer.meta_batch=3 trainer.val_tasks=2 trainer.test_tasks=3
    suggested.rollouts=4 suggested.eval_rollouts=4 trainer.validate_every=2 scheduler=constant"""
ALONE = "trainer.compare_finetune=false"
NAVIGATION = f"train experiment=navigation data.horizon=6 {SMALL}"
CORRIDOR = "train experiment=gymnasium data.make_env=tests.rl.environments.corridor"


def results(run):
    return json.loads(Path(run, "results.json").read_text())


@pytest.mark.parametrize(
    ("recipe", "algorithm"),
    [
        (NAVIGATION, "maml_trpo"),
        (NAVIGATION, "promp"),
        (f"{CORRIDOR} {SMALL}", "maml_vpg algorithm.estimator=score algorithm.e_maml=0.1"),
        (
            f"{CORRIDOR} {SMALL} data.horizon=3",
            "rl2 model.cell=lstm algorithm.epochs=2 algorithm.rollouts=2",
        ),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(recipe, algorithm, command):
    line = f"{recipe} {ALONE} algorithm={algorithm} trainer.check=error"
    command(f"{line} trainer.steps=4 run_dir=whole")
    command(f"{line} trainer.steps=2 run_dir=cut")
    command(f"{line} trainer.steps=4 run_dir=cut resume=true")
    assert_same(*(ml.load(run, "last").state_dict() for run in ("cut", "whole")), 0)
    assert results("cut")["test"] == results("whole")["test"]
    assert (
        json.loads(command("evaluate whole --trust-code").out)["test"] == results("whole")["test"]
    )


@pytest.mark.pictures
def test_a_run_reports_returns_and_compares_with_a_fine_tuned_policy(command):
    errors = command(f"{NAVIGATION} trainer.steps=2 run_dir=a").err
    assert "Warning" not in errors and "Against the best of the others" in errors
    found = results("a")
    assert list(found["val"]) == ["return"] and len(found["test"]["return"]["by_step"]) == 4
    assert found["comparison"]["meta_learned"]["mean"] == found["test"]["return"]["mean"]
    assert set(found["comparison"]["against"]) == {"no_adaptation", "untrained_start", "finetune"}
    ordinary = ml.load("a/finetune")
    assert (ordinary.steps, ordinary.eval_steps) == (0, 3)
    tags = EventAccumulator("a/tensorboard").Reload().Tags()
    wanted = {f"val/return_step_{step}" for step in range(4)}
    assert wanted | {"train/kl", "train/entropy", "train/return_step_0"} <= set(tags["scalars"])
    assert "val/paths" in tags["images"]
    assert len(ml.load("a").adapt_to_environment(ml.rl.Navigation(goal=(0.2, 0))).returns) == 4
    assert "return" in command("compare a").out
    assert "adapt_to_environment" in command("adapt a support.csv --out p.pt", 1).err


def test_no_environment_is_stepped_for_a_trace_or_a_check(command):
    line, counts = f"{CORRIDOR} {SMALL} {ALONE} trainer.steps=2 trainer.dtype=float64", []
    for run, options in enumerate(["execution=loop trainer.check=skip", "execution=batched"]):
        Corridor.steps_taken = 0
        command(f"{line} {options} run_dir={run}")
        counts.append(Corridor.steps_taken)
    assert counts[0] == counts[1] > 0


def test_a_run_opens_no_more_environments_than_an_outer_step_has_tasks(command):
    Rail.open_now = Rail.most_open = 0
    data = "data.make_env=tests.rl.environments.rail data.horizon=2"
    sizes = SMALL.replace("test_tasks=3", "test_tasks=8")
    command(f"train experiment=gymnasium {data} {sizes} {ALONE} trainer.steps=1 trainer.check=skip")
    assert (Rail.most_open, Rail.open_now) == (3, 0)


@pytest.mark.slow
def test_the_defaults_learn_to_explore_a_corridor(command):
    command(
        f"{CORRIDOR} {ALONE} trainer.steps=15 trainer.val_tasks=6 trainer.test_tasks=20 run_dir=a"
    )
    before, *_, after = results("a")["test"]["return"]["by_step"]
    assert before < -7 and after > -4.5  # the best is -3


def test_a_trainer_in_python_learns_a_bandit_and_loads_again(tmp_path):
    source = ml.rl.Bandit()
    trpo = ml.rl.MAMLTRPO(ml.models.Policy(1, 5, discrete=True, hidden=[8]), lr=2.0)
    options = {"steps": 3, "meta_batch": 8, "val_tasks": 4, "test_tasks": 40, "progress": False}
    optimizer = ml.rl.TrustRegion(trpo.parameters())
    result = ml.Trainer(trpo, source, optimizer, run_dir=tmp_path / "a", **options).fit()
    assert result.metrics["return"].mean > result.metrics["return"].by_step[0] + 0.03
    assert ml.evaluate(ml.load(tmp_path / "a"), source, count=40) == result


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("experiment=navigation algorithm=maml", "algorithm=maml_trpo"),
        ("algorithm=promp", "learns from environments"),
        ("experiment=bandit optimizer=adam", "optimizer=trust_region"),
        (
            "experiment=bandit algorithm=promp optimizer=trust_region",
            "only for algorithm=maml_trpo",
        ),
        ("experiment=bandit trainer.dtype=bfloat16", "bfloat16"),
        ("experiment=gymnasium", "data.make_env must be set"),
        ("experiment=navigation data.horizon=5 algorithm.lr=1e30 trainer.check=skip", "diverges"),
    ],
)
def test_a_wrong_combination_is_explained(line, message, command):
    errors = command(f"train {line} {ALONE} trainer.meta_batch=2 trainer.val_tasks=2", 1).err
    assert message in errors and "Traceback" not in errors


@pytest.mark.parametrize("algorithm", ["maml_trpo", "rl2 model.state_size=4"])
def test_the_check_command_passes(algorithm, command):
    line = NAVIGATION.replace("train", "check", 1)
    assert "Batched against" in command(f"{line} execution=batched algorithm={algorithm}").out


def test_a_run_of_format_2_keeps_its_way_of_playing():
    sections = {"data": "rl.Bandit", "model": "models.Policy", "algorithm": "rl.ProMP"}
    config = {name: {"_target_": f"metalearn.{path}"} for name, path in sections.items()}
    old = upgraded("config", config | {"format": 2}, "config.yaml")
    model, algorithm = ({**old[name]} for name in ("model", "algorithm"))
    del model["_target_"], algorithm["_target_"]
    promp = ml.rl.ProMP(ml.models.Policy(1, 5, **model), **algorithm)
    assert not (promp.centre_rewards or promp.prepare_environment or promp.model.compress_outliers)
