import json
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from metalearn.cli.composition import CONFIGS
from tests.files import sales, write_images

QUICK = "trainer.steps=2 trainer.meta_batch=2 trainer.val_tasks=2 trainer.test_tasks=3"


def read(path):
    return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text())


@pytest.mark.pictures
def test_a_run_leaves_its_files_and_plain_progress(command, tmp_path):
    output = command(f"train {QUICK}")
    (run,) = tmp_path.glob("runs/sinusoid/*")
    assert (output.out, "\r" in output.err, output.err.count("Execution: ")) == ("", False, 1)
    assert "tasks/s, 00:00 left" in output.err
    results = read(run / "results.json")
    assert (results["steps"], results["execution"], results["test"]["tasks"]) == (2, "loop", 3)
    assert len(results["test"]["loss"]["by_step"]) == 11
    for name in ("last", "best"):
        stored = torch.load(run / "checkpoints" / f"{name}.pt", weights_only=True)
        assert (stored["format"], stored["step"], stored["algorithm"]) == (3, 2, {})
        assert stored["weights"]["head.weight"].shape == (1, 40)
    names = "config.yaml", "split.json", "results.json"
    assert [read(run / name)["format"] for name in names] == [3, 3, 1]
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert set(tags["images"]) == {"val/fit", "val/by_inner_step"}
    assert set(tags["scalars"]) >= {
        *("train/loss", "train/gradient_norm", "train/tasks_per_second", "val/loss"),
        *("val/loss_before", "learning_rate/outer", "learning_rate/inner", "test/loss"),
    }


def test_bfloat16_trains_with_autocast_and_float32_weights(command, tmp_path):
    losses = []
    for dtype in ("float32", "bfloat16"):
        options = f"trainer.dtype={dtype} execution=batched execution.recompute=true"
        command(f"train {QUICK} run_dir={dtype} {options}")
        losses.append(read(tmp_path / dtype / "results.json")["test"]["loss"]["mean"])
    assert 0 < abs(losses[1] / losses[0] - 1) < 0.05
    weights = torch.load(tmp_path / "bfloat16/checkpoints/last.pt")["weights"]
    assert weights["head.weight"].dtype == torch.float32


