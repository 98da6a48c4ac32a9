import pytest
import torch
import torch.nn.functional as F

import metalearn as ml
from tests.support import assert_same


def alpaca(outputs, loss):
    found = ml.ALPaCA(torch.nn.Linear(4, outputs), loss=loss).double()
    found.log_scales.data.normal_(std=0.03)
    return found


@pytest.mark.parametrize("shots", [2, 9])
def test_the_mean_and_the_variance_are_those_of_a_gaussian_process(shots):
    found, (x, new) = alpaca(1, F.mse_loss), torch.randn(shots + 3, 4).double().split([shots, 3])
    y = torch.randn(shots, 1).double()
    found.noise.fill_(0.3)

    def kernel(a, b):
        a, b = (F.pad(rows, (0, 1), value=1) * found.prior_scales() for rows in (a, b))
        return 0.3 * a @ b.T

    gain = kernel(new, x) @ torch.linalg.inv(kernel(x, x) + 0.3 * torch.eye(shots).double())
    weights = found.adapt(x, y)
    assert_same(found.predict(new, weights), found.model(new) + gain @ (y - found.model(x)))
    variance = (kernel(new, new) - gain @ kernel(x, new)).diag() + 0.3
    assert_same(found.predict_variance(new, x, weights)[:, 0], variance)


def test_for_classes_it_comes_close_to_the_posteriors_mode():
    found, x, y = alpaca(3, F.cross_entropy), torch.randn(9, 4).double(), torch.arange(9) % 3
    change = torch.zeros(5, 3, dtype=torch.float64, requires_grad=True)
    scaled, prior = (
        (F.pad(x, (0, 1), value=1) * found.prior_scales()).detach(),
        found.model(x).detach(),
    )
    for _ in range(500):
        loss = F.cross_entropy(prior + scaled @ change, y, reduction="sum") + (change**2).sum() / 2
        change = change - 0.05 * torch.autograd.grad(loss, change)[0]
    assert_same(found.predict(x, found.adapt(x, y)), prior + scaled @ change, 2e-2)


def test_the_noise_is_estimated_from_the_queries():
    found, x = alpaca(1, F.mse_loss), torch.randn(2, 2, 400, 4).double()
    y = found.model(x).detach() + 0.5 * torch.randn(2, 2, 400, 1)
    meta_gradient = ml.MetaGradient(found, execution="loop")
    for _ in range(100):
        meta_gradient([ml.Task(x[0, 0], y[0, 0], x[1].flatten(0, 1), y[1].flatten(0, 1))])
    assert found.noise.item() == pytest.approx(0.25, rel=0.15)
