"""FP8 GEMMs through torch: which scales cuBLAS takes, and whatever padding and layout it asks for."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, pad

from distfp8_kernels import devices
from distfp8_kernels.formats import BLOCK_1X128, BLOCK_128X128, PER_ROW, PER_TENSOR, aligned
from distfp8_kernels.gpu.blocks import scale_grid
from distfp8_kernels.gpu.gemms.operands import fitted, has_room, is_addressable, swizzled_scales
from distfp8_kernels.matrix import QuantizedMatrix

# Takes both operands, their fitted data and torch's options, and returns the product.
Route = Callable[[QuantizedMatrix, QuantizedMatrix, Tensor, Tensor, dict[str, Any]], Tensor]

_SCALING_TYPES = {
    BLOCK_1X128: [ScalingType.BlockWise1x128.value],
    BLOCK_128X128: [ScalingType.BlockWise128x128.value],
}


def _scaled_mm(a: Tensor, *args: Any, **options: Any) -> Tensor:
    # torch.nn.functional.scaled_mm runs the same GEMM, but has no `out` and costs more on the host.
    if a.is_cuda:
        return torch._scaled_mm(a, *args, **options)
    # Under the interpreter: the CPU version is an fp32 matmul, which torch.autocast would narrow.
    with torch.autocast("cpu", enabled=False):
        return torch._scaled_mm(a, *args, **options)


def _laid_out(scales: Tensor, shape: tuple[int, int], strides: tuple[int, int]) -> Tensor:
    """`scales` 16-byte aligned, in this shape and with these dense strides, even along an axis of length 1.

    What is added belongs to lines of padding, and holds anything.
    """
    if scales.storage_offset() % 4 == 0:
        if scales.stride() == strides and scales.shape == shape:
            return scales
        steps = zip(scales.shape, scales.stride(), strides, strict=True)
        if all(size == 1 or has == wanted for size, has, wanted in steps) and has_room(
            scales, math.prod(shape)
        ):
            return scales.as_strided(shape, strides)
    padded = scales.new_empty_strided(shape, strides)
    padded[: scales.shape[0], : scales.shape[1]] = scales
    return padded


def _aligned_scale(scale: Tensor) -> Tensor:
    return scale.clone() if scale.storage_offset() % 4 else scale


def _per_tensor(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    return _scaled_mm(left, right.t(), _aligned_scale(a.scale_inv), _aligned_scale(b.scale_inv), **options)


def _per_row(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    rows, cols = left.shape[0], right.shape[0]
    a_scales, b_scales = scale_grid(a), scale_grid(b).t()
    if a.block != b.block:
        a_scales, b_scales = a_scales.expand(len(a.data), 1), b_scales.expand(1, len(b.data))
    a_scales, b_scales = _laid_out(a_scales, (rows, 1), (1, 1)), _laid_out(b_scales, (1, cols), (cols, 1))
    return _scaled_mm(left, right.t(), a_scales, b_scales, **options)


def _scales_of_128(matrix: QuantizedMatrix, lines: int) -> Tensor:
    scales = scale_grid(matrix)
    if matrix.block == BLOCK_1X128:
        return _laid_out(scales, (lines, scales.shape[1]), (1, lines))
    # cuBLAS assumes that each row of the grid starts 16-byte aligned.
    if missing := -scales.shape[1] % 4:
        scales = pad(scales, (0, missing), value=1.0)
    return _laid_out(scales, (scales.shape[0], scales.shape[1]), (scales.shape[1], 1)).t()


def _blocks_of_128(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    # Only this spelling takes padded scales. It has no fast accumulation.
    arguments: list[Any] = [left, right.t()]
    for matrix, data in ((a, left), (b, right)):
        arguments += [_scales_of_128(matrix, len(data))], _SCALING_TYPES[matrix.block], []
    arguments += options.get("bias"), options["out_dtype"]
    if "out" in options:
        return torch._scaled_mm_v2(*arguments, out=options["out"])
    return torch._scaled_mm_v2(*arguments)


def _mx(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    options["use_fast_accum"] = False
    return _scaled_mm(left, right.t(), swizzled_scales(a), swizzled_scales(b), **options)


def route(a: QuantizedMatrix, b: QuantizedMatrix, dtype: torch.dtype) -> Route | None:
    """How cuBLAS multiplies these operands, if every supported torch offers that on their device.

    Shapes have no say, since they are padded.
    """
    if a.data.dtype == b.data.dtype == torch.float8_e5m2:
        return None
    if a.block.cols == 32 and a.is_mx() and b.is_mx():
        return _mx if devices.mxfp8_support(a.data.device)[0] else None
    if not a.scale_inv.dtype == b.scale_inv.dtype == torch.float32:
        return None
    if a.block == b.block == PER_TENSOR:
        return _per_tensor
    blocks = {a.block, b.block}
    capability, cuda = devices.platform(a.data.device)
    hopper = capability == (9, 0) and cuda >= (12, 9)
    if blocks <= {PER_ROW, PER_TENSOR}:
        # Elsewhere torch runs a CUTLASS kernel, which is built for fewer types.
        cutlass = capability in ((8, 9), (9, 0), (10, 0)) and dtype == torch.bfloat16
        return _per_row if b.data.dtype == torch.float8_e4m3fn and (hopper or cutlass) else None
    if blocks in ({BLOCK_1X128}, {BLOCK_1X128, BLOCK_128X128}):
        # cuBLAS would take one operand in E5M2, but torch's check of the scales does not.
        e4m3 = a.data.dtype == b.data.dtype == torch.float8_e4m3fn
        return _blocks_of_128 if e4m3 and hopper and dtype != torch.float16 else None
    return None


def gemm(
    multiply: Route,
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Tensor | None,
) -> Tensor:
    (rows, depth), cols = a.data.shape, b.data.shape[0]
    depth += -depth % (32 if multiply is _mx else 16)
    options: dict[str, Any] = {"out_dtype": dtype, "use_fast_accum": fast_accum}
    padded_rows, whole = aligned(rows) if multiply is _blocks_of_128 else rows, cols % 16 == 0
    # The epilogue takes only a 16-bit bias of the result's own type.
    if whole and bias is not None and bias.dtype == dtype != torch.float32 and is_addressable(bias):
        options["bias"], bias = bias, None
    # torch hands cuBLAS the row stride even of a single row, which is contiguous with any.
    if whole and padded_rows == rows and out is not None and is_addressable(out) and out.stride(0) == cols:
        options["out"], out = out, None
    product = multiply(
        a, b, fitted(a.data, padded_rows, depth), fitted(b.data, aligned(cols), depth), options
    )
    if not whole:
        product = product[:rows, :cols].clone(memory_format=torch.contiguous_format)
    elif padded_rows != rows:
        # No copy, and no view either, which the layer's caller could not change in place.
        product.resize_(rows, cols)
    if bias is not None:
        product.add_(bias)
    return product if out is None else out.copy_(product)
