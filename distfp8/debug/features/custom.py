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
from distfp8.debug.user_tensors import copy_of
from distfp8.quantization.plan import GEMM_TENSORS, Cast, Slot, Transform
from distfp8.quantization.quantizers import Float8Quantizer, Quantizer, _RecipeQuantizer
from distfp8.quantization.tensor import Float8Tensor
from distfp8_kernels import PER_TENSOR, Block, QuantizedMatrix

_COLUMNWISE_SLOTS = (("dgrad", "weight"), ("wgrad", "gradient"), ("wgrad", "activation"))


@functools.lru_cache(maxsize=256)
def _keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return None if takes_any else frozenset(parameters)


class _DefaultQuantizer(Quantizer):
    """Casts as the layer would have, with the same scale, recording and reduction."""

    def __init__(self, cast: Cast, columnwise: bool, function: Callable[[Tensor], QuantizedMatrix]) -> None:
        super().__init__(cast.dtype, rowwise=True, columnwise=False)
        self._shape, self._function = cast.block_over_tensor(columnwise), function
        self._made: list[QuantizedMatrix] = []

    def _block(self) -> Block:
        return self._shape

    def _cast(self, matrix: Tensor, rowwise: bool, columnwise: bool) -> tuple[QuantizedMatrix, None]:
        self._made.append(self._function(matrix))
        return self._made[-1], None

    def original(self, copy: QuantizedMatrix) -> QuantizedMatrix:
        """The layer gathers in FP8 only the very object that it made."""
        return next((made for made in self._made if made.data is copy.data), copy)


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
    return None if cast is None else _RecipeQuantizer(cast)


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
        assert not isinstance(default, Transform)
        return Transform(functools.partial(self.modify, context, default), default)

    def modify(
        self,
        context: EditContext,
        default: Cast | None,
        tensor: Tensor,
        cast: Callable[[Tensor], QuantizedMatrix] | None,
    ) -> Tensor | QuantizedMatrix:
        columnwise = (self.gemm, self.tensor) in _COLUMNWISE_SLOTS
        quantizer = None if default is None or cast is None else _DefaultQuantizer(default, columnwise, cast)
        result = self.call("modify_tensor", *context, tensor=tensor.detach(), default_quantizer=quantizer)
        if not isinstance(result, Tensor) or result.shape != tensor.shape:
            raise TypeError(
                f"{type(self.feature).__name__}.modify_tensor must return a tensor of shape "
                f"{tuple(tensor.shape)} for the {self.tensor} of {context.layer}"
            )
        if not isinstance(result, Float8Tensor):
            return result
        copy = copy_of(result, columnwise)
        if copy is None:
            # No FP8 GEMM takes blocks that lie across its sum.
            return result.dequantize(dtype=torch.float32)
        return copy if quantizer is None else quantizer.original(copy)

    def inspect(self, observed: ObservedTensor) -> None:
        if self.asks("inspect_tensor_enabled", observed.layer, observed.step):
            self.call(
                "inspect_tensor",
                observed.layer,
                observed.step,
                tensor=observed.tensor,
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
