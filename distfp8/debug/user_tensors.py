"""The FP8 copies in the `Float8Tensor`s that users hand to the debugger."""

import torch

from distfp8.debug.observed_tensor import ObservedTensor
from distfp8.quantization.plan import Cast, Uses
from distfp8.quantization.quantizers import Float8Quantizer, Quantizer
from distfp8.quantization.tensor import Float8Tensor
from distfp8_kernels import PER_TENSOR, QuantizedMatrix, ScaleRule


def _cast_of(copy: QuantizedMatrix, columnwise: bool, quantizer: Quantizer | None) -> Cast:
    dtype, block = copy.data.dtype, copy.block.transposed() if columnwise else copy.block
    if quantizer is None:
        rule = ScaleRule(e8m0=copy.scale_inv.dtype == torch.float8_e8m0fnu)
        return Cast(dtype, "delayed" if block == PER_TENSOR else "current", block, rule)
    return Cast(
        dtype, "delayed" if isinstance(quantizer, Float8Quantizer) else "current", block, quantizer.rule
    )


def with_copies(
    observed: ObservedTensor,
    quantizer: Quantizer | None,
    rowwise: Float8Tensor | None,
    columnwise: Float8Tensor | None,
) -> ObservedTensor:
    """Adds the arguments of `inspect_tensor`. A `Float8Tensor` that has both copies serves as both."""
    for name, quantized in (("rowwise", rowwise), ("columnwise", columnwise)):
        if quantized is None:
            continue
        if not isinstance(quantized, Float8Tensor) or quantized.shape != observed.tensor.shape:
            raise ValueError(
                f"a quantized tensor must be a Float8Tensor of shape {tuple(observed.tensor.shape)}"
            )
        if quantized._operand(name == "columnwise") is None:
            raise ValueError(f"{name}_quantized_tensor has no {name} copy, and its blocks are not square")
    if quantizer is not None and rowwise is None and columnwise is None:
        rowwise = quantizer(observed.tensor)
    first = None if rowwise is None else rowwise._operand(False)
    if columnwise is None and first is not None and first.block.rows == first.block.cols:
        second: QuantizedMatrix | None = first
    else:
        holder = rowwise if columnwise is None else columnwise
        second = None if holder is None else holder._operand(True)
    slots = Uses(
        None if first is None else _cast_of(first, False, quantizer),
        None if second is None else _cast_of(second, True, quantizer),
    )
    recipe_slots = Uses(slots.rowwise or slots.columnwise, slots.columnwise)
    return observed._replace(rowwise=first, columnwise=second, slots=slots, recipe_slots=recipe_slots)
