import json
import math

import pytest
import yaml

QUICK = "trainer.steps=1 trainer.meta_batch=2 trainer.val_tasks=2 trainer.test_tasks=3"


def results(run):
    return json.loads((run / "results.json").read_text())


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.slow
def test_a_launcher_gives_the_result_of_a_plain_run(launcher, command, tmp_path):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    command(f"train {QUICK} seed=1 run_dir=plain")
    command(f"train -m {QUICK} seed=0,1 run_dir=sweep hydra/launcher={launcher}")
    found, expected = (
        results(tmp_path / run)["test"]["loss"]["mean"] for run in ("sweep/1", "plain")
    )
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_optuna_finds_the_best_validation_score_in_either_direction(direction, command, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = "hydra.sweeper.n_trials=5 hydra.sweeper.n_jobs=1 hydra.sweeper.sampler.seed=0"
    sweeper += f" hydra/sweeper=optuna hydra.sweeper.direction={direction}"
    space = "algorithm.lr=1e30,0.01,0.001 'optimizer.lr=tag(log,interval(1e-4,1e-2))'"
    assert "worst score" in command(f"train -m {QUICK} run_dir=sweep {sweeper} {space}").err
    best = min(
        (file.parent for file in tmp_path.glob("sweep/*/results.json")),
        key=lambda run: results(run)["val"]["loss"],
    )
    found = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert abs(found["best_value"]) == results(best)["val"]["loss"]


def test_compare_pools_seeds(command, tmp_path):
    command(f"train -m {QUICK} run_dir=sweep seed=0,1,2")
    command(f"train {QUICK} run_dir=other algorithm=r2d2")
    (tmp_path / "sweep/3/checkpoints").mkdir(parents=True)
    output = command("compare sweep other sweep/0")
    header, pooled, single = (line.split() for line in output.out.splitlines())
    losses = [results(tmp_path / f"sweep/{job}")["test"]["loss"]["mean"] for job in range(3)]
    mean = sum(losses) / 3
    ci95 = 4.30265 * math.sqrt(sum((loss - mean) ** 2 for loss in losses) / 2 / 3)
    assert header[:4] == ["run", "algorithm", "seeds", "loss"]
    assert pooled[4:7] == ["MAML", "0,1,2", f"{mean:.4f}"]
    assert float(pooled[8]) == pytest.approx(ci95, abs=1e-3)
    assert (single[1], single[-3]) == ("R2D2", "tasks")
    assert "sweep/3, which has not finished" in output.err
    assert "test set" not in output.out
    command(f"train {QUICK} run_dir=fewer data.shots=3")
    assert "test set" in command("compare sweep fewer").out
    assert "holds no run" in command("compare nowhere", 1).err
