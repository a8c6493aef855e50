"""Backward in two passes, the input's gradient first, as zero-bubble pipeline schedules run it.

The first pass casts the gradient, logs it, and leaves the work for wgrad on the autograd node. The second
finds it there. Where it cannot be sure of the same gradient it casts again, and leaves no second trace.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import _compat
from distfp8.linear import core
from distfp8.linear.call import Call
from distfp8.linear.operands import Weight
from distfp8.linear.weights import main_grad
from distfp8.linear.weights.wgrad_queue import split_like
from distfp8.parallel.collectives import all_reduce_max


class Layer(NamedTuple):
    """A linear layer of an autograd node. Its weight's parts are the node's tensors from `position` on."""

    position: int
    call: Call
    weight: Weight


class _FirstPass(NamedTuple):
    dy: Tensor
    version: int
    layers: list[Layer]
    # With a function in the place of each weight's.
    gradients: list[Any]


# (ctx, layers, the gradients that are wanted, whether to defer wgrad, the outputs' gradients) -> a gradient
# for each of the node's tensors. The list ends with one for all parts of the last weight.
Backward = Callable[..., list[Any]]


def gradients(ctx: Any, backward: Backward, dy: Tensor, *others: Tensor) -> list[Tensor | None]:
    """For the tensors of an autograd node: `ctx.inputs` activations, then the parameters of `ctx.layers`."""
    layers, first, ctx.first_pass = ctx.layers, ctx.first_pass, None
    if torch.is_grad_enabled():
        name = layers[0].call.name if layers else "distfp8"
        raise RuntimeError(f"{name}: second derivatives (create_graph) are not supported")
    if _compat.wants_all_gradients():
        found = backward(ctx, layers, ctx.needs, False, dy, *others)
    elif first is None and not _compat.keeps_graph():
        # Asking is slow. Autograd discards a gradient that nobody wants, but not from `main_grad`.
        asked = [
            at + part
            for at, call, weight in layers
            if call.fuses_wgrad and call.wgrad_queue is None
            for part in range(len(weight))
        ]
        found = backward(ctx, layers, _wanted(ctx, asked) if asked else ctx.needs, False, dy, *others)
    else:
        found = _partial_pass(ctx, backward, first, dy, others)
    if layers and len(layers[-1].weight) > 1:
        found[-1:] = split_like(found[-1], layers[-1].weight)
    return found


def _wanted(ctx: Any, asked: Sequence[int]) -> list[bool]:
    """`ctx.needs`, less those at the positions `asked` that the running pass has no use for."""
    nodes = iter([node for node, _ in ctx.next_functions if node is not None])
    edges = [next(nodes) if need else None for need in ctx.needs]
    return [edge is not None and (at not in asked or _compat.will_run(edge)) for at, edge in enumerate(edges)]


def _partial_pass(
    ctx: Any, backward: Backward, first: _FirstPass | None, dy: Tensor, others: Sequence[Tensor]
) -> list[Any]:
    layers, inputs = ctx.layers, range(ctx.inputs)
    # These do not go through autograd, so no pass can ask for them.
    queued = [
        at + part
        for at, call, weight in layers
        if call.wgrad_queue is not None
        for part in range(len(weight))
    ]
    parameters = [at for at in range(ctx.inputs, len(ctx.needs)) if ctx.needs[at] and at not in queued]
    wanted = _wanted(ctx, [*inputs, *parameters])
    wants_input, wants_parameter = (any(wanted[at] for at in some) for some in (inputs, parameters))
    if wants_input and not wants_parameter and (layers or parameters) and _compat.keeps_graph():
        return _first_pass(ctx, backward, dy, others)
    if first is None:
        return backward(ctx, layers, wanted, False, dy, *others)

    is_same = _is_same_gradient(first, dy)
    wanted = [is_wanted and at not in queued for at, is_wanted in enumerate(wanted)]
    if is_same and not wants_input:
        found = first.gradients
        for at, _, weight in layers:
            found[at] = found[at]() if found[at] is not None and any(wanted[at : at + len(weight)]) else None
    else:
        again = [layer._replace(call=_second_pass(layer.call, is_same)) for layer in first.layers]
        found = backward(ctx, again, wanted, False, dy, *others)
    for at, call, weight in layers:
        if call.fuses_wgrad and any(wanted[at : at + len(weight)]):
            found[at] = main_grad.empty_gradient(weight).zero_()  # `autograd.grad` insists on a result.
    return found


def _first_pass(ctx: Any, backward: Backward, dy: Tensor, others: Sequence[Tensor]) -> list[Any]:
    layers = [layer._replace(call=replace(layer.call, gradient_scales={})) for layer in ctx.layers]
    found = backward(ctx, layers, ctx.needs, True, dy, *others)
    kept = [core.later(each) if isinstance(each, core.WgradWork) else each for each in found[ctx.inputs :]]
    ctx.first_pass = _FirstPass(dy, dy._version, layers, [None] * ctx.inputs + kept)
    return found[: ctx.inputs] + [None] * len(kept)


def _is_same_gradient(first: _FirstPass, dy: Tensor) -> bool:
    """On a GPU only the same memory counts, because comparing values would make the host wait."""
    if first.dy._version != first.version:
        return False
    places = [(id(each.untyped_storage()), each.storage_offset(), each.stride()) for each in (first.dy, dy)]
    if places[0] == places[1] or not dy.is_cpu:
        return places[0] == places[1]
    differs = torch.tensor([float(not torch.equal(first.dy, dy))], device="cpu")
    for _, call, _ in first.layers[:1]:
        # Ranks that would cast again together must decide together.
        layout = call.layout
        if (
            layout.group is not None
            and layout.split_axes
            and (layout.mode or any(c.may_span_tp for c in call.plan.casts))
        ):
            all_reduce_max(differs, layout.group)
    return not differs


def _second_pass(call: Call, is_same: bool) -> Call:
    watchers = {name: watcher for name, watcher in (call.watchers or {}).items() if name == "wgrad"}
    call = replace(call, watchers=watchers, is_second_pass=True)
    if is_same:
        return call
    # No history knows this gradient, so it gives its own scale.
    plan = call.plan.with_casts(lambda name, cast: cast.measuring if name == "gradient" else cast)
    return replace(call, plan=plan, gradient_scales=None)
