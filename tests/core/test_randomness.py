import numpy as np
import pytest
import torch
import torch.nn.functional as F

from metalearn.core.kernels import keyed
from metalearn.core.keys import fold


def test_keys_fold_alike_as_integers_arrays_and_tensors():
    keys = [0, 1, 2**40 + 7, 2**63 - 1]
    expected = [fold(key, 3) for key in keys]
    assert fold(np.array(keys), 3).tolist() == expected
    assert fold(torch.tensor(keys), 3).tolist() == expected


def test_a_million_task_numbers_get_distinct_keys():
    assert len(np.unique(fold(fold(0, 0), np.arange(10**6)))) == 10**6


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: F.dropout(x, 0.2), 1.0, 0.5),
        (lambda x: F.dropout1d(x.view(1, -1, 1), 0.2), 1.0, 0.5),
        (torch.rand_like, 0.5, 12**-0.5),
        (lambda x: torch.randn(x.shape), 0.0, 1.0),
        (lambda x: x.clone().normal_(2, 3), 2.0, 3.0),
        (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
    ],
)
def test_draws_follow_the_key_and_have_the_right_distribution(draw, mean, deviation):
    ones, state = torch.ones(100_000), torch.get_rng_state()
    with keyed(1):
        first, second = draw(ones), draw(ones)
    with keyed(torch.tensor(1)):
        assert torch.equal(draw(ones), first)
    with keyed(2):
        other = draw(ones)
    assert torch.equal(torch.get_rng_state(), state)
    assert first.mean().item() == pytest.approx(mean, abs=0.03)
    assert first.std().item() == pytest.approx(deviation, rel=0.02)
    correlations = torch.corrcoef(torch.stack([first, second, other]).flatten(1)) - torch.eye(3)
    assert correlations.abs().max() < 0.02