def test_a_terminal_gets_a_bar(command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\r100%|" in command(f"train {QUICK}").err


def test_a_run_is_resumed_but_never_overwritten(command, tmp_path):
    run = tmp_path / "é (1)"
    command(f"train {QUICK} 'run_dir={run}' algorithm.steps=2 resume=true")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "resume=true" in command(f"train {QUICK} 'run_dir={run}'", 1).err
    resume = f"train 'run_dir={run}' resume=true"
    assert "data.shots was 10 and is now 3" in command(f"{resume} data.shots=3", 1).err
    assert "Ask for 2 or more" in command(f"{resume} trainer.steps=1", 1).err
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    first = read(run / "results.json")
    command(resume)
    assert read(run / "results.json") == first
    command(f"{resume} trainer.steps=3")
    assert (
        read(run / "results.json")["steps"],
        read(run / "config.yaml")["algorithm"]["steps"],
    ) == (3, 2)


def test_resuming_keeps_the_runs_settings_and_stretches_its_schedule(command, tmp_path):
    command(f"train {QUICK} run_dir=a optimizer.lr=0.05 scheduler=cosine")
    output = command("train run_dir=a resume=true trainer.steps=4 execution=loop")
    config = read(tmp_path / "a/config.yaml")
    assert (config["optimizer"]["lr"], config["scheduler"]["T_max"]) == (0.05, 4)
    assert "trainer.steps was 2 and is now 4" in output.err
    assert "never updated" in command("evaluate a model.norm=running", 1).err


def test_evaluate_and_init_from_use_the_best_weights(command, tmp_path):
    command(f"train {QUICK} run_dir=a")
    expected = read(tmp_path / "a/results.json")["test"]
    assert json.loads(command("evaluate a").out)["test"] == expected
    other = json.loads(command("evaluate a data.shots=3 algorithm.eval_steps=1").out)["test"][
        "loss"
    ]
    assert other["by_step"][0] == pytest.approx(expected["loss"]["by_step"][0])
    assert other["by_step"][1:] != expected["loss"]["by_step"][1:2]
    command(f"train {QUICK} run_dir=b init_from=a trainer.steps=0 seed=5")
    assert read(tmp_path / "b/results.json")["test"] == expected
    assert "does not fit" in command(f"train {QUICK} init_from=a model.hidden=[3]", 1).err
    assert "no config.yaml" in command("evaluate nowhere", 1).err


def test_a_sweep_is_checked_whole_and_gets_a_folder_for_each_job(command, tmp_path):
    assert "algorithm.lr" in command(f"train -m {QUICK} algorithm.lr=0.1,-1", 1).err
    assert not list(tmp_path.iterdir())
    command(f"train --multirun {QUICK} run_dir=sweep optimizer=sgd,adamw scheduler=cosine")
    targets = [
        read(tmp_path / f"sweep/{job}/config.yaml")["optimizer"]["_target_"] for job in (0, 1)
    ]
    assert targets == ["torch.optim.SGD", "torch.optim.AdamW"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.step=3", "Did you mean 'trainer.steps'?"),
        ("+trainer.step=3", "Did you mean 'trainer.steps'?"),
        ("trianer.steps=3", "Did you mean 'trainer.steps'?"),
        ("experimnt=sinusoid", "Did you mean 'experiment'?"),
        ("experiment=omniglot_5w1", "Did you mean 'omniglot_5w1s'?"),
        ("execution=compile", "Did you mean 'compiled'?"),
        ("optimizer.weight_decy=0.1", "Did you mean 'optimizer.weight_decay'?"),
        ("optimizer._target_=torch.optim.Adamm", "Did you mean 'Adam'?"),
        ("model.norm=suport", "Did you mean 'support'?"),
        ("experiment=omniglot_fc data.download=false data.split=vinyal", "Did you mean 'vinyals'?"),
        ("experiment=omniglot_fc data.download=false data.root=none", "Put images_background.zip"),
        ("trainer.meta_batch=0", "trainer.meta_batch must be a whole number of 1 or more"),
        ("algorithm.lr=fast", "algorithm.lr must be a finite number"),
        ("data.shots=0", "data.shots must be"),
        ("optimizer.lr=-1", "optimizer.lr=-1"),
        ("trainer.device=gpu", "Choose 'auto', 'cpu' or 'cuda'"),
        ("model=conv4", "Use an MLP"),
        ("experiment=bandit algorithm=rl2 optimizer=trust_region", "only for algorithm=maml_trpo"),
        ("resume=true", "Add run_dir"),
        ("trainer.shots=3", "Did you mean 'data.shots'?"),
        ("suggested.step=2", "Did you mean 'suggested.steps'?"),
        ("pruning.start=2", "no pruning is chosen"),
        ("scheduler.gamma=0.5", "no scheduler is chosen"),
        ("trainer.callbacks=[nowhere.Log]", "trainer.callbacks._target_: cannot import"),
        ("trainer.compare_finetune=2", "trainer.compare_finetune must be true or false"),
        ("trainer.clip_norm=0", "trainer.clip_norm must be a finite number above 0"),
        ("seed=1,2", "--multirun"),
        ("data._target_=tests.cli.users_code.broken", "users_code.py, line"),
    ],
)
def test_a_mistake_is_refused_before_any_work(command, tmp_path, overrides, message):
    error = command(f"train {overrides}", 1).err
    assert message in error
    assert len(error.splitlines()) <= 5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("# @package _global_\ntrainer:\n  meta_bach: 4", "Did you mean 'trainer.meta_batch'?"),
        ("# @package _global_\nalgoritm:\n  lr: 4", "Did you mean 'algorithm.lr'"),
        ("# @package _global_\nmodel: conv4", "override /model"),
        ("trainer:\n  steps: 4", "# @package _global_"),
        ("defaults:\n  - override /model: fc", "# @package _global_"),
        ("# @package _global_\ntrainer: [", "mine.yaml"),
    ],
)
def test_a_mistake_in_a_recipe_is_refused(command, tmp_path, recipe, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(recipe)
    assert message in command("train --config-dir . experiment=mine", 1).err


def test_forecast_checks_its_output_before_it_opens_the_run(command, tmp_path):
    (tmp_path / "mine.csv").write_text("shop,week,amount\n")
    assert "left alone" in command("forecast nowhere none.csv --out mine.csv", 1).err


def test_a_traceback_comes_when_asked_for(command):
    with pytest.raises(KeyError, match="my own mistake"):
        command("train data._target_=tests.cli.users_code.broken --traceback")


def test_targets_may_be_the_users_own(command, tmp_path):
    command(
        f"train {QUICK} run_dir=a model._target_=tests.cli.users_code.Network model.width=6 "
        "data._target_=tests.cli.users_code.lines data.train_shots=4 trainer.dtype=float64 "
        "optimizer._target_=torch.optim.Rprop algorithm.loss=torch.nn.L1Loss"
    )
    weight = torch.load(tmp_path / "a/checkpoints/last.pt")["weights"]["0.weight"]
    assert (weight.shape, weight.dtype) == ((6, 1), torch.float64)
    found = json.loads(command("evaluate a --trust-code").out)
    assert found["test"] == read(tmp_path / "a/results.json")["test"]


@pytest.mark.pictures
def test_a_stored_split_guards_later_evaluations(command, tmp_path, small_omniglot):
    command(
        f"train {QUICK} run_dir=a experiment=omniglot_fc data.split=lake data.root={small_omniglot}"
    )
    assert (
        "val/episode" in EventAccumulator(str(tmp_path / "a/tensorboard")).Reload().Tags()["images"]
    )
    assert "may have been trained on" in command("evaluate a data.split_seed=1", 1).err
    assert "for 5 classes, but there are 6" in command("evaluate a data.ways=6", 1).err


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(
            path.stem,
            marks=[pytest.mark.slow] * (path.stem not in ("omniglot_5w1s", "omniglot_quick")),
        )
        for path in sorted(CONFIGS.glob("experiment/omni*"))
    ],
)
def test_each_omniglot_recipe_is_well_above_chance(real_omniglot, command, tmp_path, recipe):
    small = "model.channels=16" * ("fc" not in recipe) + " trainer.meta_batch=2"
    small += " suggested.steps=1 suggested.eval_steps=3 suggested.lr=2" * ("20w" in recipe)
    command(
        f"train experiment={recipe} {small} run_dir=a data.root={real_omniglot} execution=loop "
        "trainer.steps=20 trainer.val_tasks=2 trainer.test_tasks=60 trainer.check=skip"
    )
    accuracy = read(tmp_path / "a/results.json")["test"]["accuracy"]
    assert accuracy["mean"] - accuracy["ci95"] > 1.25 / (20 if "20w" in recipe else 5)


