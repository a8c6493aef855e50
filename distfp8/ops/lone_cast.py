"""A cast by the recipe with no GEMM after it, and the same for its gradient."""

import torch
from torch import Tensor

from distfp8.linear.call import Call
from distfp8.linear.exported import exported_call, for_inference
from distfp8.linear.state import LinearState
from distfp8.quantization.plan import Uses
from distfp8.quantization.tensor import as_matrix, plain
from distfp8.scaling.caster import Caster, Request
from distfp8_kernels import QuantizedMatrix

_NO_WEIGHT = (
    "ops.Quantize evaluates with the scales of a load or a copy, and cannot tell whether the weights before "
    "it have changed since. If they have, as in an average, call distfp8.reset_scales(model)."
)


class CastState(LinearState):
    """Has a layer's delayed scales, and its memory of what a checkpoint repeats."""

    is_watched = False

    def _follow_weight(self, call: Call) -> None:
        if self.scales.weight.others_have_trained():
            self.identity.notify(_NO_WEIGHT)


def _cast(caster: Caster, call: Call, name: str, tensor: Tensor) -> QuantizedMatrix:
    uses = Uses(call.plan.uses[name].rowwise, None)
    operand = caster.prepare(Request(name, as_matrix(tensor), uses, True, False))[0].rowwise
    assert isinstance(operand, QuantizedMatrix)
    return operand


def cast_input(state: LinearState, call: Call, x: Tensor) -> QuantizedMatrix:
    records = call.training and not call.is_replay
    caster = Caster(state.scales, call.row, call.amax_group, x.dtype, records, call.memo)
    return _cast(caster, call, "activation", x)


def exported_cast(state: LinearState, x: Tensor) -> Tensor:
    """Decoded again, since a program that is loaded elsewhere has no `Float8Tensor`."""
    (detached,), call = for_inference([x]), exported_call(state, x.dtype)
    return decoded(cast_input(state, call, detached), x.shape, x.dtype) if call.plan.casts else x


def round_gradient(state: LinearState, call: Call, dy: Tensor) -> Tensor:
    """In high precision again, because any backward function may be the next to read it."""
    if call.plan.is_delayed:
        state.await_gradient_update(call)
    caster = Caster(state.scales, call.row, call.amax_group, dy.dtype, True)
    return decoded(_cast(caster, call, "gradient", plain(dy)), dy.shape, dy.dtype)


def decoded(matrix: QuantizedMatrix, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return matrix.dequantize(dtype).reshape(shape).contiguous()
