"""Features that change precision, as edits of the plan."""

import functools
import warnings
from collections.abc import Callable, Iterator

from distfp8.debug.config.settings import Settings
from distfp8.debug.config.targets import GEMM_KEYS, OPERANDS, TENSOR_KEYS, TENSORS, each_gemm, tensors_of_gemm
from distfp8.debug.rules import ChangeSlot, DisableGemm, EditContext, Rule
from distfp8.quantization.plan import E4M3, E5M2, GEMM_TENSORS, Cast, Slot, Transform
from distfp8_kernels import BLOCK_1X32, MX_RULE, ScaleRule

_FORMATS = {"FP8E4M3": E4M3, "FP8E5M2": E5M2, "E4M3": E4M3, "E5M2": E5M2}
_MX_FORMATS = {"MXFP8E4M3": E4M3, "MXFP8E5M2": E5M2}


def _rule(settings: Settings) -> ScaleRule:
    margin = settings.integer("margin", 0, least=0)
    if margin > 64:
        settings.fail("margin", f"margin must be at most 64, not {margin}")
    return ScaleRule(margin)


def disable_gemms(settings: Settings) -> list[Rule]:
    settings.allow_only(["enabled", *GEMM_KEYS])
    return [DisableGemm(gemm) for gemm, _ in each_gemm(settings, keys=())]


def disable_layer(settings: Settings) -> list[Rule]:
    settings.allow_only(["enabled"])
    return [DisableGemm(gemm) for gemm in GEMM_TENSORS]


def _to_current(
    where: str, gemm: str, tensor: str, rule: ScaleRule, slot: Slot, context: EditContext
) -> Slot:
    if isinstance(slot, Transform):
        raise RuntimeError(f"{where}: the {tensor} of {context.layer} has a quantizer of the recipe's own")
    if slot is None:
        warnings.warn(f"{where}: no effect where {gemm} runs in high precision", stacklevel=2)
        return slot
    if slot.source == "current":
        raise RuntimeError(
            f"{where}: needs a delayed or static scale, but the {tensor} of {context.layer} already takes "
            "its scales from itself"
        )
    return Cast(slot.dtype, "current", rule=rule)


def per_tensor_scaling(settings: Settings) -> Iterator[Rule]:
    settings.allow_only(["enabled", "margin", *GEMM_KEYS, *TENSOR_KEYS])
    for gemm, of_gemm in each_gemm(settings, ["margin", *TENSOR_KEYS]):
        for tensor, target in tensors_of_gemm(gemm, of_gemm, OPERANDS, ["margin"]):
            change = functools.partial(_to_current, settings.where(), gemm, tensor, _rule(target))
            yield ChangeSlot(settings.where(), gemm, tensor, change)


def _always(cast: Cast) -> Callable[[Slot, EditContext], Slot]:
    return lambda slot, context: cast


def _fake_cast(target: Settings) -> Cast:
    name = target.as_choice("quant_format", target.required("quant_format"), _FORMATS | _MX_FORMATS, "format")
    rule = _rule(target)
    if name in _FORMATS:
        return Cast(_FORMATS[name], "current", rule=rule)
    if rule.margin:
        target.fail("margin", f"{name} has no margin")
    return Cast(_MX_FORMATS[name], "current", BLOCK_1X32, MX_RULE)


def fake_quant(settings: Settings) -> Iterator[Rule]:
    keys = ["quant_format", "margin"]
    settings.allow_only(["enabled", *keys, *GEMM_KEYS, *TENSOR_KEYS])
    for gemm, of_gemm in each_gemm(settings, [*keys, *TENSOR_KEYS]):
        # A cast in a GEMM that runs in high precision is a round trip.
        yield DisableGemm(gemm)
        for tensor, target in tensors_of_gemm(gemm, of_gemm, TENSORS, keys):
            yield ChangeSlot(settings.where(), gemm, tensor, _always(_fake_cast(target)))
