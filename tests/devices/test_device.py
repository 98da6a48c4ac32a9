"""Everything on an accelerator gives what it gives on the CPU."""

import json
from pathlib import Path

import pandas
import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from metalearn.cli.building import build_trainer
from metalearn.cli.composition import for_hydra
from metalearn.cli.validation import compose_checked
from metalearn.core.trees import map_tensors
from tests.algorithms.test_contract import TINY
from tests.files import write_images
from tests.support import (
    assert_same,
    class_tasks,
    meta_gradient,
    small_convnet,
    supervised_algorithms,
)

pytestmark = pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
QUICK = "trainer.val_tasks=2 trainer.test_tasks=2 trainer.meta_batch=3"


def on_cpu(tree):
    return map_tensors(torch.Tensor.cpu, tree)


def trainer_of(line):
    trainer = build_trainer(compose_checked([for_hydra(word) for word in line.split()], None))
    trainer.progress = False
    return trainer


@pytest.mark.parametrize("name", supervised_algorithms())
def test_every_algorithm_agrees_with_the_cpu(name, device, tmp_path):
    trainer = trainer_of(f"{TINY} algorithm={name} trainer.device=cpu run_dir={tmp_path}")
    algorithm, tasks = (
        trainer.algorithm,
        trainer.tasks.sample("train", range(2)).to(dtype=torch.float64),
    )
    start = map_tensors(torch.clone, dict(algorithm.state_dict()))
    scores, expected = ml.evaluate(algorithm, tasks).per_task, meta_gradient(algorithm, tasks)
    for execution in ("loop", "batched"):
        algorithm.to(device).load_state_dict(start)
        assert_same(ml.evaluate(algorithm, tasks).per_task, scores)
        assert_same(on_cpu(meta_gradient(algorithm, tasks.to(device), execution)), expected)


@pytest.mark.parametrize("steps", [3, 33])
@pytest.mark.parametrize("execution", ["loop", "batched", "compiled"])
def test_recomputation_agrees_with_the_cpu(execution, steps, device):
    if execution == "compiled" and device != "cuda":
        pytest.skip("the stand-in has no compiler")
    model = small_convnet().insert(3, torch.nn.Dropout(0.2))
    maml, tasks = ml.MAML(model, loss=F.cross_entropy, steps=steps), class_tasks((1, 4, 4), count=2)
    expected = meta_gradient(maml, tasks)
    found = meta_gradient(maml.to(device), tasks.to(device), execution, recompute=True)
    assert_same(on_cpu(found), expected)


@pytest.mark.parametrize("steps", [3, 33])
def test_recomputation_repeats_draws_from_the_devices_generator(steps, device):
    def gradient(recompute):
        torch.manual_seed(0)
        start = {"w": torch.ones(8, dtype=torch.float64, device=device, requires_grad=True)}
        end = ml.inner.unroll(
            lambda w, step: (w["w"] * torch.rand_like(w["w"])).square().sum(),
            *(start, ml.inner.SGD(0.05), steps),
            recompute=recompute,
        )
        return on_cpu([ml.grad(end["w"].sum(), start["w"]), torch.rand(2, device=device)])

    assert_same(gradient(True), gradient(False))


@pytest.mark.parametrize(
    "recipe",
    [
        "model.dropout=0.2 model.norm=running algorithm.eval_steps=1 trainer.compare=true",
        "experiment=navigation data.horizon=4 model.hidden=[4] trainer.compare_finetune=false",
    ],
)
def test_a_run_resumes_exactly_and_ends_as_on_the_cpu(recipe, device, command):
    line = f"train {recipe} {QUICK} scheduler=constant trainer.dtype=float64"
    line += " trainer.validate_every=2 trainer.deterministic=true"
    for options in (
        "run_dir=whole trainer.steps=4",
        "run_dir=cut trainer.steps=2",
        "run_dir=cut trainer.steps=4 resume=true",
    ):
        assert "Warning" not in command(f"{line} trainer.device={device} {options}").err
    command(f"{line} trainer.device=cpu run_dir=cpu trainer.steps=4")
    whole, cut, cpu = (ml.load(run, "last").state_dict() for run in ("whole", "cut", "cpu"))
    assert_same(cut, whole, 0)
    assert_same(whole, cpu, 1e-6)


