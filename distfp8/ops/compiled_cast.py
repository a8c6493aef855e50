"""`Quantize` in a compiled graph. Importing this module imports the compiler.

A graph does not know the recipe, and so not the parts of a `Float8Tensor`. It gets the decoded values.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.compile.backward import register_backward
from distfp8.compile.compiler_state import handle_to
from distfp8.compile.effects import TAGS
from distfp8.linear.compiled import _blank_handle, _finish, _object_of, _prepare, refuse_export
from distfp8.linear.state import LinearState
from distfp8.ops.lone_cast import cast_input, casts, decoded, round_gradient
from distfp8.scaling import traced_autocast
from distfp8_kernels import QuantizedMatrix


@torch.library.custom_op("distfp8::round_input", mutates_args=(), tags=TAGS)
def _round_input(x: Tensor, prepared: Tensor, forward: bool, backward: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The decoded values, and handles to the call and to the operand."""
    call = _object_of(prepared).next_run()
    operand = cast_input(call, x) if forward and casts(call, "activation") else x
    return (
        decoded(operand, x),
        handle_to(call),
        handle_to(operand if isinstance(operand, QuantizedMatrix) else ()),
    )


@_round_input.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), _blank_handle(), _blank_handle()


@torch.library.custom_op("distfp8::round_gradient", mutates_args=(), tags=TAGS)
def _round_gradient(dy: Tensor, ran: Tensor) -> Tensor:
    call = _object_of(ran)
    return round_gradient(call, dy) if casts(call, "gradient") else decoded(dy, dy)


def _backward(dy: Tensor, ran: Tensor, rounds: bool) -> Tensor:
    return _round_gradient(dy, ran) if rounds else dy


_round_gradient.register_fake(lambda dy, ran: dy.new_empty(dy.shape))
register_backward(_round_input, _backward, lambda inputs, output: (output[1], inputs[3]))


def compiled_cast(state: LinearState, x: Tensor, forward: bool, backward: bool) -> tuple[Tensor, Tensor]:
    refuse_export()
    block = traced_autocast.innermost()
    prepared = _prepare(
        state.handle,
        list(x.shape),
        x.device,
        x.dtype,
        torch.is_grad_enabled(),
        None,
        False,
        False,
        None,
        block,
    )
    y, ran, operand = _round_input(x, prepared, forward, backward)
    if block != traced_autocast.OUTSIDE:
        _finish(ran)
    return y, operand
