"""What holds for every file in configs/algorithm/. A new algorithm is tested by being added."""

from dataclasses import replace

import pytest
import torch

import metalearn as ml
from metalearn.cli.building import build_trainer
from metalearn.cli.composition import for_hydra
from metalearn.cli.validation import compose_checked
from tests.algorithms.references import BY_CONFIG
from tests.support import (
    assert_matches_finite_differences,
    assert_matches_loop,
    assert_same,
    meta_gradient,
    supervised_algorithms,
)

NAMES = supervised_algorithms()
COMPILED = ("r2d2", "mamlpp")
TINY = """experiment=omniglot_5w1s model=mlp model.hidden=[8] model.activation=tanh
    data._target_=tests.support.Clusters data.ways=3 trainer.dtype=float64 execution=loop
    trainer.meta_batch=2 trainer.val_tasks=2 trainer.test_tasks=2 trainer.steps=4
    trainer.check=error suggested.steps=2 suggested.eval_steps=2 suggested.context_lr=2"""
SINE = "model.hidden=[4] model.activation=tanh trainer.dtype=float64 suggested.steps=2"


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def build(name, tmp_path):
    def trainer(overrides="", base=TINY, folder="run"):
        words = f"{base} algorithm={name} run_dir={tmp_path / folder} {overrides}".split()
        config = compose_checked([for_hydra(word) for word in words], None)
        for key in config["algorithm"].keys() & {"steps", "eval_steps"}:
            config["algorithm"][key] = config["algorithm"][key] and min(config["algorithm"][key], 2)
        built = build_trainer(config)
        built.progress = False
        return built

    return trainer


def parts(trainer):
    """Off its initial values, where a table of zeros or an identity could hide a fault."""
    with torch.no_grad():
        for parameter in trainer.algorithm.parameters():
            parameter += 0.02 * torch.randn_like(parameter) * parameter.requires_grad
    return trainer.algorithm, trainer.tasks.sample("train", range(3)).to(dtype=torch.float64)


@pytest.mark.parametrize("norm", ["transductive", "support", "running", "tracked"])
def test_executions_agree(build, norm):
    algorithm, tasks = parts(build(f"model.norm={norm}"))
    start = {key: value.clone() for key, value in algorithm.state_dict().items()}
    results = []
    for options in ({}, {"execution": "batched", "recompute": norm == "support"}):
        algorithm.load_state_dict(start)
        found = meta_gradient(algorithm, tasks, **options)
        results.append(found | {key: value.clone() for key, value in algorithm.named_buffers()})
    assert_same(*results)
    loop, batched = (ml.evaluate(algorithm, tasks, execution=e).loss for e in ("loop", "batched"))
    assert_same(batched.by_step, loop.by_step)


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.slow
def test_compiled_code_agrees(build):
    assert_matches_loop(*parts(build("model.norm=none")), execution="compiled")


def assert_matches_reference(name, algorithm, task):
    if name not in BY_CONFIG:
        return assert_matches_finite_differences(algorithm, task)
    found = meta_gradient(algorithm, [task])
    expected = BY_CONFIG[name](algorithm, task)
    return assert_same({key: found[key] for key in expected}, expected, 1e-7)


def test_the_gradient_matches_an_independent_reference(build, name):
    algorithm, tasks = parts(build())
    assert_matches_reference(name, algorithm, tasks.unbind()[0])


def test_regression_is_exact_or_refused_with_a_reason(build, name):
    algorithm, tasks = parts(build("", SINE))
    if name.startswith("proto"):
        with pytest.raises(ml.MetalearnError, match="cannot do regression"):
            algorithm(tasks.unbind()[0])
    else:
        assert_matches_reference(name, algorithm, tasks.unbind()[0])
        assert_matches_loop(algorithm, tasks)


def test_the_logged_loss_is_the_query_loss_after_adaptation(build):
    algorithm, tasks = parts(build("model.norm=support"))
    task = tasks.unbind()[0]
    with torch.no_grad():
        weights = algorithm.adapt(task.support_x, task.support_y, ways=task.ways)
    plain = ml.nn.materialize(algorithm.model, weights).eval()
    expected = torch.nn.functional.cross_entropy(plain(task.query_x), task.query_y)
    assert_same(meta_gradient(algorithm, [task])["loss"], expected)


def test_each_step_is_scored_as_if_it_were_the_last(build):
    algorithm, tasks = parts(build("model.norm=support"))
    by_step = ml.evaluate(algorithm, tasks, execution="loop").loss.by_step
    alone = [ml.evaluate(algorithm, tasks, steps=k).loss.mean for k in range(len(by_step))]
    assert_same(by_step, alone)


def test_tasks_do_not_affect_one_another(build):
    algorithm, tasks = parts(build("model.norm=transductive"))
    together = meta_gradient(algorithm, tasks, "batched")
    alone = [meta_gradient(algorithm, [task]) for task in reversed(tasks.unbind())]
    means = {k: v if v is None else sum(a[k] for a in alone) / 3 for k, v in together.items()}
    assert_same(together, means)


def test_pruned_entries_stay_zero(build):
    trainer = build("pruning=magnitude pruning.start=0 pruning.rounds=1 trainer.steps=2")
    trainer.fit()
    task = trainer.tasks.task("test", 0).to(dtype=torch.float64)
    adapted = trainer.algorithm.adapt(task.support_x, task.support_y, ways=task.ways)
    assert trainer.pruner.sparsity == pytest.approx(0.5, abs=0.01)
    for weights in (adapted, dict(trainer.algorithm.model.named_parameters())):
        assert not any(weights[key][~kept].any() for key, kept in trainer.pruner.masks.items())


def test_a_checkpoint_resumes(build, tmp_path, monkeypatch):
    options = "model.norm=running trainer.checkpoint_every=2"
    build(options, folder="whole").fit()
    cut = build(options)
    progress = cut.algorithm.set_progress
    monkeypatch.setattr(cut.algorithm, "set_progress", lambda s, t: progress(s, t) or 1 / (3 - s))
    with pytest.raises(ZeroDivisionError):
        cut.fit()
    build(options).fit(resume=True)
    whole, resumed = (torch.load(tmp_path / f / "checkpoints/last.pt") for f in ("whole", "run"))
    for key in ("step", "weights", "algorithm"):
        assert_same(resumed[key], whole[key], 0)


def test_it_learns(build, name):
    rate = "algorithm.lr=0.03" if name == "reptile" else "suggested.adam_lr=0.02"
    trainer = build(f"{rate} trainer.steps=80 trainer.meta_batch=16 execution=batched")
    before = ml.evaluate(trainer.algorithm, trainer.tasks, count=300).accuracy
    after = replace(trainer, test_tasks=300, validate_every=80).fit().accuracy
    assert after.mean - after.ci95 > before.mean + before.ci95
