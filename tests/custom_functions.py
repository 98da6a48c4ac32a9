"""Autograd functions, right and wrong, as users write them."""

import torch

import metalearn as ml


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        output = 1 / (1 + (-x).exp())
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        (output,) = ctx.saved_tensors
        return gradient * output * (1 - output)


class SineAndSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        ctx.scale = scale
        return scale * x.sin(), x.sign()

    @staticmethod
    def backward(ctx, by_sine, by_sign):
        assert by_sign is None
        return by_sine * ctx.scale * ctx.saved_tensors[0].cos(), None


class KeepsIntermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@ml.approximate
class DeclaredReverse(Reverse):
    pass


class ThroughNumpy(Sigmoid):
    @staticmethod
    def forward(ctx, x):
        return Sigmoid.forward(ctx, torch.from_numpy(x.detach().numpy().copy()))


def detaching(x):
    return x * x.detach()
