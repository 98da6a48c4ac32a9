"""Small tasks, and references that use nothing of metalearn's."""

import numpy as np
import torch
from PIL import Image
from torch.func import functional_call

import metalearn as ml
from metalearn.cli.composition import CONFIGS
from metalearn.deploy.ridge_head import Examples, fit_ridge_head


def regression_tasks(count=3, features=2, shots=4, queries=3, outputs=1):
    shapes = (shots, features), (shots, outputs), (queries, features), (queries, outputs)
    fields = (torch.randn(count, *shape, dtype=torch.float64) for shape in shapes)
    return ml.Task(*fields, key=torch.arange(count))


def class_tasks(shape, count=3, ways=3, shots=2):
    labels = torch.arange(ways).repeat(count, shots)
    support, query = torch.randn(2, count, ways * shots, *shape, dtype=torch.float64)
    return ml.Task(support, labels, query, labels, ways=ways, key=torch.arange(count))


def tanh_network(*middle, width=5):
    layers = ml.nn.Linear(2, width), *middle, torch.nn.Tanh(), ml.nn.Linear(width, 1)
    return ml.nn.Sequential(*layers).double()


def small_convnet(**options):
    return ml.nn.Sequential(
        ml.nn.Conv2d(1, 3, 3, padding=1),
        ml.nn.BatchNorm2d(3, **options),
        torch.nn.Tanh(),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        ml.nn.Linear(12, 3),
    ).double()


def gradients_of(module):
    return {
        name: None if p.grad is None else p.grad.clone() for name, p in module.named_parameters()
    }


def meta_gradient(algorithm, tasks, execution="loop", **options):
    algorithm.zero_grad()
    metrics = ml.MetaGradient(algorithm, execution=execution, **options)(tasks)
    return gradients_of(algorithm) | metrics


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_matches_loop(algorithm, tasks, execution="batched", **options):
    expected = meta_gradient(algorithm, tasks)
    assert_same(meta_gradient(algorithm, tasks, execution, **options), expected)


def assert_matches_finite_differences(algorithm, task, entries=4):
    """Central differences along the first few entries of each parameter."""
    algorithm.zero_grad()
    algorithm(task).backward()
    for name, parameter in algorithm.named_parameters():
        values = parameter.data.view(-1)
        for place in range(min(entries, len(values)) if parameter.requires_grad else 0):
            centre, sides = values[place].item(), []
            for shift in (1e-6, -1e-6):
                values[place] = centre + shift
                sides.append(algorithm(task).item())
            values[place] = centre
            found = 0.0 if parameter.grad is None else parameter.grad.reshape(-1)[place].item()
            expected = (sides[0] - sides[1]) / 2e-6
            assert abs(found - expected) < 1e-6 * max(1, abs(expected)), (name, found, expected)


def plain_maml(model, loss, task, lr, steps, first_order=False):
    """The query loss of MAML, in plain torch."""
    weights = dict(model.named_parameters())
    for _ in range(steps):
        inner = loss(functional_call(model, weights, task.support_x), task.support_y)
        found = torch.autograd.grad(inner, list(weights.values()), create_graph=not first_order)
        weights = {n: w - lr * g for (n, w), g in zip(weights.items(), found, strict=True)}
    return loss(functional_call(model, weights, task.query_x), task.query_y)


def write_omniglot(root):
    """Omniglot's unpacked layout, with 8 alphabets of 6 characters and 4 random drawings each."""
    generator = np.random.default_rng(0)
    for alphabet in range(8):
        part = "images_background" if alphabet < 6 else "images_evaluation"
        for character in range(1, 7):
            folder = root / part / f"Alphabet_{alphabet}" / f"character{character:02}"
            folder.mkdir(parents=True)
            pattern = generator.random((7, 7)) < 0.7
            for drawer in range(4):
                drawing = np.kron(pattern ^ (generator.random((7, 7)) < 0.05), np.ones((15, 15)))
                Image.fromarray(drawing.astype(bool)).save(folder / f"0001_{drawer:02}.png")
    return root


class Clusters(ml.tasks.TaskSource):
    """Classes that differ in two of six inputs. A model must learn to ignore the others."""

    class_names = tuple(range(30))

    def __init__(self, ways=3, shots=1):
        self.labels = torch.arange(ways).repeat(2 * shots)
        self.centres = 1.5 * torch.randn(30, 2, generator=torch.Generator().manual_seed(0))

    def build(self, split, keys):
        return ml.Task.stack([self.one(key) for key in keys.tolist()])

    def one(self, key):
        generator, ways = torch.Generator().manual_seed(key), int(self.labels.max()) + 1
        classes = torch.randperm(30, generator=generator)[:ways]
        x = torch.randn(len(self.labels), 6, generator=generator)
        x[:, :2] = 0.05 * x[:, :2] + self.centres[classes[self.labels]]
        x[:, 2:] *= 2
        (support, query), (y, _) = x.chunk(2), self.labels.chunk(2)
        return ml.Task(support, y, query, y, ways=ways, key=key, extras={"classes": classes})


def supervised_algorithms():
    """The options of ``algorithm=`` that learn from examples. ``tests/rl`` covers the others."""
    files = sorted(CONFIGS.glob("algorithm/*.yaml"))
    return [path.stem for path in files if "metalearn.rl." not in path.read_text("utf-8")]


def fitted_ridge(features, y, target, names=None):
    """A ridge head's fit to examples that have no near-copies."""
    return fit_ridge_head(Examples(features, y, names), target, torch.arange(len(y)))