def test_omniglot_is_learnt_from_chance(real_omniglot, command, tmp_path):
    command(
        f"train experiment=omniglot_fc data.root={real_omniglot} run_dir=a execution=batched "
        "trainer.steps=150 trainer.val_tasks=20 trainer.test_tasks=300"
    )
    before, after = read(tmp_path / "a/results.json")["test"]["accuracy"]["by_step"]
    assert before == pytest.approx(0.2, abs=0.04)
    assert after > 0.55


def test_a_run_is_not_tested_on_its_own_training_classes_as_other_data(command, tmp_path):
    write_images(tmp_path / "own", range(9))
    write_images(tmp_path / "other", range(9), count=8)  # half of these are copies
    images = "experiment=images data.root=own data.size=16 model.channels=2 trainer.compare=false"
    command(f"train {QUICK} {images} trainer.check=skip execution=loop run_dir=a")
    assert "the run's own data" in command("evaluate a data=images data.root=own", 1).err
    found = command("evaluate a data=images data.root=other")
    trained = read(tmp_path / "a/split.json")["classes"]["train"]
    assert json.loads(found.out)["class_names_seen_in_training"] == sorted(trained)
    assert "copies of a training example" in found.err
    assert all(f"'{name}': 4" in found.err for name in trained)


def test_check_exits_with_0_or_1(command, tmp_path):
    assert "No fault found" in command("check experiment=oscillator execution=loop").out
    faulty = "check execution=batched algorithm.loss=tests.cli.users_code.detached_loss"
    assert "users_code.py, line" in command(faulty, 1).out
    assert not list(tmp_path.iterdir())


