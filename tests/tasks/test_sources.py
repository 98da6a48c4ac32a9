import csv
import math
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import metalearn as ml
from metalearn.tasks.episodes import EpisodeSampler, ExampleIndex, Protocol
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.settings import Reading
from tests.files import sales
from tests.support import assert_same


def line(generator):
    x, slope = torch.randn(4, 1, generator=generator), torch.randn(1)  # one draw forgets generator
    return ml.Task(x[:2], slope * x[:2], x[2:], slope * x[2:])


@pytest.fixture(params=["sinusoids", "generated", "omniglot"])
def source(request, small_omniglot):
    if request.param == "omniglot":
        return ml.tasks.Omniglot(small_omniglot, split="lake")
    return ml.tasks.Sinusoids() if request.param == "sinusoids" else ml.tasks.Generated(line)


def test_a_task_depends_on_its_seed_split_and_number_alone(source):
    def contents(task):
        return torch.cat([task.support_x.flatten(), task.query_y.flatten()])

    batch = source.sample("train", range(5, 9), seed=1)
    third = contents((batch.unbind() if isinstance(batch, ml.Task) else batch)[2])
    torch.manual_seed(99)
    assert torch.equal(contents(source.task("train", 7, seed=1)), third)
    for split, number, seed in (("train", 8, 1), ("val", 7, 1), ("test", 7, 1), ("train", 7, 2)):
        assert not torch.equal(contents(source.task(split, number, seed=seed)), third)


def test_sinusoids_follow_the_paper():
    source = ml.tasks.Sinusoids(shots=5, train_shots=7)
    tasks = source.sample("test", range(3000))
    amplitude, phase = (tasks.extras[name].view(-1, 1, 1) for name in ("amplitude", "phase"))
    assert_same(tasks.query_y, amplitude * torch.sin(tasks.query_x - phase), 1e-5)
    for values, ends in ((amplitude, [0.1, 5]), (phase, [0, math.pi]), (tasks.support_x, [-5, 5])):
        assert [values.min().item(), values.max().item()] == pytest.approx(ends, abs=0.02)
    assert (tasks.support_x.shape[1], len(source.task("train", 0).support_x)) == (5, 7)


def test_episodes_are_uniform_shuffled_and_never_repeat_an_example():
    sizes = {"a": 3, "b": 9, "c": 4, "held out": 5}
    index = ExampleIndex([[name] for name in Counter(sizes).elements()], range(21), list(sizes))
    sampler = EpisodeSampler(index, ["a", "b", "c"], Protocol(ways=2, shots=2, queries=1), "train")
    episodes = sampler.draw(torch.arange(6000))
    labels = torch.cat([episodes.support_y, episodes.query_y], 1)
    class_of_row = torch.arange(4).repeat_interleave(torch.tensor(list(sizes.values())))
    assert torch.equal(class_of_row[episodes.rows], episodes.classes.gather(1, labels))
    assert (episodes.rows.sort().values.diff() > 0).all()
    orders = Counter(map(tuple, episodes.classes.tolist()))
    assert list(orders.values()) == pytest.approx([1000] * 6, rel=0.1)
    queries_of_b = episodes.rows[:, 4:].flatten().bincount()[3:12]
    assert queries_of_b.tolist() == pytest.approx([4000 / 9] * 9, rel=0.15)


def test_reading_in_threads_leaves_the_process_as_it_was(tmp_path):
    long = "x" * (csv.field_size_limit() + 1)
    (table := tmp_path / "t.csv").write_text(f"a\n{long}\n")
    sales().to_excel(book := tmp_path / "t.xlsx")
    Image.new("L", (4, 4), 255).save(image := tmp_path / "white.png")

    def read(_):
        assert read_table(table, Reading("a")).texts("a") == [long]
        assert len(read_table(book, Reading(["shop"])).lines) == len(sales())
        assert ImageFormat(size=(2, 2)).read([image] * 5).min() == 1
        return csv.field_size_limit(), list(warnings.filters)

    before = csv.field_size_limit(), list(warnings.filters)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(8))) == [before] * 8
    assert (csv.field_size_limit(), warnings.filters) == before
