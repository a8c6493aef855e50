"""A cast by the recipe with no GEMM after it, and the same for its gradient."""

from torch import Tensor

from distfp8.linear.call import Call
from distfp8.linear.exported import exported_call, for_inference
from distfp8.linear.state import LinearState
from distfp8.quantization.plan import Uses
from distfp8.quantization.tensor import as_matrix, plain
from distfp8.scaling.caster import Caster
from distfp8.scaling.delayed.updates import await_gradient
from distfp8.scaling.requests import Request
from distfp8_kernels import Operand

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


def _cast(caster: Caster, call: Call, name: str, tensor: Tensor) -> Operand:
    request = Request(name, as_matrix(tensor), Uses(call.plan.uses[name].rowwise, None), True, False)
    operand = caster.quantize(request)[0].rowwise
    assert operand is not None
    return operand


def casts(call: Call, name: str) -> bool:
    return call.plan.uses[name].rowwise is not None


def cast_input(call: Call, x: Tensor) -> Operand:
    return _cast(call.caster(call.training and not call.is_replay, call.saved_scales), call, "activation", x)


def exported_cast(state: LinearState, x: Tensor) -> tuple[Tensor, Operand | None]:
    """Decoded again, since a program that is loaded elsewhere has no `Float8Tensor`."""
    (detached,), call = for_inference([x]), exported_call(state, x.dtype)
    operand = cast_input(call, detached) if casts(call, "activation") else None
    return x if operand is None else decoded(operand, x), operand


def round_gradient(call: Call, dy: Tensor) -> Tensor:
    """In high precision again, because any backward function may be the next to read it."""
    if call.plan.is_delayed:
        await_gradient(call.scales, call.row, call.thread)
    return decoded(_cast(call.caster(True, None), call, "gradient", plain(dy)), dy)


def decoded(operand: Operand, like: Tensor) -> Tensor:
    """Always a new tensor, because an operator may not return its input."""
    values = operand.clone() if isinstance(operand, Tensor) else operand.dequantize(like.dtype)
    return values.reshape(like.shape).contiguous()