def test_a_step_that_is_not_finite_is_named_and_never_saved(device, tmp_path):
    class Spoilt(ml.tasks.Sinusoids):
        def sample(self, split, numbers, *, seed=0):
            tasks = super().sample(split, numbers, seed=seed)
            tasks.query_y[torch.tensor(numbers) == 7] = torch.nan
            return tasks

    maml = ml.MAML(ml.models.MLP(1, 1), loss=F.mse_loss).to(device)
    options = {
        "steps": 9,
        "meta_batch": 3,
        "val_tasks": 2,
        "checkpoint_every": 5,
        "progress": False,
    }
    trainer = ml.Trainer(
        maml, Spoilt(), torch.optim.Adam(maml.parameters()), run_dir=tmp_path, **options
    )
    with pytest.raises(ml.MetalearnError, match=r"Outer step 3 .*task 7"):
        trainer.fit()
    assert torch.load(tmp_path / "checkpoints/last.pt")["step"] == 0


def write_table(path):
    x = torch.randn(400)
    rows = {
        "shop": [f"s{n // 20}" for n in range(400)],
        "x": x,
        "y": x + torch.arange(400) // 20 % 3,
    }
    pandas.DataFrame(rows).to_csv(path, index=False)
    columns = "data.task_column=shop data.target_column=y data.shots=5 data.queries=5"
    return f"experiment=table data.root={path} {columns}"


@pytest.mark.parametrize("kind", ["sinusoid", "table"])
def test_a_steady_step_uploads_each_field_once_and_never_waits(kind, counts, device, tmp_path):
    class Count(ml.Callback):
        def on_step(self, trainer, step, metrics):
            seen[step] = counts()

    recipe = write_table(tmp_path / "a.csv") if kind == "table" else "model.norm=running"
    options = "execution=batched trainer.steps=8 trainer.compare=false trainer.final_fit=false"
    options += " trainer.meta_batch=16"
    trainer = trainer_of(
        f"{recipe} {QUICK} {options} trainer.device={device} run_dir={tmp_path / 'a'}"
    )
    trainer.callbacks, seen = [Count()], {}
    trainer.fit()
    assert seen[7]["syncs"] == seen[5]["syncs"]
    assert 0 < seen[7]["uploads"] - seen[6]["uploads"] <= 7  # four fields, the key and two extras


@pytest.mark.parametrize("kind", ["table", "images"])
def test_predictors_answer_as_on_the_cpu(kind, device, command, tmp_path):
    if kind == "table":
        recipe, support, flags = write_table("a.csv"), "a.csv", "--interval 0.9"
    else:
        write_images(tmp_path / "old", range(15), count=4)
        write_images(tmp_path / "new", "ab", count=3)
        recipe, support, flags = "experiment=images data.root=old data.size=16", "new", "--novelty"
    options = "trainer.test_tasks=5 trainer.steps=1 trainer.compare=false trainer.device=cpu"
    command(f"train {recipe} {QUICK} {options} run_dir=a")
    results = []
    for name in ("cpu", device):
        command(f"adapt a {support} --out {name}.pt --device {name}")
        command(f"predict {name}.pt {support} {flags} --out {name}.csv --device {name}")
        scores = json.loads(command(f"score {name}.pt {support} --device {name}").out)
        numbers = pandas.read_csv(Path(f"{name}.csv")).select_dtypes("float")
        results.append(
            [torch.tensor(numbers.to_numpy()), scores.get("mse", scores.get("accuracy"))]
        )
    assert_same(*results, 5e-3)
