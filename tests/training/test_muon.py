import pytest
import torch

import metalearn as ml


@pytest.mark.parametrize("shape", [(40, 20), (16, 4, 3, 3)])
def test_a_matrix_moves_along_the_singular_vectors_of_its_gradient(shape):
    weight = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    weight.grad = torch.randn_like(weight)
    ml.Muon([weight], lr=1.0).step()
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    middle = -left.T @ weight.detach().flatten(1) @ right.T
    singular = middle.diagonal() / (0.2 * max(weight.flatten(1).shape) ** 0.5)
    torch.testing.assert_close(middle, middle.diagonal().diag())
    assert singular.min() > 0.65 and singular.max() < 1.25


def test_vectors_and_thin_matrices_follow_adamw():
    starts = [torch.randn(shape, dtype=torch.float64) for shape in ((30,), (3, 30))]
    ends = []
    for kind in (ml.Muon, torch.optim.AdamW):
        weights = [start.clone().requires_grad_() for start in starts]
        optimizer = kind(weights, lr=0.1, weight_decay=0.3)
        for _ in range(4):
            optimizer.zero_grad()
            sum(weight.sin().sum() for weight in weights).backward()
            optimizer.step()
        ends.append(weights)
    torch.testing.assert_close(*ends)
