"""The one linear function: three GEMMs that follow a plan, and the collectives around them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.functional import main_grad, operands
from distfp8.functional.site import Call, LinearSite
from distfp8.quantization.autograd_state import will_run
from distfp8.quantization.caster import Caster, Copies, Operand, Request, transpose
from distfp8.quantization.tensor import as_matrix, plain


class _Saves(NamedTuple):
    """The tensors of which a forward pass makes the columnwise copy, for wgrad and for dgrad."""

    activation: bool
    weight: bool


def linear(
    site: LinearSite,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    is_first_microbatch: bool | None = None,
    fuse_wgrad: bool = False,
) -> Tensor:
    x = plain(x)
    call = site.begin(x.shape, weight, _checked_dtype(site, x, weight), is_first_microbatch, fuse_wgrad)
    if torch.is_grad_enabled():
        y = _Linear.apply(as_matrix(x), weight, bias, site, call)
    else:
        y = _forward(site, call, as_matrix(x), weight, bias, _saves_without_graph(call, weight))[0]
    if x.dim() == 2:
        return y
    shape, layout = [*x.shape[:-1], y.shape[1]], site.identity.layout
    if layout.sequence_parallel and layout.mode is not None:
        shape[0] = shape[0] * layout.size if layout.mode == "column" else shape[0] // layout.size
    # Outside the function, because a view that is made inside cannot be changed in place.
    return y.view(shape)


def _saves_without_graph(call: Call, weight: Tensor) -> _Saves:
    """Nothing, unless a reentrant checkpoint will need a scale that only the columnwise cast finds."""
    x_uses, weight_uses = call.plan.uses["activation"], call.plan.uses["weight"]
    return _Saves(
        call.training and weight.requires_grad and x_uses.rowwise != x_uses.columnwise,
        call.training and weight_uses.rowwise != weight_uses.columnwise,
    )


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


def _forward_operands(
    site: LinearSite, call: Call, caster: Caster, x: Tensor, weight: Tensor, saves: _Saves
) -> tuple[Copies, Copies]:
    weight_uses = call.plan.uses["weight"]
    request = Request("activation", x, call.plan.uses["activation"], True, saves.activation)
    if call.weight is not None:
        return caster.prepare(request)[0], call.weight
    # A later microbatch may need the transposed copy even if this one does not.
    both = saves.weight or (call.caches_weight and call.training)
    x_copies, weight_copies = caster.prepare(request, Request("weight", weight, weight_uses, True, both))
    if call.caches_weight and not call.is_replay:
        site.weight_cache.put(weight, weight_uses, call.training, weight_copies)
        call.weight = weight_copies
    return x_copies, weight_copies


def _forward(
    site: LinearSite, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, saves: _Saves
) -> tuple[Tensor, Operand | None, Operand | None]:
    """The output, and what backward needs of the activation and the weight."""
    layout, fprop, dtype = site.identity.layout, call.plan.fprop, call.dtype
    caster = Caster(
        site.scales, call.row, call.amax_group, dtype, call.training and not call.is_replay, call.memo
    )
    x_copies, weight_copies = _forward_operands(site, call, caster, x, weight, saves)
    watcher = None if call.is_replay else call.watcher
    if watcher is not None:
        watcher("activation", x, x_copies)
        watcher("weight", weight, weight_copies)

    left, right = x_copies.rowwise, weight_copies.rowwise
    assert left is not None and right is not None
    if layout.gathered == "activation":
        left = operands.start_gather(left, layout)()
    if layout.partial == "output":
        y = layout.complete("output", operands.multiply(fprop, left, right, dtype, dtype)).wait()
        if bias is not None:
            y.add_(bias)
    else:
        y = operands.multiply(fprop, left, right, dtype, dtype, None if bias is None else bias.to(dtype))
    y = caster.rounded("output", y, fprop.result)
    if watcher is not None:
        watcher("output", y, None)
    return y, x_copies.columnwise, weight_copies.columnwise if saves.weight else None


def _weight_gradient(
    site: LinearSite, call: Call, caster: Caster, dy: Operand, x: Operand, weight: Tensor
) -> Tensor | None:
    gemm = call.plan.wgrad
    target = main_grad.checked(weight, site.identity.name) if call.fuses_wgrad else weight
    overwrites = call.fuses_wgrad and main_grad.take_overwrite(weight)
    wgrad = operands.multiply(gemm, dy, x, call.dtype, target.dtype, out=target if overwrites else None)
    wgrad = caster.rounded("wgrad", wgrad, gemm.result)
    if call.watcher is not None:
        call.watcher("wgrad", wgrad, None)
    if not call.fuses_wgrad:
        return wgrad
    if not overwrites:
        target.add_(wgrad)
    elif wgrad is not target:
        target.copy_(wgrad)
    return main_grad.autograd_result(weight)


class _Linear(torch.autograd.Function):
    """Forward: cast, gather, fprop, reduce. Backward: dgrad and wgrad, each hiding a collective."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, site: LinearSite, call: Call
    ) -> Tensor:
        for_dgrad, for_wgrad = ctx.needs_input_grad[:2]
        y, saved_x, saved_weight = _forward(site, call, x, weight, bias, _Saves(for_wgrad, for_dgrad))
        *x_tensors, x_block = operands.unpack(saved_x)
        *weight_tensors, weight_block = operands.unpack(saved_weight)
        ctx.save_for_backward(*x_tensors, *weight_tensors)
        ctx.blocks = x_block, weight_block
        ctx.site, ctx.call, ctx.weight = site, call.for_backward(), weight
        ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        site: LinearSite = ctx.site
        call: Call = ctx.call
        if torch.is_grad_enabled():
            raise RuntimeError(f"{site.identity.name}: second derivatives (create_graph) are not supported")
        layout, plan, watcher = site.identity.layout, call.plan, call.watcher
        for_dgrad, for_wgrad, for_bias = ctx.needs_input_grad[:3]
        x_data, x_scale_inv, weight_data, weight_scale_inv = ctx.saved_tensors
        x = operands.pack(x_data, x_scale_inv, ctx.blocks[0])
        weight = operands.pack(weight_data, weight_scale_inv, ctx.blocks[1])
        if for_wgrad and call.fuses_wgrad and not will_run(ctx.next_functions[1][0]):
            # This pass is after other gradients. Autograd would discard a wgrad, but not from main_grad.
            for_wgrad, x = False, None

        if plan.is_delayed:
            site.await_gradient_update(call)
        caster = Caster(site.scales, call.row, call.amax_group, call.dtype, True)
        (copies,) = caster.prepare(Request("gradient", dy, plan.uses["gradient"], for_dgrad, for_wgrad))
        if watcher is not None:
            watcher("gradient", dy, copies)
        if layout.gathered == "gradient":
            copies = operands.gather_copies(copies, layout)
        regather = None
        if x is not None and layout.gathered == "activation":
            regather = operands.start_gather(x, layout, async_op=True)

        dgrad = dx = wgrad = None
        if weight is not None and copies.rowwise is not None:
            # A partial sum travels in the output's type, which under torch.autocast is the smaller.
            dtype = call.dtype if layout.partial == "dgrad" else ctx.x_dtype
            product = operands.multiply(plan.dgrad, copies.rowwise, weight, call.dtype, dtype)
            dgrad = layout.complete("dgrad", product, async_op=True)
        if x is not None and copies.columnwise is not None:
            x = x if regather is None else transpose(regather())
            wgrad = _weight_gradient(site, call, caster, copies.columnwise, x, ctx.weight)
        bias_grad = dy.sum(0, dtype=ctx.bias_dtype) if for_bias else None
        if dgrad is not None:
            dx = caster.rounded("dgrad", dgrad.wait(), plan.dgrad.result)
            if watcher is not None:
                watcher("dgrad", dx, None)
        return dx, wgrad, bias_grad, None, None
