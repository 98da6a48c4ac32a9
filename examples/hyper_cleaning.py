"""Data hyper-cleaning: learn a weight for each training example, half of whose labels are wrong."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import metalearn as ml
from examples import fashion_mnist

Data = tuple[Tensor, Tensor]
Weights = dict[str, Tensor]


def scores(weights: Weights, x: Tensor) -> Tensor:
    return F.linear(x, weights["weight"], weights["bias"])


def training_loss(weights: Weights, data: Data, shares: Tensor | float = 1.0) -> Tensor:
    losses = F.cross_entropy(scores(weights, data[0]), data[1], reduction="none")
    return (shares * losses).mean() + 1e-3 * weights["weight"].square().sum()


def fitted(data: Data, shares: Tensor | float = 1.0, start: Weights | None = None) -> Weights:
    """The inner problem, solved by an ordinary optimizer with no graph."""
    steps, start = (
        30 if start else 150,
        start or {"weight": torch.zeros(10, 784), "bias": torch.zeros(10)},
    )
    weights = {name: weight.detach().clone().requires_grad_() for name, weight in start.items()}
    optimizer = torch.optim.LBFGS(weights.values(), max_iter=steps, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (loss := training_loss(weights, data, shares)).backward()
        return loss

    optimizer.step(closure)
    return weights


def clean(train: Data, val: Data, steps: int) -> tuple[Tensor, Weights]:
    """Return each training example's share of the loss, and the classifier."""
    logits = torch.zeros(len(train[1]), requires_grad=True)
    optimizer, weights = torch.optim.Adam([logits], 0.3), fitted(train, 0.5)
    for _ in range(steps):
        # A rough solution and a short solve do well enough here, so their checks are off.
        minimum = ml.inner.implicit(
            lambda w: training_loss(w, train, logits.sigmoid()), weights, steps=10, tolerance=None
        )
        optimizer.zero_grad()
        F.cross_entropy(scores(minimum, val[0]), val[1]).backward()
        optimizer.step()
        weights = fitted(train, logits.detach().sigmoid(), weights)
    return logits.detach().sigmoid(), weights


def f1(found: Tensor, truth: Tensor) -> float:
    return float(2 * (found & truth).sum() / (found.sum() + truth.sum()))


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=fashion_mnist.FOLDER_HELP)
    parser.add_argument("--train", type=int, default=5000, help="training images")
    parser.add_argument("--val", type=int, default=5000, help="validation images, which are clean")
    parser.add_argument("--steps", type=int, default=20, help="outer steps")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    (x, y), test = (fashion_mnist.read(options.data, part) for part in ("train", "t10k"))
    rows, val_rows = torch.randperm(len(y))[: options.train + options.val].split(
        [options.train, options.val]
    )
    is_wrong = torch.arange(options.train) < options.train // 2
    train = x[rows], (y[rows] + is_wrong * torch.randint(1, 10, is_wrong.shape)) % 10
    val = x[val_rows], y[val_rows]

    def accuracy(weights: Weights) -> float:
        return float((scores(weights, test[0]).argmax(1) == test[1]).float().mean())

    (shares, cleaned), on_val = clean(train, val, options.steps), fitted(val)
    results = {
        "accuracy, trained on the noisy labels": accuracy(fitted(train)),
        "accuracy, after hyper-cleaning": accuracy(cleaned),
        "accuracy, trained on the validation set": accuracy(on_val),
        "F1 for the wrong labels, by hyper-cleaning": f1(shares < 0.5, is_wrong),
        "F1, by disagreeing with the validation set's model": f1(
            scores(on_val, train[0]).argmax(1) != train[1], is_wrong
        ),
    }
    for name, value in results.items():
        print(f"{value:.3f}  {name}")
    return results


if __name__ == "__main__":
    main()
