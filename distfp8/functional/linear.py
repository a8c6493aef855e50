"""The one linear function: checks its input, and joins the two passes to autograd."""

from typing import Any

import torch
from torch import Tensor

from distfp8.functional import operands, passes
from distfp8.functional.call import Call
from distfp8.functional.passes import Needs, Saved
from distfp8.functional.site import LinearSite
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
    x = plain(x)
    dtype = _checked_dtype(site, x, weight)
    if torch.compiler.is_dynamo_compiling():
        from distfp8.functional import compiled

        return compiled.linear(site, x, weight, bias, dtype, is_first_microbatch, fuse_wgrad)
    grad_enabled = torch.is_grad_enabled()
    call = site.begin(x.shape, x.device, dtype, is_first_microbatch, fuse_wgrad, grad_enabled)
    if grad_enabled:
        y = _Linear.apply(as_matrix(x), weight, bias, site, call)
    else:
        needs = passes.needs_without_graph(call, weight.requires_grad)
        y = passes.forward(site, call, as_matrix(x), weight, bias, needs)[0]
    # Outside the function, because a view that is made inside cannot be changed in place.
    return y if x.dim() == 2 else y.view(site.identity.layout.output_shape(x.shape, y.shape[1]))


def _checked_dtype(site: LinearSite, x: Tensor, weight: Tensor) -> torch.dtype:
    """The type of the output, once it is clear that the input fits."""
    layer, layout = site.identity, site.identity.layout
    if not x.dim() or x.shape[-1] != weight.shape[1]:
        share = f" ({layer.in_features} over {layout.size} ranks)" if layout.mode == "row" else ""
        raise ValueError(
            f"{layer.name}: the input has shape {tuple(x.shape)}, but its last dimension must be "
            f"{weight.shape[1]}{share}"
        )
    if x.device != weight.device:
        raise ValueError(f"{layer.name}: the input is on {x.device}, but the weight on {weight.device}")
    dim = layout.sequence_dim
    if layout.sequence_parallel and (
        x.dim() < dim + 2 or (layout.mode == "row" and x.shape[dim] % layout.size)
    ):
        raise ValueError(
            f"{layer.name}: sequence parallelism splits dimension {dim} over {layout.size} ranks, "
            f"which shape {tuple(x.shape)} does not allow"
        )
    device_type = x.device.type
    autocasts = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if autocasts and x.is_floating_point() and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(device_type)
    if x.dtype != weight.dtype:
        raise TypeError(
            f"{layer.name}: the input is {x.dtype}, but the weight {weight.dtype}; convert one or use "
            "torch.autocast"
        )
    return x.dtype


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, site: LinearSite, call: Call
    ) -> Tensor:
        y, saved = passes.forward(site, call, x, weight, bias, Needs(*ctx.needs_input_grad[:3]))
        tensors, ctx.blocks = operands.unpack(saved)
        ctx.save_for_backward(*tensors)
        ctx.site, ctx.call, ctx.weight = site, call.for_backward(), weight
        ctx.dtypes = x.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            name = ctx.site.identity.name
            raise RuntimeError(f"{name}: second derivatives (create_graph) are not supported")
        needs, saved = Needs(*ctx.needs_input_grad[:3]), Saved(*operands.pack(ctx.saved_tensors, ctx.blocks))
        if needs.weight and ctx.call.fuses_wgrad and not will_run(ctx.next_functions[1][0]):
            # This pass is after other gradients. Autograd would discard a wgrad, but not from main_grad.
            needs = needs._replace(weight=False)
        return *passes.backward(ctx.site, ctx.call, dy, saved, ctx.weight, needs, *ctx.dtypes), None, None
