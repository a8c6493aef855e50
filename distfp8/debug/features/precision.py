"""Features that change precision, as edits of the plan."""

import functools
import warnings
from collections.abc import Iterator

from distfp8.debug.config.settings import Settings
from distfp8.debug.config.targets import GEMM_KEYS, OPERANDS, TENSOR_KEYS, TENSORS, each_gemm, tensors_of_gemm
from distfp8.debug.rules import Edit, EditContext, Stage, slot_of, with_slot
from distfp8.quantization.plan import E4M3, E5M2, GEMM_TENSORS, Cast, Gemm
from distfp8_kernels import BLOCK_1X32, MX_RULE, ScaleRule

_FORMATS = {"FP8E4M3": E4M3, "FP8E5M2": E5M2, "E4M3": E4M3, "E5M2": E5M2}
_MX_FORMATS = {"MXFP8E4M3": E4M3, "MXFP8E5M2": E5M2}


def _leave_fp8(settings: Settings, gemm: str) -> Edit:
    return Edit(settings.where(), Stage.LEAVE_FP8, gemm, None, lambda plan, context: Gemm())


def _rule(settings: Settings) -> ScaleRule:
    margin = settings.integer("margin", 0, least=0)
    if margin > 64:
        settings.fail("margin", f"margin must be at most 64, not {margin}")
    return ScaleRule(margin)


def disable_gemms(settings: Settings) -> Iterator[Edit]:
    settings.allow_only(["enabled", *GEMM_KEYS])
    return (_leave_fp8(settings, gemm) for gemm, _ in each_gemm(settings, keys=()))


def disable_layer(settings: Settings) -> Iterator[Edit]:
    settings.allow_only(["enabled"])
    return (_leave_fp8(settings, gemm) for gemm in GEMM_TENSORS)


def _scale_now(where: str, gemm: str, tensor: str, rule: ScaleRule, plan: Gemm, context: EditContext) -> Gemm:
    cast = slot_of(plan, gemm, tensor)
    if not isinstance(cast, Cast):
        warnings.warn(f"{where}: no effect where {gemm} runs in high precision", stacklevel=2)
        return plan
    if cast.source == "current":
        raise RuntimeError(
            f"{where}: needs a delayed or static scale, but the {tensor} of {context.layer} already takes "
            "its scales from itself"
        )
    return with_slot(plan, gemm, tensor, Cast(cast.dtype, "current", rule=rule))


def per_tensor_scaling(settings: Settings) -> Iterator[Edit]:
    settings.allow_only(["enabled", "margin", *GEMM_KEYS, *TENSOR_KEYS])
    for gemm, of_gemm in each_gemm(settings, ["margin", *TENSOR_KEYS]):
        for tensor, target in tensors_of_gemm(gemm, of_gemm, OPERANDS, ["margin"]):
            apply = functools.partial(_scale_now, settings.where(), gemm, tensor, _rule(target))
            yield Edit(settings.where(), Stage.CHANGE_SLOT, gemm, tensor, apply)


def _round_trip(gemm: str, tensor: str, cast: Cast, plan: Gemm, context: EditContext) -> Gemm:
    return with_slot(plan, gemm, tensor, cast)


def _fake_cast(target: Settings) -> Cast:
    name = target.as_choice("quant_format", target.required("quant_format"), _FORMATS | _MX_FORMATS, "format")
    rule = _rule(target)
    if name in _FORMATS:
        return Cast(_FORMATS[name], "current", rule=rule)
    if rule.margin:
        target.fail("margin", f"{name} has no margin")
    return Cast(_MX_FORMATS[name], "current", BLOCK_1X32, MX_RULE)


def fake_quant(settings: Settings) -> Iterator[Edit]:
    keys = ["quant_format", "margin"]
    settings.allow_only(["enabled", *keys, *GEMM_KEYS, *TENSOR_KEYS])
    for gemm, of_gemm in each_gemm(settings, [*keys, *TENSOR_KEYS]):
        yield _leave_fp8(settings, gemm)
        for tensor, target in tensors_of_gemm(gemm, of_gemm, TENSORS, keys):
            apply = functools.partial(_round_trip, gemm, tensor, _fake_cast(target))
            yield Edit(settings.where(), Stage.CHANGE_SLOT, gemm, tensor, apply)
