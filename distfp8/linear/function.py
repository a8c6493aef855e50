"""A linear layer in autograd. With a norm or an activation, `fusion.py` runs the same core."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.linear import core, operands, shapes, split_backward
from distfp8.linear.call import Call
from distfp8.linear.fusion import fused
from distfp8.linear.operands import Needs, Weight
from distfp8.linear.split_backward import Layer
from distfp8.linear.steps import LinearStep
from distfp8.memory import selective_checkpoint
from distfp8.memory.offload import is_cpu_offload_enabled, mark_activation_offload
from distfp8.quantization.tensor import as_input


def linear(x: Tensor, step: LinearStep) -> Tensor:
    if (
        torch.compiler.is_dynamo_compiling()
        or torch.compiler.is_exporting()
        or selective_checkpoint.is_active()
    ):
        return fused(x, first=step)
    grad_enabled = torch.is_grad_enabled()
    dtype, shape = shapes.linear_result(step.state, x, x.shape, step.weight)
    call = step.prepare(x.shape, x.device, dtype, grad_enabled)
    matrix = x if len(shape) == 2 else as_input(x)
    if grad_enabled:
        y = _Linear.apply(call, step.weight, matrix, step.bias, *step.edges())
    else:
        y = core.forward(call, matrix, step.weight, step.bias, operands.needs_without_graph(call))[0]
    # Outside the function, because a view that is made inside cannot be changed in place.
    return y if len(shape) == 2 else y.view(shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, weight: Weight, x: Tensor, bias: Tensor | None, *edges: Tensor
    ) -> Tensor:
        needs = ctx.needs = ctx.needs_input_grad[2:]
        y, saved = core.forward(call, x, weight, bias, Needs(needs[0], any(needs[2:]), needs[1]))
        if is_cpu_offload_enabled() and any(needs):
            mark_activation_offload(*operands.flatten([saved.activation])[0])
        tensors, ctx.forms = operands.flatten(saved)
        ctx.save_for_backward(*tensors)
        ctx.layers, ctx.dtypes = (
            [Layer(2, call.for_backward(), weight)],
            (x.dtype, None if bias is None else bias.dtype),
        )
        ctx.inputs, ctx.first_pass = 1, None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *split_backward.gradients(ctx, _backward, dy)


def _backward(
    ctx: Any, layers: Sequence[Layer], wanted: Sequence[bool], defers: bool, dy: Tensor
) -> list[Any]:
    (_, call, weight), (x_dtype, bias_dtype) = layers[0], ctx.dtypes
    needs, saved = (
        Needs(wanted[0], any(wanted[2:]), wanted[1]),
        core.Saved(*operands.unflatten(ctx.saved_tensors, ctx.forms)),
    )
    gradient, bias_gradient = operands.cast_gradient(call, dy, needs, bias_dtype)
    dx, wgrad = core.backward(call, gradient, saved, weight, needs, x_dtype, defers)
    return [dx, bias_gradient, wgrad]
