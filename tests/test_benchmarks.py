import importlib.util
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.contenders import CONTENDERS, PACKAGES
from benchmarks.workloads import WORKLOADS

SMALL = replace(WORKLOADS["mini"], widths=(2,) * 4, in_shape=(3, 32, 32), tasks=2, query=5, steps=1)


@pytest.mark.parametrize("name", [name for name in CONTENDERS if name != "plain loop"])
def test_each_contender_computes_the_plain_loops_gradient(name):
    if not importlib.util.find_spec(PACKAGES.get(name, "torch")):
        pytest.skip("needs the benchmark extra")

    def gradients(contender, **options):
        ways = CONTENDERS[contender](SMALL, SMALL.model(), SMALL.batch(), **options)
        return [np.concatenate([np.ravel(part) for part in way()]) for way in ways]

    (expected,) = gradients("plain loop")
    for found in gradients(name, **{"execution": "batched"} if name == "metalearn" else {}):
        np.testing.assert_allclose(found, expected, atol=1e-4)
