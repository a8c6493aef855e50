"""`ops.Quantize`."""

from typing import Any

import torch
from torch import Tensor

from distfp8.compile.compiler_state import is_traced
from distfp8.linear.call import Call
from distfp8.memory.selective_checkpoint import unseen
from distfp8.nn.module import ModuleWithScales
from distfp8.ops.lone_cast import CastState, cast_input, casts, decoded, exported_cast, round_gradient
from distfp8.ops.operation import BasicOperation, refuse_second_derivative
from distfp8.parallel.layout import Layout
from distfp8.quantization.tensor import Float8Tensor, plain


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, forward: bool, backward: bool) -> Tensor:
        ctx.call, ctx.rounds = call, backward
        if not forward:
            return x.view_as(x)
        operand = cast_input(call, x)
        return decoded(operand, x) if isinstance(operand, Tensor) else Float8Tensor(x.shape, x.dtype, operand)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.rounds:
            refuse_second_derivative("Quantize")
            dy = round_gradient(ctx.call, dy)
        return dy, None, None, None


class Quantize(ModuleWithScales, BasicOperation):
    """Inside `autocast`, casts as the recipe casts a layer's input and, with `backward`, its gradient.

    Outside it is the identity. It is no `Fp8Module`, so `convert` leaves it that way.
    """

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self._casts_forward, self._casts_backward = bool(forward), bool(backward)
        self._linear_state = CastState("Quantize", 0, 0, Layout(None, False, None))
        self._linear_states = (self._linear_state,)

    def _run(self, x: Tensor) -> Tensor:
        if not (self._casts_forward or self._casts_backward):
            return x
        return self._run_traced(x)[0] if is_traced() else unseen(self._run_eagerly, x)

    def _run_traced(self, x: Tensor) -> tuple[Tensor, Any]:
        """The decoded values, and the `fp8_input` for a linear op that follows."""
        if torch.compiler.is_dynamo_compiling():
            from distfp8.ops.compiled_cast import compiled_cast

            return compiled_cast(self._linear_state, plain(x), self._casts_forward, self._casts_backward)
        return exported_cast(self._linear_state, plain(x)) if self._casts_forward else (x, None)

    def _run_eagerly(self, x: Tensor) -> Tensor:
        call = self._linear_state.prepare(x.shape, x.device, x.dtype, torch.is_grad_enabled())
        forward = self._casts_forward and casts(call, "activation")
        backward = self._casts_backward and casts(call, "gradient")
        if not (forward or (backward and torch.is_grad_enabled() and x.requires_grad)):
            return x
        return _Cast.apply(plain(x), call, forward, backward)

    def extra_repr(self) -> str:
        return f"forward={self._casts_forward}, backward={self._casts_backward}"
