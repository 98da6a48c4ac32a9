from dataclasses import replace

import numpy as np
import pytest

from benchmarks import results_page
from benchmarks.catalogue import CATALOGUE, Entry
from benchmarks.contenders import CONTENDERS
from benchmarks.reproduce import recorded
from benchmarks.user_workloads import started
from benchmarks.workloads import WORKLOADS

SMALL = replace(WORKLOADS["mini"], widths=(2,) * 4, in_shape=(3, 32, 32), tasks=2, query=5, steps=1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "JAX"))
        for name in CONTENDERS
        if name not in ("plain loop", "support", "batched")
    ],
)
def test_each_contender_computes_the_plain_loops_gradient(name):
    def gradients(contender, **options):
        ways = CONTENDERS[contender](SMALL, SMALL.model(), SMALL.batch(), **options)
        return [np.concatenate([np.ravel(part) for part in way()]) for way in ways]

    (expected,) = gradients("plain loop")
    for found in gradients(name, **{"execution": "batched"} if name == "metalearn" else {}):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "execution"), [("lstm", "loop"), ("ragged", "auto")])
def test_the_peers_agree_with_metalearn_on_users_workloads(name, execution):
    def gradient(who, **options):
        return np.concatenate([np.ravel(g) for g in started(name, who, "cpu", **options)[0]()])

    expected = gradient("metalearn", execution=execution)
    for peer in ("plain loop", "higher", "TorchOpt"):
        np.testing.assert_allclose(gradient(peer), expected, atol=1e-4)


def test_each_run_of_the_catalogue_has_a_record_of_its_command():
    records = results_page.read_records()
    assert records.keys() == CATALOGUE.keys()
    for name, record in records.items():
        assert record["command"].startswith(f"python train.py {CATALOGUE[name].overrides}")


@pytest.mark.slow
def test_a_run_that_is_cut_by_the_clock_is_tested_and_recorded(tmp_path):
    entry = Entry(
        "execution=loop trainer.check=skip trainer.val_tasks=2 trainer.test_tasks=2", seconds=1
    )
    record = recorded(entry, tmp_path / "run")
    assert 0 < record["results"]["steps"] < 10_000
    assert record["command"].endswith(f"trainer.steps={record['results']['steps']}")
