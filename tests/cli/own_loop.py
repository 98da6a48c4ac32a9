"""A user's own training loop, for one process or for ``torchrun``. It saves what it learnt."""

import os
import weakref

import torch
import torch.distributed as dist

import metalearn as ml
from tests.cli.users_code import noisy_network


def train(rank=0, ranks=1):
    torch.manual_seed(rank)  # the first call gives every rank the first one's weights
    maml = ml.MAML(noisy_network().double(), loss=torch.nn.MSELoss(), norm="running")
    meta_gradient = ml.MetaGradient(maml, execution="loop", distributed=ranks > 1)
    optimizer, source = torch.optim.SGD(maml.parameters(), 0.01), ml.tasks.Sinusoids()
    for numbers in (range(3), range(3, 4), range(4, 9)):
        optimizer.zero_grad()
        tasks = [source.task("train", n).to(dtype=torch.float64) for n in numbers[rank::ranks]]
        metrics = meta_gradient(tasks)
        optimizer.step()
    return dict(maml.state_dict()) | metrics


if __name__ == "__main__":
    dist.init_process_group("gloo")
    group = weakref.ref(dist.group.WORLD)
    torch.save(train(dist.get_rank(), dist.get_world_size()), f"rank{os.environ['RANK']}.pt")
    dist.destroy_process_group()
    assert group() is None, "the group's threads may abort the process as Python exits"
