"""A norm, up to two linear layers and an activation as one autograd function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.linear import chain, operands, shapes, split_backward
from distfp8.linear.chain import FIRST_WEIGHT, SECOND_WEIGHT, Chain, ChainTensors
from distfp8.linear.exported import exported_chain
from distfp8.linear.split_backward import Layer
from distfp8.linear.steps import Activation, LinearStep, Norm, NormStep, Residual
from distfp8.memory.offload import is_cpu_offload_enabled, mark_activation_offload
from distfp8.memory.selective_checkpoint import unseen
from distfp8.quantization.tensor import as_input, as_matrix, plain


def fused(
    x: Tensor,
    norm: NormStep | None = None,
    first: LinearStep | None = None,
    activation: Activation | None = None,
    second: LinearStep | None = None,
    residual: Residual | None = None,
    fp8_input: Any = None,
    probs: Tensor | None = None,
) -> Tensor:
    """second(activation(first(norm(x)))), where any step may be left out. `second` needs `activation`.

    `residual` needs a norm, and eager mode. `fp8_input` is for a traced `ops.Quantize`, which returns decoded
    values: it is the operand behind `x`, or in a compiled graph a handle to that. `probs` multiplies each
    row of the activation between two layers.
    """
    dtype = x.dtype if norm is None else shapes.norm_dtype(x, norm.weight)
    first_shape = shape = list(x.shape)
    if first is not None:
        dtype, shape = shapes.linear_result(first.state, x, shape, first.weight)
    if activation is not None:
        shape = shapes.activation_shape(shape, activation.gated)
    second_shape = shape
    if second is not None:
        dtype, shape = shapes.linear_result(second.state, x, shape, second.weight)
    if probs is not None and probs.dtype == torch.float64 != dtype:
        probs = probs.float()  # A router may run in float64, which no kernel takes.
    settings, norm_weight, norm_bias = (None, None, None) if norm is None else norm
    tensors = ChainTensors(
        as_input(x) if norm is None and first is not None else as_matrix(plain(x)),
        None if residual is None or residual.branch is None else as_matrix(residual.branch),
        None if probs is None else probs.reshape(-1),
        norm_weight,
        norm_bias,
        None if first is None else first.bias,
        None if second is None else second.bias,
        None if second is None else second.weight[0],
        () if first is None else first.weight,
    )
    steps, inputs = (first, second), [first_shape, second_shape]
    if torch.compiler.is_dynamo_compiling():
        from distfp8.linear.compiled import compiled_chain

        return compiled_chain(tensors, settings, steps, activation, inputs, shape, dtype, fp8_input)
    if torch.compiler.is_exporting():
        return exported_chain(tensors, settings, steps, activation, dtype, fp8_input).view(shape)
    y, stream = unseen(
        _eager_chain, tensors, settings, steps, activation, inputs, dtype, residual is not None
    )
    # Outside the function, because a view that is made inside cannot be changed in place.
    if residual is not None and stream is not tensors.x:
        residual.stream = stream.view(x.shape)
    return y if len(shape) == 2 else y.view(shape)


def _eager_chain(
    tensors: ChainTensors,
    norm: Norm | None,
    steps: tuple[LinearStep | None, LinearStep | None],
    activation: Activation | None,
    input_shapes: list[list[int]],
    dtype: torch.dtype,
    has_residual: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and the residual stream."""
    grad_enabled, device, (first, second) = torch.is_grad_enabled(), tensors.x.device, steps
    first_call = first and first.prepare(torch.Size(input_shapes[0]), device, dtype, grad_enabled)
    if first and second and first_call and second.counts is first.counts is not None:
        second = second._replace(counts=first_call.groups)
    second_call = second and second.prepare(torch.Size(input_shapes[1]), device, dtype, grad_enabled)
    whole = Chain(norm, first_call, activation, second_call, dtype)
    if not grad_enabled:
        return chain.forward(whole, tensors, None)[:2]
    edges = (*tensors[:SECOND_WEIGHT], second and second.edges()[0], *(first.edges() if first else ()))
    if tensors.branch is not None or (has_residual and tensors.x.requires_grad):
        return _Fused.apply(whole, tensors, True, *edges)
    return _Fused.apply(whole, tensors, False, *edges), tensors.x


class _Fused(torch.autograd.Function):
    """`edges` are `tensors` as autograd sees them. The residual stream may be a second result."""

    @staticmethod
    def forward(ctx: Any, whole: Chain, tensors: ChainTensors, returns_stream: bool, *edges: Any) -> Any:
        ctx.needs = ctx.needs_input_grad[3:]
        y, stream, saved = chain.forward(whole, tensors, ChainTensors.from_flat(ctx.needs))
        x = stream if chain.keeps_input(whole.norm, whole.first is not None, whole.activation) else None
        if is_cpu_offload_enabled() and any(ctx.needs):
            activations = operands.flatten((saved.first_input, saved.activation_input, saved.second_input))[0]
            mark_activation_offload(x, *activations)
        flat, ctx.forms = operands.flatten(saved)
        ctx.save_for_backward(x, tensors.probs, tensors.norm_weight, tensors.norm_bias, *flat)
        ctx.chain = whole = whole.for_backward()
        # The Parameters themselves, for their `main_grad`.
        weights = (
            (SECOND_WEIGHT, whole.second, [tensors.second_weight]),
            (FIRST_WEIGHT, whole.first, tensors.first_weight),
        )
        ctx.layers = [Layer(position, call, weight) for position, call, weight in weights if call is not None]
        ctx.dtypes = ChainTensors(*[None if tensor is None else tensor.dtype for tensor in tensors[:-1]])
        ctx.inputs, ctx.first_pass = 3, None
        return (y, stream) if returns_stream else y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *split_backward.gradients(ctx, _backward, *gradients)


def _backward(
    ctx: Any,
    layers: Sequence[Layer],
    wanted: Sequence[bool],
    defers: bool,
    dy: Tensor,
    residual: Tensor | None = None,
) -> list[Any]:
    x, probs, norm_weight, norm_bias, *flat = ctx.saved_tensors
    whole, tensors = ctx.chain, ChainTensors(x, None, probs, norm_weight, norm_bias)
    for position, call, weight in layers:
        if position == FIRST_WEIGHT:
            whole, tensors = whole._replace(first=call), tensors._replace(first_weight=weight)
        else:
            whole, tensors = whole._replace(second=call), tensors._replace(second_weight=weight[0])
    saved = operands.unflatten(flat, ctx.forms)
    if whole.activation is not None:
        # Unless the graph is retained, `saved` is then their only owner.
        del flat
        ctx.maybe_clear_saved_tensors()
    found = chain.backward(
        whole, tensors, ctx.dtypes, saved, dy, ChainTensors.from_flat(wanted), residual, defers
    )
    return list(found if whole.first is not None else found[:-1])
