"""The linear function in a compiled graph. Importing this module imports the compiler.

The graph holds operators that run the very passes of eager mode, and knows only the shapes of their results.
So recipes, caches, delayed scales and the debugger work unchanged, and none of them causes a recompilation.
Decisions and saved operands go from one operator to the next on tickets.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.functional import passes
from distfp8.functional.call import Call
from distfp8.functional.passes import Needs, Saved
from distfp8.functional.site import LinearSite, update_sites
from distfp8.quantization import traced_context
from distfp8.quantization.compiler_state import redeem, ticket_for
from distfp8.quantization.effects import TAGS, effect
from distfp8.quantization.tensor import as_matrix


@dataclasses.dataclass
class _Begun:
    site: LinearSite
    call: Call
    has_run: bool = False


class _Ran(NamedTuple):
    site: LinearSite
    call: Call
    saved: Saved


def _redeemed(ticket: Tensor) -> Any:
    payload = redeem(ticket)
    if payload is None:
        raise RuntimeError(
            "a compiled distfp8 layer has lost what it saved for backward. Saved-tensor hooks that copy, "
            "such as save_on_cpu, do not work around compiled layers."
        )
    return payload


def _blank_ticket(like: Tensor) -> Tensor:
    return like.new_empty(1, dtype=torch.uint8)


def _weight(site: LinearSite, given: Tensor) -> Tensor:
    """Of a stand-in, an operator gets only the ticket."""
    return given if site.source is None or given.dim() == 2 else site.source.stand_in(given.dtype)


def _decide(
    handle: Tensor,
    shape: Sequence[int],
    where: torch.device,
    dtype: torch.dtype,
    is_first_microbatch: bool | None,
    fuse_wgrad: bool,
    grad_enabled: bool,
    block: int,
) -> Tensor:
    """An effect is never recomputed, so a checkpoint inside the graph hands the same ticket in again."""
    site, scope = _redeemed(handle)(), traced_context.scope_of(block)
    call = site.begin(torch.Size(shape), where, dtype, is_first_microbatch, fuse_wgrad, grad_enabled, scope)
    if call.memo is None and grad_enabled:
        call.memo = {}
    return ticket_for(_Begun(site, call), where)


def _decide_blank(handle: Tensor, shape: Sequence[int], where: torch.device, *_: Any) -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device=where)


_begin = effect("begin", _decide, _decide_blank)


@torch.library.custom_op("distfp8::linear", mutates_args=(), tags=TAGS)
def _linear(
    begun: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    anchor: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    needs: Sequence[bool],
    returns_wgrad: bool,
) -> tuple[Tensor, Tensor]:
    state: _Begun = _redeemed(begun)
    site, call = state.site, dataclasses.replace(state.call, is_replay=True) if state.has_run else state.call
    state.has_run = True
    wanted = Needs(*needs) if any(needs) else passes.needs_without_graph(call, site.parameter().requires_grad)
    with torch.no_grad():
        y, saved = passes.forward(site, call, x, _weight(site, weight), bias, wanted)
    # The graph reuses the memory of whatever it thinks is dead. It hands the weight in again.
    activation, weight_copy = saved if any(needs) else (None, None)
    if isinstance(activation, Tensor) and activation.untyped_storage() is x.untyped_storage():
        activation = activation.clone()
    if isinstance(weight_copy, Tensor) and weight_copy.untyped_storage() is weight.untyped_storage():
        weight_copy = None
    return y.contiguous(), ticket_for(
        _Ran(site, call.for_backward(), Saved(activation, weight_copy)), x.device
    )


@_linear.register_fake
def _(
    begun: Tensor, x: Tensor, weight: Any, bias: Any, anchor: Any, shape: Any, dtype: torch.dtype, *_: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(shape, dtype=dtype), _blank_ticket(x)


@torch.library.custom_op("distfp8::linear_backward", mutates_args=(), tags=TAGS)
def _linear_backward(
    ran: Tensor,
    dy: Tensor,
    weight: Tensor,
    x_shape: Sequence[int],
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    needs: Sequence[bool],
    returns_wgrad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    site, call, saved = _redeemed(ran)
    # The graph may hand in an alias of the Parameter, without its `main_grad`.
    weight = site.parameter() if call.fuses_wgrad else _weight(site, weight)
    with torch.no_grad():
        gradients = passes.backward(site, call, dy, saved, weight, Needs(*needs), x_dtype, bias_dtype)
    dx, wgrad, bias_grad = (_blank_ticket(dy) if found is None else found.contiguous() for found in gradients)
    return (
        dx.to(x_dtype) if needs[0] else dx,
        wgrad,
        bias_grad,
        torch.zeros(1, dtype=torch.float32, device="cpu"),
    )


@_linear_backward.register_fake
def _(
    ran: Tensor,
    dy: Tensor,
    weight: Tensor,
    x_shape: Any,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    needs: Sequence[bool],
    returns_wgrad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        dy.new_empty(x_shape, dtype=x_dtype) if needs[0] else _blank_ticket(dy),
        dy.new_empty((dy.shape[1], x_shape[1]), dtype=weight.dtype) if returns_wgrad else _blank_ticket(dy),
        dy.new_empty(dy.shape[1], dtype=bias_dtype) if needs[2] else _blank_ticket(dy),
        torch.empty(1, dtype=torch.float32, device="cpu"),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, x, weight, bias, anchor, _, _, needs, returns_wgrad = inputs
    ctx.save_for_backward(output[1], weight)
    ctx.options = list(x.shape), x.dtype, None if bias is None else bias.dtype, needs, returns_wgrad
    ctx.anchored = anchor is not None


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    ran, weight = ctx.saved_tensors
    *_, needs, returns_wgrad = ctx.options
    gradients = _linear_backward(ran, dy, weight, *ctx.options)
    given = (needs[0], returns_wgrad, needs[2], ctx.anchored)
    return (
        None,
        *(found if is_real else None for found, is_real in zip(gradients, given, strict=True)),
        *[None] * 4,
    )


def _wait_for(ran: Tensor) -> None:
    """Keeps a layer ahead of the scale update at the end of its `autocast`."""


def _update_sites(handles: list[Tensor]) -> None:
    update_sites([_redeemed(handle)() for handle in handles])


_linear.register_autograd(_differentiate, setup_context=_remember)
_finish = effect("finish", _wait_for, lambda _: None)
_update_scales = effect("update_scales", _update_sites, lambda _: None)


def linear(
    site: LinearSite,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    is_first_microbatch: bool | None,
    fuse_wgrad: bool,
) -> Tensor:
    training, block = torch.is_grad_enabled(), traced_context.innermost()
    needs = [training and tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
    returns_wgrad = needs[1] and (not fuse_wgrad or hasattr(weight, "grad_added_to_main_grad"))
    # A gradient for the anchor keeps the compiler from dropping a backward pass that returns no other.
    anchor = site.anchor if needs[1] and not returns_wgrad else None
    is_first = None if is_first_microbatch is None else bool(is_first_microbatch)
    begun = _begin(site.handle, x.shape, x.device, dtype, is_first, fuse_wgrad, training, block)
    shape, rows = site.identity.layout.output_shape(x.shape, weight.shape[0]), 1
    for size in shape[:-1]:
        rows = rows * size
    y, ran = _linear(
        begun, as_matrix(x), weight, bias, anchor, (rows, shape[-1]), dtype, needs, returns_wgrad
    )
    if block != traced_context.OUTSIDE:
        _finish(ran)
    return y.view(shape)


def update_scales(sites: list[LinearSite]) -> None:
    if sites:
        _update_scales([site.handle for site in sites])
