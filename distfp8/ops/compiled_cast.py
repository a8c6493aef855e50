"""`Quantize` in a compiled graph. Importing this module imports the compiler.

A graph does not know the recipe, and so not the parts of a `Float8Tensor`. It gets the decoded values.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.compile.compiler_state import handle_to
from distfp8.compile.effects import TAGS
from distfp8.linear.compiled import _begin, _blank_handle, _finish, _object_of, refuse_export
from distfp8.linear.state import LinearState
from distfp8.ops.lone_cast import cast_input, decoded, round_gradient
from distfp8.scaling import traced_context


def _copy(tensor: Tensor) -> Tensor:
    """An operator may not return its input."""
    return tensor.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("distfp8::round_input", mutates_args=(), tags=TAGS)
def _round_input(x: Tensor, begun: Tensor, forward: bool, backward: bool) -> tuple[Tensor, Tensor]:
    state, call = _object_of(begun).next_run()
    y = decoded(cast_input(state, call, x), x.shape, x.dtype) if forward and call.plan.casts else _copy(x)
    return y, handle_to((state, call))


@_round_input.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _blank_handle()


@torch.library.custom_op("distfp8::round_gradient", mutates_args=(), tags=TAGS)
def _round_gradient(dy: Tensor, ran: Tensor) -> Tensor:
    state, call = _object_of(ran)
    return round_gradient(state, call, dy) if call.plan.casts else _copy(dy)


@_round_gradient.register_fake
def _(dy: Tensor, ran: Tensor) -> Tensor:
    return dy.new_empty(dy.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rounds = inputs[3]
    ctx.save_for_backward(output[1])


def _differentiate(ctx: Any, dy: Tensor, _: Any) -> tuple[Any, ...]:
    return _round_gradient(dy, *ctx.saved_tensors) if ctx.rounds else dy, None, None, None


_round_input.register_autograd(_differentiate, setup_context=_remember)


def compiled_cast(state: LinearState, x: Tensor, forward: bool, backward: bool) -> Tensor:
    refuse_export()
    block = traced_context.innermost()
    begun = _begin(
        state.handle, list(x.shape), x.device, x.dtype, None, False, torch.is_grad_enabled(), block
    )
    y, ran = _round_input(x, begun, forward, backward)
    if block != traced_context.OUTSIDE:
        _finish(ran)
    return y
