"""The one autograd function. Every layer and every fused op is a call of `fused`."""

from typing import Any

import torch
from torch import Tensor

from distfp8.functional import chain, checks, operands
from distfp8.functional.chain import FIRST_WEIGHT, SECOND_WEIGHT, Activation, Chain, Kept, Layer, X
from distfp8.functional.offload import is_cpu_offload_enabled, mark_activation_offload
from distfp8.functional.site import LinearSite
from distfp8.functional.steps import LinearStep, NormStep
from distfp8.quantization.autograd_state import will_run
from distfp8.quantization.tensor import as_matrix, plain


def linear(
    site: LinearSite,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    is_first_microbatch: bool | None = None,
    fuse_wgrad: bool = False,
) -> Tensor:
    return fused(x, first=LinearStep(site, (weight,), bias, is_first_microbatch, fuse_wgrad))


def fused(
    x: Tensor,
    norm: NormStep | None = None,
    first: LinearStep | None = None,
    activation: Activation | None = None,
    second: LinearStep | None = None,
) -> Tensor:
    """second(activation(first(norm(x)))), where any step may be left out. `second` needs `activation`."""
    x = plain(x)
    dtype = x.dtype if norm is None else checks.norm_dtype(x, norm.weight)
    shape, inputs = list(x.shape), []
    for gate, step in ((None, first), (activation, second)):
        if gate is not None:
            shape = checks.activation_shape(shape, gate.gated)
        inputs.append(shape)
        if step is not None:
            dtype = checks.linear_dtype(step.site, x, shape, step.weight[0])
            shape = step.site.identity.layout.output_shape(
                shape, sum([part.shape[0] for part in step.weight])
            )
    tensors = [
        as_matrix(x),
        *((None, None) if norm is None else (norm.weight, norm.bias)),
        None if first is None else first.bias,
        *((None, None) if second is None else (second.bias, second.weight[0])),
        *((None,) if first is None else first.weight),
    ]
    settings = None if norm is None else norm.settings
    if torch.compiler.is_dynamo_compiling():
        from distfp8.functional.compiled import compiled_chain

        return compiled_chain(tensors, settings, (first, second), activation, inputs, shape, dtype)
    grad_enabled = torch.is_grad_enabled()
    layers = [
        _begun(step, size, x.device, dtype, grad_enabled)
        for step, size in zip((first, second), inputs, strict=True)
    ]
    steps = Chain(settings, layers[0], activation, layers[1], dtype)
    y = _Fused.apply(steps, *tensors) if grad_enabled else chain.forward(steps, tensors, None)[0]
    # Outside the function, because a view that is made inside cannot be changed in place.
    return y if len(shape) == 2 else y.view(shape)


def _begun(
    step: LinearStep | None, shape: list[int], device: torch.device, dtype: torch.dtype, grad_enabled: bool
) -> Layer | None:
    if step is None:
        return None
    site, _, _, is_first_microbatch, fuse_wgrad = step
    return Layer(
        site, site.begin(torch.Size(shape), device, dtype, is_first_microbatch, fuse_wgrad, grad_enabled)
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Chain, *tensors: Any) -> Tensor:
        needs = ctx.needs_input_grad[1:]
        y, kept = chain.forward(steps, tensors, needs)
        x = tensors[X] if chain.keeps_input(steps.norm, steps.first is not None, steps.activation) else None
        saved, ctx.blocks = operands.unpack(kept)
        if is_cpu_offload_enabled() and any(needs):
            activations = operands.unpack((kept.first_input, kept.activation_input, kept.second_input))[0]
            mark_activation_offload(x, *activations)
        ctx.save_for_backward(x, tensors[1], tensors[2], *saved)
        # The Parameters themselves, for their `main_grad`.
        ctx.steps, ctx.weights = steps.for_backward(), tensors[SECOND_WEIGHT:]
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        steps: Chain = ctx.steps
        if torch.is_grad_enabled():
            layer = steps.first or steps.second
            name = "distfp8" if layer is None else layer.site.identity.name
            raise RuntimeError(f"{name}: second derivatives (create_graph) are not supported")
        needs, saved = list(ctx.needs_input_grad[1:]), ctx.saved_tensors
        for layer, position in ((steps.first, FIRST_WEIGHT), (steps.second, SECOND_WEIGHT)):
            if layer is not None and layer.call.fuses_wgrad and needs[position]:
                # A pass after other gradients would have autograd discard a wgrad, but not from main_grad.
                edge = sum(dtype is not None for dtype in ctx.dtypes[:position])
                needs[position] = will_run(ctx.next_functions[edge][0])
        tensors, kept = (*saved[:3], None, None, *ctx.weights), Kept(*operands.pack(saved[3:], ctx.blocks))
        *gradients, wgrad = chain.backward(steps, tensors, ctx.dtypes, kept, dy, needs)
        return None, *gradients, *chain.split_like(wgrad, ctx.weights[1:])
