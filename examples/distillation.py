"""Dataset distillation: learn one image for each class, on which a new network trains well."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.utils import save_image

import metalearn as ml
from examples import fashion_mnist

LABELS = torch.arange(10)


def trained_on(images: Tensor, rate: Tensor | float, steps: int, x: Tensor) -> Tensor:
    """The scores for ``x`` of a network that starts at random and sees only the ten images."""
    model = ml.models.MLP(784, 10, hidden=[128])
    torch.nn.init.zeros_(model.head.weight)

    def loss_at(weights: dict[str, Tensor], step: int) -> Tensor:
        return F.cross_entropy(model(images, weights=weights), LABELS)

    rule = ml.inner.SGD(rate, momentum=0.5)
    return model(x, weights=ml.inner.unroll(loss_at, dict(model.named_parameters()), rule, steps))


@torch.no_grad()
def accuracy(images: Tensor, rate: Tensor | float, steps: int, x: Tensor, y: Tensor) -> float:
    """The mean over five new networks."""
    guesses = torch.stack([trained_on(images, rate, steps, x).argmax(1) for _ in range(5)])
    return float((guesses == y).float().mean())


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=fashion_mnist.FOLDER_HELP)
    parser.add_argument("--steps", type=int, default=1000, help="outer steps")
    parser.add_argument("--out", type=Path, default=Path("runs/distilled.png"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    (x, y), (test_x, test_y) = (fashion_mnist.read(options.data, p) for p in ("train", "t10k"))
    x, test_x = x - (mean := x.mean(0)), test_x - mean
    real = torch.stack([x[y == label][torch.randint((y == label).sum(), ())] for label in LABELS])
    images, log_rate = (
        (0.1 * torch.randn_like(real)).requires_grad_(),
        torch.tensor(-3.0, requires_grad=True),
    )
    optimizer = torch.optim.Adam([images], 0.02)
    optimizer.add_param_group({"params": [log_rate], "lr": 0.003})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for _ in range(options.steps):
        rows = torch.randint(len(y), [512])
        optimizer.zero_grad()
        F.cross_entropy(trained_on(images, log_rate.exp(), 10, x[rows]), y[rows]).backward()
        torch.nn.utils.clip_grad_norm_([images, log_rate], 1.0)
        optimizer.step()
        schedule.step()

    def best_accuracy(given: Tensor) -> float:
        """Each baseline gets the rate and the steps that suit it best on training images."""
        tried = [(rate, steps) for rate in (0.03, 0.1, 0.3, 1.0) for steps in (10, 50)]
        rate, steps = max(tried, key=lambda p: accuracy(given, p[0], p[1], x[:2000], y[:2000]))
        return accuracy(given, rate, steps, test_x, test_y)

    means = torch.stack([x[y == label].mean(0) for label in LABELS])
    results = {
        "real images": best_accuracy(real),
        "class means": best_accuracy(means),
        "distilled images": accuracy(images, log_rate.exp(), 10, test_x, test_y),
    }
    for name, value in results.items():
        print(f"{value:.3f}  accuracy after training on ten {name}")
    shown = torch.cat([real + mean, means + mean, 0.5 + images / (5 * images.std())]).clamp(0, 1)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    save_image(F.interpolate(shown.view(-1, 1, 28, 28), scale_factor=2), options.out, nrow=10)
    return results


if __name__ == "__main__":
    main()
