"""The one linear function: three GEMMs that follow a plan, and the collectives around them."""

from typing import Any

import torch
from torch import Tensor

from distfp8.functional import main_grad, operands
from distfp8.functional.site import Call, LinearSite
from distfp8.quantization.caster import Caster, Copies, Operand, Request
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
    call = site.begin(weight, is_first_microbatch, fuse_wgrad)
    if torch.is_grad_enabled():
        y = _Linear.apply(as_matrix(x), weight, bias, site, call, dtype)
    else:
        # In a reentrant checkpoint, a slot with a scale of its own must find it now, for the recomputation.
        for_dgrad = call.training and len(set(call.plan.uses["weight"])) > 1
        for_wgrad = call.training and weight.requires_grad and len(set(call.plan.uses["activation"])) > 1
        y = _forward(site, call, as_matrix(x), weight, bias, dtype, for_dgrad, for_wgrad)[0]
    if x.dim() == 2:
        return y
    shape, layout = [*x.shape[:-1], y.shape[1]], site.identity.layout
    if layout.sequence_parallel and layout.mode is not None:
        shape[0] = shape[0] * layout.size if layout.mode == "column" else shape[0] // layout.size
    # Outside the function, because a view that is made inside cannot be changed in place.
    return y.view(shape)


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
    if layout.sequence_parallel and (x.dim() < 2 or (layout.mode == "row" and len(x) % layout.size)):
        raise ValueError(
            f"{layer.name}: sequence parallelism splits dimension 0 over {layout.size} ranks, "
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


def _cast_forward_operands(
    site: LinearSite,
    call: Call,
    x: Tensor,
    weight: Tensor,
    dtype: torch.dtype,
    for_dgrad: bool,
    for_wgrad: bool,
) -> tuple[Copies, Copies]:
    x_uses, weight_uses = call.plan.uses["activation"], call.plan.uses["weight"]
    caster = Caster(site.scales, call.amax_group, dtype, call.training and not call.is_replay, call.memo)
    request = Request("activation", x, x_uses, True, for_wgrad)
    if call.weight is not None:
        return caster.prepare(request)[0], call.weight
    # A later microbatch may need the transposed copy even if this one does not.
    for_dgrad = for_dgrad or (call.caches_weight and call.training)
    x_copies, weight_copies = caster.prepare(request, Request("weight", weight, weight_uses, True, for_dgrad))
    if call.caches_weight and not call.is_replay:
        site.weight_cache.put(weight, weight_uses, call.training, weight_copies)
        call.weight = weight_copies
    return x_copies, weight_copies


def _forward(
    site: LinearSite,
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    for_dgrad: bool,
    for_wgrad: bool,
) -> tuple[Tensor, Operand | None, Operand | None]:
    """The output, and what wgrad and dgrad need of the activation and the weight."""
    layout = site.identity.layout
    x_copies, weight_copies = _cast_forward_operands(site, call, x, weight, dtype, for_dgrad, for_wgrad)
    watcher = None if call.is_replay else call.watcher
    if watcher is not None:
        watcher("activation", x, x_copies)
        watcher("weight", weight, weight_copies)

    left, right = x_copies.rowwise, weight_copies.rowwise
    assert left is not None and right is not None
    if layout.gathered == "activation":
        left = operands.start_gather(left, layout)()
    if layout.partial == "output":
        y = layout.complete("output", operands.multiply(call.plan.fprop, left, right, dtype, dtype)).wait()
        if bias is not None:
            y.add_(bias)
    else:
        y = operands.multiply(
            call.plan.fprop, left, right, dtype, dtype, None if bias is None else bias.to(dtype)
        )
    if watcher is not None:
        watcher("output", y, None)
    return y, x_copies.columnwise, weight_copies.columnwise if for_dgrad else None


class _Linear(torch.autograd.Function):
    """Forward: cast, gather, fprop, reduce. Backward: dgrad and wgrad, each hiding a collective."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        site: LinearSite,
        call: Call,
        dtype: torch.dtype,
    ) -> Tensor:
        y, saved_x, saved_weight = _forward(site, call, x, weight, bias, dtype, *ctx.needs_input_grad[:2])
        *x_tensors, x_block = operands.unpack(saved_x)
        *weight_tensors, weight_block = operands.unpack(saved_weight)
        ctx.save_for_backward(*x_tensors, *weight_tensors)
        ctx.blocks = x_block, weight_block
        ctx.site, ctx.weight, ctx.dtype = site, weight, dtype
        # Not the call itself: the graph would keep its cached weight alive.
        ctx.settings = call.plan, call.amax_group, call.watcher, call.fuses_wgrad
        ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        site: LinearSite = ctx.site
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{site.identity.name}: second derivatives (create_graph=True) are not supported"
            )
        plan, amax_group, watcher, fuses_wgrad = ctx.settings
        layout, dtype = site.identity.layout, ctx.dtype
        for_dgrad, for_wgrad, for_bias = ctx.needs_input_grad[:3]
        x_data, x_scale_inv, weight_data, weight_scale_inv = ctx.saved_tensors
        x = operands.pack(x_data, x_scale_inv, ctx.blocks[0])
        weight = operands.pack(weight_data, weight_scale_inv, ctx.blocks[1])

        if plan.is_delayed:
            site.await_gradient_update()
        request = Request("gradient", dy, plan.uses["gradient"], for_dgrad, for_wgrad)
        (copies,) = Caster(site.scales, amax_group, dtype, True).prepare(request)
        if watcher is not None:
            watcher("gradient", dy, copies)
        if layout.gathered == "gradient":
            copies = operands.gather_copies(copies, layout)
        regather = None
        if x is not None and layout.gathered == "activation":
            regather = operands.start_gather(x, layout, async_op=True)

        dgrad = wgrad = None
        if weight is not None and copies.rowwise is not None:
            # A partial sum travels in the output's type, which under torch.autocast is the smaller.
            dgrad_dtype = dtype if layout.partial == "dgrad" else ctx.x_dtype
            product = operands.multiply(plan.dgrad, copies.rowwise, weight, dtype, dgrad_dtype)
            dgrad = layout.complete("dgrad", product, async_op=True)
        if x is not None and copies.columnwise is not None:
            x = x if regather is None else operands.transpose(regather())
            target = main_grad.checked(ctx.weight, site.identity.name) if fuses_wgrad else ctx.weight
            out = target if fuses_wgrad and main_grad.take_overwrite(ctx.weight) else None
            wgrad = operands.multiply(plan.wgrad, copies.columnwise, x, dtype, target.dtype, out=out)
            if watcher is not None:
                watcher("wgrad", wgrad, None)
            if fuses_wgrad:
                if out is None:
                    target.add_(wgrad)
                wgrad = main_grad.autograd_result(ctx.weight)
        bias_grad = dy.sum(0, dtype=ctx.bias_dtype) if for_bias else None
        dx = None if dgrad is None else dgrad.wait()
        if watcher is not None and dx is not None:
            watcher("dgrad", dx, None)
        return dx, wgrad, bias_grad, None, None, None
