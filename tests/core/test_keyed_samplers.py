import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F

import metalearn as ml
from metalearn.core.kernels import keyed
from tests.support import assert_same, meta_gradient, regression_tasks, tanh_network

#: Each takes positive numbers, and returns as many draws. Beside it is their mean for 0.5.
SAMPLERS = {
    "randint": (lambda p: torch.randint(2, 5, p.shape), 3),
    "one number": (lambda p: torch.randint(2, ()) / 100 + torch.randint(2, 5, p.shape), 3),
    "randint_like": (lambda p: torch.randint_like(p, 4), 1.5),
    "randperm": (lambda p: torch.randperm(len(p)) / len(p), 0.5),
    "normal": (lambda p: torch.normal(p, 2 * p) + torch.normal(1.0, 0.1, p.shape), 1.5),
    "multinomial": (lambda p: torch.multinomial(p, len(p)) / len(p), 0.5),
    "gumbel_softmax": (lambda p: F.gumbel_softmax(torch.stack([p, p], 1))[:, 0], 0.5),
    "Categorical": (lambda p: D.Categorical(torch.stack([p, 3 * p], 1)).sample(), 0.75),
    "Normal": (lambda p: D.Normal(p, p).sample() + D.Normal(p, p).rsample(), 1),
    "Exponential": (lambda p: D.Exponential(1 / p).rsample(), 0.5),
    "Laplace": (lambda p: D.Laplace(p, p).rsample(), 0.5),
    "Cauchy": (lambda p: D.Cauchy(0 * p, p).rsample().tanh(), 0),
    "Gamma": (lambda p: D.Gamma(4 * p, 4.0).sample(), 0.5),
    "Beta": (lambda p: D.Beta(2 * p, 6 * p).sample(), 0.25),
    "Poisson": (lambda p: D.Poisson(p).sample(), 0.5),
    "Binomial": (lambda p: D.Binomial(3, p).sample(), 1.5),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_follows_its_key_and_has_the_right_mean(name):
    (sampler, mean), half = SAMPLERS[name], torch.full((20_000,), 0.5)
    state, draws = torch.get_rng_state(), []
    for key in (1, 1, 2):
        with keyed(key):
            draws.append((sampler(half), sampler(half)))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(draws[0], draws[1], 0)
    assert not torch.equal(*draws[0]) and not torch.equal(draws[0][0], draws[2][0])
    assert draws[0][0].double().mean().item() == pytest.approx(mean, abs=0.03)


def noisy_maml(names):
    def loss(prediction, y):
        shares = prediction.flatten().sigmoid()
        noise = sum(SAMPLERS[name][0](shares) for name in names)
        return ((prediction - y).flatten() + 0.1 * noise).square().mean()

    return ml.MAML(tanh_network(), loss=loss, steps=2)


@pytest.mark.parametrize(
    ("execution", "names"),
    [
        ("batched", SAMPLERS),
        pytest.param("compiled", ["one number", "Categorical"], marks=pytest.mark.slow),
    ],
)
def test_samplers_batch_and_recompute_exactly(execution, names):
    maml, tasks = noisy_maml(names), regression_tasks()
    assert_same(meta_gradient(maml, tasks, execution, recompute=True), meta_gradient(maml, tasks))
