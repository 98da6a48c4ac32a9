"""What a user might name in ``_target_``."""

import torch

import metalearn as ml


class Network(torch.nn.Sequential):
    def __init__(self, width=4):
        super().__init__(
            torch.nn.Linear(1, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)
        )


def lines(generator, shots):
    x = torch.randn(shots + 3, 1, generator=generator)
    y = x * torch.randn(1, generator=generator)
    return ml.Task(x[:shots], y[:shots], x[shots:], y[shots:])


def broken(generator):
    raise KeyError("my own mistake")


def detached_loss(prediction, y):
    return ((prediction - y) * (prediction - y).detach()).mean()
