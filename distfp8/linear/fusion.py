"""The one autograd function. Every layer and every fused op is a call of `fused`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.linear import chain, operands, shapes
from distfp8.linear.chain import (
    FIRST_BIAS,
    FIRST_WEIGHT,
    GAIN,
    SECOND_BIAS,
    SECOND_WEIGHT,
    SHIFT,
    Activation,
    Chain,
    Layer,
    Norm,
    X,
)
from distfp8.linear.exported import exported_chain
from distfp8.linear.state import LinearState
from distfp8.linear.steps import LinearStep, NormStep, Residual
from distfp8.memory.autograd_state import will_run
from distfp8.memory.offload import is_cpu_offload_enabled, mark_activation_offload
from distfp8.memory.selective_checkpoint import unseen
from distfp8.quantization.tensor import as_matrix, plain


def linear(
    state: LinearState,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    is_first_microbatch: bool | None = None,
    fuse_wgrad: bool = False,
) -> Tensor:
    return fused(x, first=LinearStep(state, (weight,), bias, is_first_microbatch, fuse_wgrad))


def fused(
    x: Tensor,
    norm: NormStep | None = None,
    first: LinearStep | None = None,
    activation: Activation | None = None,
    second: LinearStep | None = None,
    residual: Residual | None = None,
) -> Tensor:
    """second(activation(first(norm(x)))), where any step may be left out. `second` needs `activation`.

    `residual` needs a norm, and eager mode.
    """
    x = plain(x)
    dtype = x.dtype if norm is None else shapes.norm_dtype(x, norm.weight)
    tensors: list[Any] = [as_matrix(x), None, None, None, None, None, None]
    first_shape = shape = list(x.shape)
    settings = None
    if norm is not None:
        settings, tensors[GAIN], tensors[SHIFT] = norm
    if first is not None:
        dtype, shape = shapes.linear_result(first.state, x, shape, first.weight)
        tensors[FIRST_BIAS] = first.bias
        tensors[FIRST_WEIGHT:] = first.weight
    if activation is not None:
        shape = shapes.activation_shape(shape, activation.gated)
    second_shape = shape
    if second is not None:
        dtype, shape = shapes.linear_result(second.state, x, shape, second.weight)
        tensors[SECOND_BIAS], tensors[SECOND_WEIGHT] = second.bias, second.weight[0]
    layers, inputs = (first, second), [first_shape, second_shape]
    if torch.compiler.is_dynamo_compiling():
        from distfp8.linear.compiled import compiled_chain

        return compiled_chain(tensors, settings, layers, activation, inputs, shape, dtype)
    if torch.compiler.is_exporting():
        return exported_chain(tensors, settings, layers, activation, dtype).view(shape)
    y, stream = unseen(_eager_chain, tensors, settings, layers, activation, inputs, dtype, residual)
    # Outside the function, because a view that is made inside cannot be changed in place.
    if residual is not None and stream is not None:
        residual.stream = stream.view(x.shape)
    return y if len(shape) == 2 else y.view(shape)


def _eager_chain(
    tensors: list[Any],
    norm: Norm | None,
    layers: tuple[LinearStep | None, LinearStep | None],
    activation: Activation | None,
    shapes: list[list[int]],
    dtype: torch.dtype,
    residual: Residual | None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the residual stream if that is another tensor than the input."""
    grad_enabled, device, (first, second) = torch.is_grad_enabled(), tensors[X].device, layers
    steps = Chain(
        norm,
        None if first is None else _begun(first, shapes[0], device, dtype, grad_enabled),
        activation,
        None if second is None else _begun(second, shapes[1], device, dtype, grad_enabled),
        dtype,
    )
    if residual is not None and residual.branch is not None:
        add_and_run = _FusedWithSum.apply if grad_enabled else _sum_without_graph
        return add_and_run(steps, *tensors, as_matrix(residual.branch))
    if not grad_enabled:
        return chain.forward(steps, tensors, None)[0], None
    if residual is None or not tensors[X].requires_grad:
        return _Fused.apply(steps, *tensors), None
    return _FusedWithResidual.apply(steps, *tensors)


