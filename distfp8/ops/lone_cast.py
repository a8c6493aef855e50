"""A cast by the recipe with no GEMM after it, and the same for its gradient."""

import torch
from torch import Tensor

from distfp8.functional.call import Call
from distfp8.functional.exported import exported_call, for_inference
from distfp8.functional.site import LinearSite
from distfp8.quantization.caster import Caster, Request
from distfp8.quantization.plan import Uses
from distfp8.quantization.tensor import as_matrix, plain
from distfp8_kernels import Fp8Matrix

_NO_WEIGHT = (
    "ops.Quantize evaluates with the scales of a load or a copy, and cannot tell whether the weights before "
    "it have changed since. If they have, as in an average, call distfp8.reset_scales(model)."
)


class CastSite(LinearSite):
    """Has a layer's delayed scales, and its memory of what a checkpoint repeats."""

    is_watched = False

    def _follow_weight(self, call: Call) -> None:
        if self.scales.weight.others_have_trained():
            self.identity.notify(_NO_WEIGHT)


def _cast(caster: Caster, call: Call, name: str, tensor: Tensor) -> Fp8Matrix:
    uses = Uses(call.plan.uses[name].rowwise, None)
    operand = caster.prepare(Request(name, as_matrix(tensor), uses, True, False))[0].rowwise
    assert isinstance(operand, Fp8Matrix)
    return operand


def cast_input(site: LinearSite, call: Call, x: Tensor) -> Fp8Matrix:
    records = call.training and not call.is_replay
    caster = Caster(site.scales, call.row, call.amax_group, x.dtype, records, call.memo)
    return _cast(caster, call, "activation", x)


def exported_cast(site: LinearSite, x: Tensor) -> Tensor:
    """Decoded again, since a program that is loaded elsewhere has no `Float8Tensor`."""
    (detached,), call = for_inference([x]), exported_call(site, x.dtype)
    return decoded(cast_input(site, call, detached), x.shape, x.dtype) if call.plan.casts else x


def round_gradient(site: LinearSite, call: Call, dy: Tensor) -> Tensor:
    """In high precision again, because any backward function may be the next to read it."""
    if call.plan.is_delayed:
        site.await_gradient_update(call)
    caster = Caster(site.scales, call.row, call.amax_group, dy.dtype, True)
    return decoded(_cast(caster, call, "gradient", plain(dy)), dy.shape, dy.dtype)


def decoded(matrix: Fp8Matrix, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return matrix.dequantize(dtype).reshape(shape).contiguous()