def test_pruning_and_loss_weights_are_scheduled_logged_and_resumed(command, tmp_path):
    recipe = f"train experiment=oscillator {QUICK} execution=loop algorithm.steps=1 "
    recipe += "scheduler=constant trainer.log_every=1 trainer.validate_every=1 "
    recipe += "pruning=magnitude pruning.start=1 pruning.end=2 pruning.rounds=2 pruning.rewind=true"
    command(f"{recipe} run_dir=whole trainer.steps=4")
    command(f"{recipe} run_dir=parts")
    command(f"{recipe} run_dir=parts trainer.steps=4 resume=true")
    whole, parts = (
        torch.load(tmp_path / run / "checkpoints/last.pt") for run in ("whole", "parts")
    )
    for key in ("weights", "masks", "controls"):
        torch.testing.assert_close(parts[key], whole[key], rtol=0, atol=0)
    best = torch.load(tmp_path / "parts/checkpoints/best.pt")["weights"]
    assert sum(int((value == 0).sum()) for value in best.values()) == (40 + 1600 + 40) / 2
    events = EventAccumulator(str(tmp_path / "parts/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("pruning/sparsity")] == [0.4375, 0.5, 0.5, 0.5]
    assert len({event.value for event in events.Scalars("loss_weight/equation")}) == 4
    test = read(tmp_path / "parts/results.json")["test"]
    unweighted = sum(loss["mean"] for loss in test["named_losses"].values())
    assert test["loss"]["mean"] == pytest.approx(unweighted)
    assert json.loads(command("evaluate parts").out)["test"] == test


def test_a_rewind_returns_to_the_weights_of_init_from(command, tmp_path):
    command(f"train {QUICK} run_dir=a")
    command(
        f"train {QUICK} run_dir=b init_from=a pruning=magnitude pruning.start=2 pruning.rewind=true"
    )
    start, end = (torch.load(tmp_path / run / "checkpoints/best.pt") for run in "ab")
    for name, kept in end["masks"].items():
        assert torch.equal(end["weights"][name], start["weights"][name] * kept)
    assert len(end["masks"]) == 3


def test_a_short_resume_takes_the_runs_own_keys(command, tmp_path):
    sales().rename(columns={"price": "größe (m)"}).to_csv("Bob's sales.csv", index=False)
    table = "experiment=table data.task_column=shop data.target_column=amount run_dir=run"
    names = """ "data.root=Bob's sales.csv" 'data.features=[größe (m), week]' """
    command(f"train {QUICK} {table} {names} trainer.compare=false")
    (tmp_path / "Bob's sales.csv").rename("moved.csv")
    command("train run_dir=run resume=true data.root=moved.csv trainer.steps=3")
    assert read(tmp_path / "run/results.json")["steps"] == 3


def test_a_command_with_a_suggestion_can_be_repeated(command, tmp_path):
    for _ in range(2):
        command(f"train {QUICK} suggested.lr=0.02 run_dir=run resume=true")
    assert read(tmp_path / "run/config.yaml")["algorithm"]["lr"] == 0.02


def test_cavia_starts_from_a_plain_run(command):
    command(f"train {QUICK} run_dir=a")
    command(f"train {QUICK} algorithm=cavia init_from=a run_dir=b trainer.steps=0")
    plain, wrapped = (torch.load(f"{run}/checkpoints/best.pt")["weights"] for run in "ab")
    assert all(torch.equal(wrapped[f"network.{name}"], plain[name]) for name in plain)


def test_held_out_tasks_that_diverge_are_named(command):
    output = command(f"train {QUICK} algorithm.lr=10 algorithm.eval_steps=30", 1)
    assert "not finite in 2 of the validation tasks, first in task 0 after inner step" in output.err


def test_run_dir_may_name_other_keys(command, tmp_path):
    command(f"train {QUICK} seed=3 run_dir=seed${{seed}}")
    assert read(tmp_path / "seed3/config.yaml")["run_dir"] == "seed3"


def test_runs_that_start_in_the_same_second_get_their_own_folders(command, tmp_path, monkeypatch):
    monkeypatch.setattr("metalearn.cli.jobs.time", SimpleNamespace(strftime=lambda _: "noon"))
    command(f"train {QUICK}")
    command(f"train {QUICK}")
    assert len(list(tmp_path.glob("runs/sinusoid/noon*/results.json"))) == 2
