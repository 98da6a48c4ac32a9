"""Variable episodes, mixed and fixed sources, and tests on other data."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import metalearn as ml
from metalearn.core.task import task_tensors
from tests.files import write_images
from tests.support import assert_matches_loop, assert_same, class_tasks

QUICK = "trainer.steps=2 trainer.val_tasks=2 trainer.test_tasks=3 execution=loop"
STORED = Path(__file__).parents[1] / "stored/format2/tasks.pt"


def sinusoids(count, split="train"):
    return ml.tasks.Sinusoids(shots=3, queries=2).sample(split, range(count)).unbind()


def fit(tasks, folder, steps=4, resume=False, **options):
    torch.manual_seed(0)
    maml = ml.MAML(ml.models.MLP(1, 1, hidden=[4], dropout=0.1), loss=F.mse_loss)
    settings = {"meta_batch": 3, "execution": "loop", "progress": False, "validate_every": 2}
    optimizer = torch.optim.Adam(maml.parameters())
    trainer = ml.Trainer(maml, tasks, optimizer, run_dir=folder, steps=steps, **settings | options)
    return trainer.fit(resume=resume)


def test_variable_episodes_follow_meta_datasets_rules():
    sizes = np.random.default_rng(0).integers(6, 300, 300)
    labels = torch.arange(300).repeat_interleave(torch.from_numpy(sizes))
    source = ml.tasks.Labelled(torch.arange(len(labels)).unsqueeze(1), labels, variable=True)
    tasks = source.sample("test", range(400))
    assert {5, 50} < {task.ways for task in tasks} <= set(range(5, 51))
    for task in tasks:
        rows, y = (
            torch.cat([task.support_x, task.query_x])[:, 0],
            torch.cat([task.support_y, task.query_y]),
        )
        classes = torch.tensor([int(source.class_names[c]) for c in task.extras["classes"]])
        assert len(rows.unique()) == len(rows) and torch.equal(labels[rows], classes[y])
        assert (task.query_y.bincount() == min(10, sizes[classes].min() // 2)).all()
        assert len(task.support_y.unique()) == task.ways and len(task.support_y) <= 500
    assert (
        min(len(task.support_y) for task in tasks) < 50 < 450 < max(len(t.support_y) for t in tasks)
    )
    assert_same(task_tensors(source.task("test", 7)), task_tensors(tasks[7]))


def test_a_fixed_head_scores_only_the_tasks_own_classes():
    wide, narrow, tasks = (
        torch.nn.Linear(4, 6).double(),
        torch.nn.Linear(4, 3).double(),
        class_tasks((4,)),
    )
    narrow.load_state_dict({name: rows[:3] for name, rows in wide.state_dict().items()})
    first, second = (ml.MAML(model, loss=F.cross_entropy, lr=0.5) for model in (wide, narrow))
    assert_same(ml.evaluate(first, tasks).per_task, ml.evaluate(second, tasks).per_task)
    task = tasks.unbind()[0]
    adapted = [maml.adapt(task.support_x, task.support_y, ways=3) for maml in (first, second)]
    assert_same(adapted[0]["weight"][:3], adapted[1]["weight"])
    assert_matches_loop(first, tasks)
    assert not wide.weight.grad[3:].any()


def test_a_run_with_variable_ways_adapts_to_fewer_classes(command, small_omniglot, tmp_path):
    data = f"data.root={small_omniglot} data.split=lake data.variable=true"
    command(f"train experiment=omniglot_fc {data} model.norm=support {QUICK} run_dir=a")
    write_images(tmp_path / "new", "ab", count=2)
    assert ml.Predictor.from_run("a", "new").predict(
        list(tmp_path.glob("new/a/*"))
    ).probabilities.shape == (2, 2)


def test_sources_are_mixed_by_their_weights():
    sources = [ml.tasks.Sinusoids(shots=shots) for shots in (1, 2, 3)]
    mixed = ml.tasks.Mixed(sources, {"train": [3, 0, 1], "test": [0, 1, 0]})
    tasks = mixed.sample("train", range(2000))
    shots = torch.tensor([len(task.support_x) for task in tasks])
    assert (shots == 1).float().mean() == pytest.approx(0.75, abs=0.03) and 2 not in shots
    assert {len(task.support_x) for task in mixed.sample("test", range(20))} == {2}
    assert_same(task_tensors(mixed.task("train", 5)), task_tensors(tasks[5]))
    with pytest.raises(ml.InputError, match="each of the 3 sources"):
        ml.tasks.Mixed(sources, [1, 2])


def test_a_list_is_divided_and_no_test_task_counts_twice(tmp_path):
    tasks = sinusoids(20)
    source = ml.tasks.Fixed(tasks)
    passes = [[t.support_x for t in source.sample("train", range(n, n + 12))] for n in (0, 12)]
    assert (
        set(map(id, passes[0])) == set(map(id, passes[1])) == {id(t.support_x) for t in tasks[:12]}
    )
    assert list(map(id, passes[0])) != list(map(id, passes[1]))
    result = fit(tasks, tmp_path / "a", test_on={"more": sinusoids(5, "val")})
    assert result.tasks == 4 and result.loss.mean == pytest.approx(
        ml.evaluate(ml.load(tmp_path / "a"), tasks[16:]).loss.mean
    )
    assert json.loads((tmp_path / "a/results.json").read_text())["test_on"]["more"]["tasks"] == 5


@pytest.mark.parametrize(
    "loader",
    [
        lambda tasks: DataLoader(tasks, batch_size=2, shuffle=True),
        lambda tasks: DataLoader([task_tensors(t)[:4] for t in tasks], 2, collate_fn=list),
        lambda tasks: DataLoader(
            [task_tensors(t)[:4] for t in tasks],
            2,
            collate_fn=lambda b: [*map(torch.stack, zip(*b, strict=True))],
        ),
        lambda tasks: DataLoader(tasks, batch_size=None, shuffle=True),
        lambda tasks: DataLoader(tasks, batch_size=4, collate_fn=list, shuffle=True),
        lambda tasks: DataLoader([task_tensors(t)[:4] for t in tasks], batch_size=3, shuffle=True),
    ],
)
def test_a_data_loader_serves_as_a_source_and_resumes(loader, tmp_path):
    splits = {
        "train": loader(sinusoids(7)),
        "val": loader(sinusoids(2, "val")),
        "test": loader(sinusoids(5, "test")),
    }
    drawn = ml.tasks.Fixed(**splits).sample("train", range(14))
    assert len({task.support_x[0].item() for task in drawn[7:]}) == 7
    expected = fit(splits, tmp_path / "whole")
    fit(splits, tmp_path / "cut", steps=2)
    assert fit(splits, tmp_path / "cut", resume=True) == expected and expected.tasks == 5
    assert ml.evaluate(ml.load(tmp_path / "cut"), splits["test"]).loss == expected.loss


def test_a_training_loader_gives_the_same_tasks_in_any_order():
    source = ml.tasks.Fixed(DataLoader(sinusoids(5), 2, shuffle=True), test=sinusoids(2, "test"))
    expected = source.sample("train", range(13))
    for number in (11, 3, 12):
        assert_same(task_tensors(source.task("train", number)), task_tensors(expected[number]), 0)


def test_a_torchmeta_dict_says_its_ways():
    pair = torch.randn(3, 2), torch.arange(3)
    loader = DataLoader([{"train": pair, "test": pair}] * 2, 2)
    assert [t.ways for t in ml.tasks.Fixed(test=loader).sample("test", range(2))] == [3, 3]


def test_a_loader_may_make_each_task_from_a_batch_of_examples():
    def episode(examples):
        x, y = map(torch.stack, zip(*examples, strict=True))
        return ml.Task(x[:2], y[:2], x[2:], y[2:])

    loader = DataLoader(TensorDataset(*torch.randn(2, 12, 1)), batch_size=4, collate_fn=episode)
    assert ml.tasks.Fixed(loader).task("test", 0).support_x.shape == (2, 1)
    with pytest.raises(ml.InputError, match="Labelled"):
        ml.tasks.Fixed(DataLoader(loader.dataset, batch_size=4))


def test_saved_test_tasks_give_the_same_result(command):
    command(f"train {QUICK} run_dir=a")
    first = command("evaluate a data.eval_seed=5 trainer.test_tasks=7 --save-tasks tasks.pt").out
    assert command("evaluate a --tasks tasks.pt").out == first != command("evaluate a").out
    assert "holds no tasks" in command("evaluate a --tasks a/checkpoints/best.pt", 1).err
    Path("mine.pt").write_text("a user's file")
    command("evaluate a --save-tasks mine.pt", 1)
    stored = ml.tasks.Fixed.load(STORED).sample("test", range(2))
    assert_same(
        *([task_tensors(task) for task in tasks] for tasks in (stored, sinusoids(2, "test"))), 1e-6
    )


def test_a_run_is_tested_on_other_data(command, small_omniglot, tmp_path):
    for folder, count in (("old", 15), ("new", 6)):  # all of the new classes are test classes
        write_images(tmp_path / folder, [f"{folder}{number}" for number in range(count)], count=4)
    recipe = f"experiment=images data.root=old data.size=28 data.channels=1 {QUICK}"
    recipe += " trainer.compare=false"
    command(f"train {recipe} trainer.test_on.new.root=new run_dir=a")
    expected = json.loads(Path("a/results.json").read_text())
    assert expected["test_on"]["new"] != expected["test"]
    for other in ("data.root=new", "data=images data.root=new"):
        assert json.loads(command(f"evaluate a {other}").out)["test"] == expected["test_on"]["new"]
    found = command(f"evaluate a data=omniglot data.root={small_omniglot} data.split=lake").out
    assert json.loads(found)["test"]["tasks"] == 3
    assert "data.root must be set" in command("evaluate a data=images", 1).err
    assert "trained on" in command("evaluate a data.split_seed=1", 1).err
    assert (
        "do not fit" in command(f"train {recipe} trainer.test_on.new.channels=3 run_dir=b", 1).err
    )


def test_outputs_that_are_not_the_tasks_class_scores_stay_whole():
    model, widths = torch.nn.Linear(4, 10).double(), set()
    task = class_tasks((4,)).unbind()[0]
    ml.MAML(model, loss=lambda output, y: widths.add(output.shape[1]) or output.square().mean())(
        task
    )
    assert widths == {10}
    task.support_y, task.query_y = task.support_y + 5, task.query_y + 5  # a data set's own labels
    assert_same(
        ml.MAML(model, loss=F.cross_entropy, steps=0)(task),
        F.cross_entropy(model(task.query_x), task.query_y),
    )


def test_a_mixture_takes_each_fixed_test_task_once():
    first, second = (ml.tasks.Fixed(test=sinusoids(10, split)) for split in ("val", "test"))
    weights = {"train": [1, 0, 0], "val": [1, 0, 0], "test": [0, 1, 1]}
    mixed = ml.tasks.Mixed([ml.tasks.Sinusoids(), first, second], weights)
    count = mixed.count_tasks("test", 1000)
    assert 10 <= count == len({id(task.support_x) for task in mixed.sample("test", range(count))})


def test_another_tables_tasks_are_refused(command):
    for name, scale in (("a", 1), ("b", 100)):
        rows = "".join(f"t{n // 20},{n % 7},{scale * (n % 5 + n / 301)}\n" for n in range(300))
        Path(f"{name}.csv").write_text(f"task,x,y\n{rows}")
        table = f"data.root={name}.csv data.task_column=task data.target_column=y"
        command(f"train experiment=table {table} {QUICK} trainer.compare=false run_dir={name}")
    command("evaluate b --save-tasks b.pt")
    command("evaluate b --tasks b.pt")
    for line in ("evaluate a --tasks b.pt", f"evaluate a data=table {table}"):
        assert "its own rows" in command(line, 1).err
    assert "data.shots" in command("evaluate b --tasks b.pt data.shots=3", 1).err
