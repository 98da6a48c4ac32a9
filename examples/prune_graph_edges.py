"""Prune the edge mask of a small graph convolution network, in the manner of lottery tickets.

The graph has two communities, and as many misleading edges between them as true ones within. Each
edge has a trainable gate that starts at 1. Every round trains, prunes the weakest gates, and
rewinds the rest to 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import metalearn as ml

NODES, EDGES, FEATURES = 100, 1600, 4


class GraphNetwork(torch.nn.Module):
    def __init__(self, edges: Tensor) -> None:
        super().__init__()
        self.sources, self.targets = edges
        self.edge_mask = torch.nn.Parameter(torch.ones(edges.shape[1]))
        self.first, self.second = torch.nn.Linear(FEATURES, 8), torch.nn.Linear(8, 2)

    def spread(self, x: Tensor) -> Tensor:
        messages = x[self.sources] * self.edge_mask.clamp_min(0).unsqueeze(1)
        return x.index_add(0, self.targets, messages) * NODES / EDGES

    def forward(self, x: Tensor) -> Tensor:
        return self.spread(self.second(self.spread(self.first(x)).relu()))


def main() -> GraphNetwork:
    torch.manual_seed(0)
    labels = torch.arange(NODES) % 2
    edges = torch.randint(NODES, (2, EDGES))
    is_misleading = labels[edges[0]] != labels[edges[1]]
    model = GraphNetwork(edges)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    pruner = ml.Pruner(model, optimizer, include=["edge_mask"], rewind=True)

    def features() -> Tensor:
        return labels.unsqueeze(1) - 0.5 + 2 * torch.randn(NODES, FEATURES)

    for round_number in range(5):
        if round_number:
            pruner.prune(0.2, of="remaining")
        for _ in range(60):
            optimizer.zero_grad()
            F.cross_entropy(model(features()), labels).backward()
            optimizer.step()
        accuracy = (model(features()).argmax(1) == labels).float().mean()
        misleading = is_misleading[pruner.masks["edge_mask"]].float().mean()
        print(
            f"{pruner.sparsity:4.0%} pruned, {misleading:4.0%} misleading, accuracy {accuracy:.0%}"
        )
    return model


if __name__ == "__main__":
    main()
