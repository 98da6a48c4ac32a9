"""A meta-learned neural field: a network from coordinates to pixels fits an image in two steps."""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.utils import save_image

import metalearn as ml
from examples import fashion_mnist

GRID = torch.cartesian_prod(*[torch.linspace(-1, 1, 28)] * 2)


class Field(torch.nn.Module):
    """Random Fourier features of a position, and a small network on them."""

    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", 12 * torch.randn(2, 64))
        self.network = ml.models.MLP(128, 1, hidden=[64, 64])

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions @ self.frequencies
        return self.network(torch.cat([angles.sin(), angles.cos()], 1))


def as_tasks(images: Tensor) -> ml.Task:
    """Each image is a task, whose support set and queries are both all its pixels."""
    positions, pixels = GRID.expand(len(images), -1, -1), images.unsqueeze(-1)
    return ml.Task(positions, pixels, positions, pixels)


@torch.no_grad()
def fitted(algorithm: ml.Algorithm, images: Tensor, steps: int) -> Tensor:
    weights = (algorithm.adapt(GRID, image.unsqueeze(-1), steps=steps) for image in images)
    return torch.stack([algorithm.predict(GRID, each).flatten() for each in weights])


def psnr(found: Tensor, images: Tensor) -> float:
    return float(-10 * (found - images).square().mean(1).log10().mean().nan_to_num(100))


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=fashion_mnist.FOLDER_HELP)
    parser.add_argument("--steps", type=int, default=1500, help="outer steps")
    parser.add_argument("--test", type=int, default=100, help="test images")
    parser.add_argument("--out", type=Path, default=Path("runs/neural_field.png"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    train, test = (fashion_mnist.read(options.data, part)[0] for part in ("train", "t10k"))
    random_start, test = Field(), test[: options.test]
    learnt = ml.MetaSGD(copy.deepcopy(random_start), loss=F.mse_loss, lr=0.1, steps=2)
    rates = list(learnt.rate_offsets.parameters())
    groups = [{"params": learnt.model.parameters()}, {"params": rates, "lr": 0.03}]
    optimizer = torch.optim.Adam(groups, 0.002)  # type: ignore[arg-type]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    meta_gradient = ml.MetaGradient(learnt, expected_calls=options.steps)
    for _ in range(options.steps):
        optimizer.zero_grad()
        meta_gradient(as_tasks(train[torch.randint(len(train), [4])]))
        torch.nn.utils.clip_grad_norm_(learnt.parameters(), 0.1)
        optimizer.step()
        schedule.step()

    def ordinary(steps: int) -> Tensor:
        """Adam from the random start, at the rate that is best on training images."""
        tried = [
            ml.MAML(random_start, loss=F.mse_loss, rule="adam", lr=lr) for lr in (0.003, 0.01, 0.03)
        ]
        best = max(tried, key=lambda each: psnr(fitted(each, train[:4], steps), train[:4]))
        return fitted(best, test, steps)

    rows = {
        "the meta-learned start": fitted(learnt, test, 0),
        "2 steps from it": fitted(learnt, test, 2),
        "2 steps from an ordinary start": ordinary(2),
        "20 steps from an ordinary start": ordinary(20),
    }
    results = {name: psnr(found, test) for name, found in rows.items()}
    for name, value in results.items():
        print(f"{value:.1f} dB  {name}")
    shown = torch.cat([images[:10] for images in (test, *rows.values())]).clamp(0, 1)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    enlarged = F.interpolate(shown.view(-1, 1, 28, 28), scale_factor=2)
    save_image(enlarged, options.out, nrow=len(test[:10]))
    return results


if __name__ == "__main__":
    main()
