"""The time of ``FastWeights``, forwards and backwards, beside a plain loop over sequences.

Without options, it measures the table of the results page.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import metalearn as ml
from benchmarks.figures import keep

RATE = 0.5


def plain_loop(
    module: torch.nn.Linear, chunk: int, keys: Tensor, values: Tensor, queries: Tensor
) -> Tensor:
    sequences = []
    for sequence in zip(keys, values, queries, strict=True):
        weights, outputs = [module.weight, module.bias], []
        for key, value, query in zip(*(part.split(chunk) for part in sequence), strict=True):
            outputs.append(F.linear(query, *weights))
            loss = F.mse_loss(F.linear(key, *weights), value)
            gradients = torch.autograd.grad(loss, weights, create_graph=True)
            weights = [w - RATE * g for w, g in zip(weights, gradients, strict=True)]
        sequences.append(torch.cat(outputs))
    return torch.stack(sequences)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--features", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--chunk", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    options, rows = parser.parse_args(arguments), []
    torch.manual_seed(0)
    for features in options.features:
        figures = measure(features, options)
        plain, ours = figures["plain loop"], figures["FastWeights"]
        row = {"Features": str(features), "Plain loop (CPU ms)": f"{plain:.0f}"}
        rows.append(row | {"`FastWeights`": f"{ours:.0f}", "Times as fast": f"{plain / ours:.1f}"})
    if options == parser.parse_args([]):
        keep("fast_weights", "fast_weights", rows)
    else:
        print(*rows, sep="\n")
    return figures


def measure(features: int, options: argparse.Namespace) -> dict[str, float]:
    """The largest difference in float64, and then median processor times in float32, in turns."""
    module, shape = torch.nn.Linear(features, features), (options.sequences, options.tokens)
    layer = ml.nn.FastWeights(module, rule=ml.inner.SGD(RATE), chunk=options.chunk).double()
    inputs = [torch.randn(*shape, features).double().requires_grad_() for _ in range(3)]
    contenders = {
        "plain loop": lambda: plain_loop(module, options.chunk, *inputs),
        "FastWeights": lambda: layer(*inputs)[0],
    }

    def both_ways(run: Callable[[], Tensor]) -> list[Tensor]:
        outputs = run()
        return [
            outputs,
            *torch.autograd.grad(outputs.square().mean(), [*inputs, *layer.parameters()]),
        ]

    def milliseconds(run: Callable[[], Tensor]) -> float:
        start = time.process_time()
        both_ways(run)
        return 1000 * (time.process_time() - start)

    pairs = zip(*map(both_ways, contenders.values()), strict=True)
    figures = {"difference": max((a - b).abs().max().item() for a, b in pairs)}
    layer.float()
    inputs = [tensor.detach().float().requires_grad_() for tensor in inputs]
    turns = [list(map(milliseconds, contenders.values())) for _ in range(options.rounds + 1)]
    medians = [statistics.median(column) for column in zip(*turns[1:], strict=True)]
    return figures | dict(zip(contenders, medians, strict=True))


if __name__ == "__main__":
    main()
