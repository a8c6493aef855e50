"""Runs ops and compares what comes out."""

import contextlib

import torch

import distfp8
from distfp8 import ops


def differentiate(function, inputs, parameters=(), around=contextlib.nullcontext):
    """The outputs, then the gradients of inputs and parameters, for output gradients of a fixed seed."""
    inputs, parameters = [x.detach().clone().requires_grad_() for x in inputs], list(parameters)
    for parameter in parameters:
        parameter.grad = None
    with around():
        outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    given = [torch.randn(y.shape, generator=generator, dtype=torch.float32) for y in outputs]
    torch.autograd.backward(outputs, [dy.to(y.device, y.dtype) for dy, y in zip(given, outputs, strict=True)])
    return [y.detach() for y in outputs] + [tensor.grad for tensor in inputs + parameters]


def same(ours, theirs):
    assert len(ours) == len(theirs)
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert a.dtype == b.dtype and torch.equal(a, b), position


def under(recipe):
    return lambda: distfp8.autocast(enabled=recipe is not None, recipe=recipe)


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.normal_(0.5, 0.3)
    return model


def mlp(**options):
    return randomized(
        ops.Sequential(
            ops.LayerNorm(32, **options),
            ops.Linear(32, 96, **options),
            ops.SwiGLU(),
            ops.Linear(48, 32, **options),
        )
    )


class Scale(ops.BasicOperation):
    """A user's op."""

    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(3.0))

    def op_forward(self, ctx, input_, *, prev_op_grad_output_quantizer, next_op_input_quantizer):
        ctx.save_for_backward(input_, self.factor)
        return (input_ * self.factor).to(input_.dtype)

    def op_backward(self, ctx, grad_output):
        x, factor = ctx.saved_tensors
        return grad_output * factor, [(grad_output * x).sum()]
