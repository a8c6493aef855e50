"""`ops.Quantize`."""

from typing import Any

import torch
from torch import Tensor

from distfp8.linear.call import Call
from distfp8.memory.selective_checkpoint import unseen
from distfp8.nn.module import ModuleWithScales
from distfp8.ops.lone_cast import CastState, cast_input, exported_cast, round_gradient
from distfp8.ops.operation import BasicOperation, refuse_second_derivative
from distfp8.parallel.layout import Layout
from distfp8.quantization.tensor import Float8Tensor, plain


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, state: CastState, call: Call, forward: bool, backward: bool) -> Tensor:
        ctx.state, ctx.call, ctx.rounds = state, call, backward
        return Float8Tensor(x.shape, x.dtype, cast_input(state, call, x)) if forward else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.rounds:
            refuse_second_derivative("Quantize")
            dy = round_gradient(ctx.state, ctx.call, dy)
        return dy, None, None, None, None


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
        state, directions = self._linear_state, (self._casts_forward, self._casts_backward)
        if not any(directions):
            return x
        if torch.compiler.is_dynamo_compiling():
            from distfp8.ops.compiled_cast import compiled_cast

            return compiled_cast(state, plain(x), *directions)
        if torch.compiler.is_exporting():
            return exported_cast(state, plain(x)) if self._casts_forward else x
        return unseen(self._run_eagerly, x)

    def _run_eagerly(self, x: Tensor) -> Tensor:
        call = self._linear_state.begin(x.shape, x.device, x.dtype, None, False, torch.is_grad_enabled())
        if not call.plan.casts or not (self._casts_forward or (torch.is_grad_enabled() and x.requires_grad)):
            return x
        return _Cast.apply(plain(x), self._linear_state, call, self._casts_forward, self._casts_backward)

    def extra_repr(self) -> str:
        return f"forward={self._casts_forward}, backward={self._casts_backward}"
