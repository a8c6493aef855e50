"""Runs the user's code in a plan's slot, and makes GEMM operands of what it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.quantization.plan import Cast, Transform, Uses
from distfp8.quantization.quantizers import Float8Quantizer, LayerCast, Quantizer, new_quantizer
from distfp8.quantization.tensor import Float8Tensor
from distfp8.scaling.delayed.state import Row
from distfp8.scaling.requests import Copies, Request
from distfp8_kernels import Groups, Operand, QuantizedMatrix

# Makes one copy as the layer would, laid out like the tensor. It also says whether that is of whole blocks.
CastOne = Callable[[Request, Cast], tuple[QuantizedMatrix, bool]]


def run(
    request: Request,
    transform: Transform,
    cast_one: CastOne,
    row: Row | None,
    dtype: torch.dtype,
    is_gathered: bool,
) -> Copies:
    """The user's operands, laid out like the tensor. Those in high precision have `dtype`."""
    name, default, columnwise = request.name, transform.default, not request.rowwise
    gatherable: list[Tensor] = []

    def cast_as_layer(matrix: Tensor) -> QuantizedMatrix:
        assert default is not None
        single = Request(name, matrix, Uses(default, default), not columnwise, columnwise)
        copy, has_whole_blocks = cast_one(single, default)
        if has_whole_blocks:
            gatherable.append(copy.data)
        return copy

    matrix, quantizer = kernels.materialize(request.tensor), transform.quantizer
    if default is None:
        result = transform.function(matrix.detach(), quantizer)
    else:
        quantizer = quantizer or _quantizer_for_user(name, default, row, matrix.device)
        with quantizer.in_layer(LayerCast(default.block_over_tensor(columnwise), cast_as_layer)):
            result = transform.function(matrix.detach(), quantizer)

    def operand(columnwise: bool) -> Operand:
        copy = result._operand(columnwise) if isinstance(result, Float8Tensor) else None
        if copy is None:  # No FP8 GEMM takes blocks that lie across its sum.
            return (result._decode(dtype) if isinstance(result, Float8Tensor) else result).to(dtype)
        # Only our own scales are known to fit those of the other ranks.
        if is_gathered and not any(copy.data is data for data in gatherable):
            return copy.dequantize(dtype)
        return copy

    first = operand(columnwise)
    if not (request.rowwise and request.columnwise):
        return Copies(None, first) if columnwise else Copies(first, None)
    is_symmetric = not isinstance(result, Float8Tensor) or len(set(result.block_shape)) == 1
    return Copies(first, first if is_symmetric else operand(True))


def _quantizer_for_user(name: str, cast: Cast, row: Row | None, device: torch.device) -> Quantizer:
    if cast.source == "current":
        return new_quantizer(cast.dtype, cast.block, cast.rule)
    if cast.source == "static":
        scale = torch.full((1,), cast.static_scale, dtype=torch.float32, device=device)
        return Float8Quantizer(scale, torch.zeros_like(scale), cast.dtype)
    assert row is not None
    return Float8Quantizer(*row.scale_and_amax(name), cast.dtype)


def joined(of_experts: Sequence[Copies], groups: Groups, dtype: torch.dtype) -> Copies:
    """In FP8 if all experts' copies are of one kind, and else in `dtype`."""
    rowwise, columnwise = zip(*of_experts, strict=True)
    return Copies(_joined(rowwise, groups, 0, dtype), _joined(columnwise, groups, 1, dtype))


def _joined(operands: Sequence[Any], groups: Groups, axis: int, dtype: torch.dtype) -> Operand | None:
    if operands[0] is None:
        return None
    kinds = {
        type(each) is QuantizedMatrix and (each.dtype, each.block, each.scale_inv.dtype) for each in operands
    }
    if len(kinds) == 1 and all(kinds):
        return kernels.join(operands, groups, axis)
    plain = (each if isinstance(each, Tensor) else each.dequantize(dtype) for each in operands)
    counts = groups.read_counts()
    parts = [each.narrow(axis, 0, count) for each, count in zip(plain, counts, strict=True)]
    nobodys = list(parts[0].shape)
    nobodys[axis] = groups.rows - sum(counts)
    return torch.cat([*parts, parts[0].new_zeros(nobodys)], axis)
