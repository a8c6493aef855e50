"""Turns a feature that a user wrote, a class with Transformer Engine's hooks, into rules."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.debug.config.schedule import parse_schedule
from distfp8.debug.config.settings import Settings
from distfp8.debug.config.targets import (
    GEMM_KEYS,
    TENSOR_KEYS,
    TENSORS,
    each_gemm,
    each_tensor,
    tensors_of_gemm,
)
from distfp8.debug.observed_tensor import ObservedTensor
from distfp8.debug.rules import ChangeSlot, DisableGemm, EditContext, Rule, Watch
from distfp8.quantization.plan import GEMM_TENSORS, Slot, Transform
from distfp8.quantization.quantizers import Float8Quantizer, Quantizer, new_quantizer
from distfp8_kernels import PER_TENSOR, QuantizedMatrix


@functools.lru_cache(maxsize=256)
def _keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return None if takes_any else frozenset(parameters)


def _quantizer_of(observed: ObservedTensor) -> Quantizer | None:
    """Casts with the layer's one scale, or in its blocks, and leaves the layer's state alone."""
    copy, slot = (
        (observed.rowwise, observed.slots.rowwise)
        if observed.rowwise
        else (observed.columnwise, observed.slots.columnwise)
    )
    if not isinstance(copy, QuantizedMatrix):
        return None
    if copy.block == PER_TENSOR:
        return Float8Quantizer(copy.scale_inv.reciprocal(), torch.zeros_like(copy.scale_inv), copy.data.dtype)
    cast = slot.default if isinstance(slot, Transform) else slot
    return None if cast is None else new_quantizer(cast.dtype, cast.block, cast.rule)


class _Hooks(NamedTuple):
    """A user's feature with the settings of one GEMM or tensor."""

    feature: Any
    settings: Settings
    gemm: str | None = None
    tensor: str | None = None

    def call(self, hook: str, layer: str, step: int, **offered: Any) -> Any:
        """Calls a hook with those of the keywords that it declares."""
        dropped = ("enabled", *GEMM_KEYS, *TENSOR_KEYS)
        config = {key: value for key, value in self.settings.values.items() if key not in dropped}
        for key, keyword, value in (("gemm", "gemm", self.gemm), ("tensor", "tensor_name", self.tensor)):
            if value is not None:
                config[key] = offered[keyword] = value
        method = getattr(self.feature, hook)
        taken = _keywords(getattr(method, "__func__", method))
        offered["iteration"] = step
        return method(config, layer, **{k: v for k, v in offered.items() if taken is None or k in taken})

    def asks(self, hook: str, layer: str, step: int) -> bool:
        answer = self.call(hook, layer, step) if hasattr(self.feature, hook) else True
        return bool(answer[0] if isinstance(answer, tuple) else answer)

    def allows_fp8(self, context: EditContext) -> bool:
        return self.asks("fp8_gemm_enabled", *context)

    def change_slot(self, default: Slot, context: EditContext) -> Slot:
        if not self.asks("modify_tensor_enabled", *context):
            return default
        modify = functools.partial(self.modify, context)
        return (
            default._replace(function=modify)
            if isinstance(default, Transform)
            else Transform(modify, default)
        )

    def modify(self, context: EditContext, tensor: Tensor, quantizer: Quantizer | None) -> Tensor:
        result = self.call("modify_tensor", *context, tensor=tensor, default_quantizer=quantizer)
        if not isinstance(result, Tensor) or result.shape != tensor.shape:
            raise TypeError(
                f"{type(self.feature).__name__}.modify_tensor must return a tensor of shape "
                f"{tuple(tensor.shape)} for the {self.tensor} of {context.layer}"
            )
        return result

    def inspect(self, observed: ObservedTensor) -> None:
        # Under an expert's own name, what the hook logs stays apart from the other experts'.
        if self.asks("inspect_tensor_enabled", observed.logged_name, observed.step):
            self.call(
                "inspect_tensor",
                observed.logged_name,
                observed.step,
                tensor=observed.tensor,
                expert=observed.expert,
                tp_group=observed.tp_group,
                tp_size=1 if observed.tp_group is None else observed.tp_group.size(),
                rowwise_quantized_tensor=observed.quantized(observed.rowwise),
                columnwise_quantized_tensor=observed.quantized(observed.columnwise),
                quantizer=_quantizer_of(observed),
            )


def rules_of(feature: Any, settings: Settings) -> Iterator[Rule]:
    """A list that the config leaves out stands for all GEMMs or all tensors."""
    where = settings.where()
    settings = Settings(
        settings.path, {"gemms": list(GEMM_TENSORS), "tensors": list(TENSORS)}, *settings.layers
    )
    if hasattr(feature, "inspect_tensor"):
        for tensor, target in each_tensor(settings, TENSORS, keys=None):
            yield Watch(
                tensor, parse_schedule(target), callback=_Hooks(feature, target, None, tensor).inspect
            )
    for gemm, of_gemm in each_gemm(settings, keys=None):
        if hasattr(feature, "fp8_gemm_enabled"):
            yield DisableGemm(gemm, _Hooks(feature, of_gemm, gemm).allows_fp8, varies_by_step=True)
        if hasattr(feature, "modify_tensor"):
            for tensor, target in tensors_of_gemm(gemm, of_gemm, TENSORS, keys=None):
                change = _Hooks(feature, target, gemm, tensor).change_slot
                yield ChangeSlot(where, gemm, tensor, change, varies_by_step=True)
