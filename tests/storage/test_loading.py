"""``ml.load``, and the commands on runs that were made in Python."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.cli.users_code import Network
from tests.files import sales
from tests.support import assert_same

QUICK = "trainer.steps=2 trainer.val_tasks=2 trainer.test_tasks=3 execution=loop"


def fit(algorithm, folder, tasks=None, **options):
    settings = {"steps": 3, "meta_batch": 2, "val_tasks": 2, "test_tasks": 3, "execution": "loop"}
    optimizer = torch.optim.Adam(algorithm.parameters(), 0.01)
    tasks = tasks or ml.tasks.Sinusoids()
    return ml.Trainer(algorithm, tasks, optimizer, run_dir=folder, **settings | options).fit()


def assert_same_algorithm(found, expected):
    assert type(found) is type(expected)
    assert_same(found.state_dict(), expected.state_dict(), 0)
    scores = [ml.evaluate(each, ml.tasks.Sinusoids(), count=2) for each in (found, expected)]
    assert_same(*(each.per_task for each in scores), 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: ml.MetaSGD(model, loss=F.mse_loss, steps=2, freeze=["body.1.*"]),
        lambda model: ml.MAMLPlusPlus(model, loss=torch.nn.L1Loss(), steps=2),
        lambda model: ml.CAVIA(model, loss=F.mse_loss, context_size=3),
        lambda model: ml.R2D2(model.double(), loss=F.mse_loss),
    ],
)
def test_a_run_made_in_python_loads_with_all_its_learnt_state(make, tmp_path):
    fit(algorithm := make(ml.models.MLP(1, 1)), tmp_path)
    assert_same_algorithm(ml.load(tmp_path), algorithm)


@pytest.mark.parametrize("which", ["best", "last"])
def test_a_run_of_the_command_loads(which, command):
    command(
        f"train {QUICK} algorithm=metasgd pruning=magnitude pruning.start=1 pruning.end=1 run_dir=a"
    )
    algorithm, stored = ml.load("a", checkpoint=which), torch.load(f"a/checkpoints/{which}.pt")
    assert_same(dict(algorithm.model.state_dict()), stored["weights"], 0)
    tested = json.loads(Path("a/results.json").read_text())["test"]["loss"]["by_step"]
    tasks = ml.tasks.Sinusoids()
    assert ml.evaluate(algorithm, tasks, count=3).loss.by_step == pytest.approx(tested)


def test_a_missing_checkpoint_is_named_unless_the_last_can_stand_in_for_the_best(tmp_path, caplog):
    fit(ml.MAML(ml.models.MLP(1, 1), loss=F.mse_loss), tmp_path)
    with pytest.raises(ml.InputError, match=r"final\.pt is missing.*final_fit=True"):
        ml.load(tmp_path, "final")
    (tmp_path / "checkpoints/best.pt").unlink()
    assert_same_algorithm(ml.load(tmp_path), ml.load(tmp_path, "last"))
    assert "so last.pt is used" in caplog.text


def test_a_users_own_class_needs_trust(tmp_path):
    fit(algorithm := ml.MAML(Network(), loss=F.mse_loss), tmp_path)
    with pytest.raises(ml.MetalearnError, match=r"users_code\.Network.*trust"):
        ml.load(tmp_path)
    assert_same_algorithm(ml.load(tmp_path, trust_code=True), algorithm)


def test_what_a_run_cannot_describe_is_asked_for(tmp_path):
    def make():
        return ml.MAML(ml.models.MLP(1, 1), loss=lambda p, y: (p - y).abs().mean())

    fit(algorithm := make(), tmp_path)
    with pytest.raises(ml.MetalearnError, match=r"lambda.*algorithm=\.\.\."):
        ml.load(tmp_path, trust_code=True)
    assert_same_algorithm(ml.load(tmp_path, algorithm=make()), algorithm)


def test_a_model_that_is_rebuilt_differently_is_refused(tmp_path):
    fit(algorithm := ml.MAML(Network(width=6), loss=F.mse_loss), tmp_path)
    with pytest.raises(ml.MetalearnError, match="model="):
        ml.load(tmp_path, trust_code=True)
    assert_same_algorithm(ml.load(tmp_path, model=Network(width=6)), algorithm)


def test_the_commands_work_on_a_run_made_in_python(command):
    sales().to_csv("sales.csv", index=False)
    sales()[:6].to_csv("shop.csv", index=False)
    tasks = ml.tasks.Table("sales.csv", task_column="shop", target_column="amount")
    width = tasks.task("train", 0).support_x.shape[1]
    model = torch.nn.Sequential(torch.nn.Linear(width, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    fit(algorithm := ml.MetaSGD(model, loss=F.mse_loss), "python", tasks)
    expected = ml.Predictor.from_algorithm(algorithm, tasks, "shop.csv").predict("shop.csv").values
    assert_same(ml.Predictor.from_run("python", "shop.csv").predict("shop.csv").values, expected)
    command("adapt python shop.csv --out p.pt")
    found = [float(value) for value in command("predict p.pt shop.csv").out.split()[1:]]
    assert found == pytest.approx(expected.flatten().tolist(), 1e-4)


def test_compare_names_runs_of_both_kinds_and_shows_only_what_tells_them_apart(command):
    command(f"train {QUICK} run_dir=runs/typed")
    for name, lr in (("slow", 0.001), ("fast", 0.02)):
        fit(ml.MAML(ml.models.MLP(1, 1), loss=F.mse_loss, lr=lr), f"runs/{name}")
    header, *rows = command("compare runs").out.splitlines()
    assert [Path(row.split()[0]).name for row in rows] == ["fast", "slow", "typed"]
    assert "algorithm.lr" in header and len(header.split()) < 15


def test_compare_neither_pools_nor_hides_two_scripts_that_record_the_same(command):
    for name, loss in (("absolute", F.l1_loss), ("squared", F.mse_loss)):
        fit(ml.MAML(ml.models.MLP(1, 1), loss=lambda p, y, loss=loss: loss(p, y)), f"runs/{name}")
    rows = command("compare runs").out.splitlines()[1:]
    assert [Path(row.split()[0]).name for row in rows] == ["absolute", "squared"]
    assert "made by Trainer" in command("evaluate runs/squared", 1).err


def test_evaluate_writes_the_scores_of_each_task(command):
    command(f"train {QUICK} algorithm.eval_steps=2 run_dir=a")
    for _ in range(2):  # the command's own earlier output may be replaced
        test = json.loads(command("evaluate a --per-task tasks.csv").out)["test"]
    rows = list(csv.DictReader(Path("tasks.csv").read_text().splitlines()))
    assert [row["task"] for row in rows] == ["0", "1", "2"]
    means = [sum(float(row[f"loss_step_{step}"]) for row in rows) / 3 for step in range(3)]
    assert means == pytest.approx(test["loss"]["by_step"], 1e-5)
    command("evaluate a --per-task a/results.json", 1)


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "results.json",
        "tensorboard/events.out.tfevents.1",
        "checkpoints/best.pt",
        "checkpoints/last.pt",
    ],
)
@pytest.mark.parametrize("resume", ["true", "false"])
def test_a_folder_that_is_not_a_run_is_left_alone(name, resume, command):
    (file := Path("mine", name)).parent.mkdir(parents=True)
    file.write_text('{"mine": 1}')
    command(f"train {QUICK} run_dir=mine resume={resume}", 1)
    found = [path for path in Path("mine").rglob("*") if path.is_file() and path.name != ".lock"]
    assert found == [file] and file.read_text() == '{"mine": 1}'


def damage(path):
    """Change one digit of a text, or one byte of a checkpoint."""
    content = bytearray(path.read_bytes())
    if path.suffix == ".pt":
        content[content.index(b"head.weight")] ^= 1
    else:
        content[max(content.rfind(digit) for digit in b"0123456789")] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["config.yaml", "split.json", "inputs.json", "results.json"])
def test_one_changed_digit_in_a_runs_file_is_noticed(name, command):
    command(f"train {QUICK} run_dir=a")
    damage(Path("a", name))
    assert f"{name} is damaged" in command("evaluate a", 1).err


def test_damaged_files_are_computed_again_where_that_is_possible(command):
    sales().to_csv("sales.csv", index=False)
    table = "experiment=table data.root=sales.csv data.task_column=shop data.target_column=amount"
    command(f"train {table} {QUICK} trainer.compare=false trainer.check=skip run_dir=a")
    final, texts = ml.load("a", "final"), [Path("a/inputs.json"), Path("a/intervals.json")]
    sound = [path.read_text() for path in texts]
    for path in (*texts, Path("a/results.json"), *Path("a/checkpoints").glob("[bf]*.pt")):
        damage(path)
    command("train run_dir=a resume=true")
    assert [path.read_text() for path in texts] == sound
    assert_same(ml.load("a", "final").state_dict(), final.state_dict(), 0)


@pytest.mark.parametrize("name", ["inputs.json", "description.json"])
def test_resuming_in_python_writes_a_damaged_description_again(name, tmp_path):
    def trainer():
        maml = ml.MAML(ml.models.MLP(1, 1), loss=F.mse_loss)
        optimizer, short = torch.optim.Adam(maml.parameters()), {"val_tasks": 2, "test_tasks": 2}
        return ml.Trainer(maml, ml.tasks.Sinusoids(), optimizer, run_dir=tmp_path, steps=1, **short)

    trainer().fit()
    sound = (tmp_path / name).read_text()
    damage(tmp_path / name)
    trainer().fit(resume=True)
    assert (tmp_path / name).read_text() == sound


def test_a_loaded_algorithm_trains_on_in_python_and_loads_again_without_trust(command):
    command(f"train {QUICK} run_dir=a")
    fit(algorithm := ml.load("a"), "b")
    assert_same_algorithm(ml.load("b"), algorithm)


def test_a_run_without_a_checkpoint_starts_again_with_its_own_configuration(command):
    command(f"train {QUICK} algorithm=metasgd seed=7 run_dir=a")
    expected = torch.load("a/checkpoints/last.pt")["algorithm"]
    shutil.rmtree("a/checkpoints")
    Path("a/results.json").unlink()
    command("train run_dir=a resume=true")
    assert_same(torch.load("a/checkpoints/last.pt")["algorithm"], expected, 0)