def _begun(
    step: LinearStep, shape: list[int], device: torch.device, dtype: torch.dtype, grad_enabled: bool
) -> Layer:
    state, _, _, is_first_microbatch, fuse_wgrad = step
    return Layer(
        state, state.begin(torch.Size(shape), device, dtype, is_first_microbatch, fuse_wgrad, grad_enabled)
    )


def _forward_and_save(
    ctx: Any, steps: Chain, tensors: Sequence[Any], needs: Sequence[bool], terms: tuple[Tensor, ...] = ()
) -> Tensor:
    y, kept = chain.forward(steps, tensors, needs, terms)
    x = tensors[X] if chain.keeps_input(steps.norm, steps.first is not None, steps.activation) else None
    saved, ctx.blocks = operands.unpack(kept)
    if is_cpu_offload_enabled() and any(needs):
        activations = operands.unpack((kept.first_input, kept.activation_input, kept.second_input))[0]
        mark_activation_offload(x, *activations)
    ctx.save_for_backward(x, tensors[1], tensors[2], *saved)
    # The Parameters themselves, for their `main_grad`.
    ctx.steps, ctx.weights, ctx.needs = steps.for_backward(), tensors[SECOND_WEIGHT:], needs
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    return y


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Chain, *tensors: Any) -> Tensor:
        return _forward_and_save(ctx, steps, tensors, ctx.needs_input_grad[1:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor, residual: Tensor | None = None) -> tuple[Tensor | None, ...]:
        steps: Chain = ctx.steps
        if torch.is_grad_enabled():
            layer = steps.first or steps.second
            name = "distfp8" if layer is None else layer.state.identity.name
            raise RuntimeError(f"{name}: second derivatives (create_graph) are not supported")
        needs, saved = list(ctx.needs), ctx.saved_tensors
        for layer, position in ((steps.first, FIRST_WEIGHT), (steps.second, SECOND_WEIGHT)):
            if layer is not None and layer.call.fuses_wgrad and needs[position]:
                # A pass after other gradients would have autograd discard a wgrad, but not from main_grad.
                edge = sum(dtype is not None for dtype in ctx.dtypes[:position])
                needs[position] = will_run(ctx.next_functions[edge][0])
        tensors, kept = (*saved[:3], None, None, *ctx.weights), operands.pack(saved[3:], ctx.blocks)
        if steps.activation is not None:
            # Unless the graph is retained, `kept` is then their only owner.
            del saved
            ctx.maybe_clear_saved_tensors()
        *gradients, wgrad = chain.backward(steps, tensors, ctx.dtypes, kept, dy, needs, residual)
        return None, *gradients, *chain.split_like(wgrad, ctx.weights[1:])


class _FusedWithResidual(_Fused):
    @staticmethod
    def forward(ctx: Any, steps: Chain, *tensors: Any) -> Any:
        return _Fused.forward(ctx, steps, *tensors), tensors[X]


class _FusedWithSum(torch.autograd.Function):
    """Its last tensor is a branch, which the norm adds to the first. Both get the gradient of the sum."""

    @staticmethod
    def forward(ctx: Any, steps: Chain, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        *parameters, branch = others
        total, needs = x.new_empty(x.shape), (True, *ctx.needs_input_grad[2:-1])
        return _forward_and_save(ctx, steps, (total, *parameters), needs, (x, branch)), total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, residual: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _Fused.backward(ctx, dy, residual)
        return *gradients, gradients[1 + X]


def _sum_without_graph(steps: Chain, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *parameters, branch = others
    total = x.new_empty(x.shape)
    return chain.forward(steps, (total, *parameters), None, (x, branch))[0], total
