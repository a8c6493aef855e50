"""FP8 GEMMs through torch: which scales cuBLAS takes, and whatever padding and layout it asks for."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from distfp8_kernels import devices
from distfp8_kernels._compat import scaled_mm, scaled_mm_v2
from distfp8_kernels.formats import BLOCK_1X128, BLOCK_128X128, PER_ROW, PER_TENSOR, Block, aligned
from distfp8_kernels.gpu.blocks import scale_grid
from distfp8_kernels.gpu.gemms.operands import fitted, has_room, swizzled_scales
from distfp8_kernels.matrix import QuantizedMatrix

# Takes both operands, their fitted data and torch's options, and returns the product.
Route = Callable[[QuantizedMatrix, QuantizedMatrix, Tensor, Tensor, dict[str, Any]], Tensor]

_NO_KERNEL = "cuBLAS has no FP8 kernel for one of these shapes, so distfp8's own GEMM takes it"
_SCALING_TYPES = {
    BLOCK_1X128: [ScalingType.BlockWise1x128.value],
    BLOCK_128X128: [ScalingType.BlockWise128x128.value],
}


def _is_addressable(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() * tensor.itemsize % 16 == 0


def _laid_out(scales: Tensor, shape: tuple[int, int], strides: tuple[int, int]) -> Tensor:
    """`scales` 16-byte aligned, in this shape and with these dense strides, even along an axis of length 1.

    What is added belongs to lines of padding, and holds anything.
    """
    size, steps = scales.shape, scales.stride()
    if scales.storage_offset() % 4 == 0:
        if steps == strides and size == shape:
            return scales
        in_place = (size[0] == 1 or steps[0] == strides[0]) and (size[1] == 1 or steps[1] == strides[1])
        if in_place and (size == shape or has_room(scales, shape[0] * shape[1])):
            return scales.as_strided(shape, strides)
    padded = scales.new_empty_strided(shape, strides)
    padded[: size[0], : size[1]] = scales
    return padded


def _per_tensor(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    # cuBLAS needs them 16-byte aligned.
    a_scale = a.scale_inv.clone() if a.scale_inv.storage_offset() % 4 else a.scale_inv
    b_scale = b.scale_inv.clone() if b.scale_inv.storage_offset() % 4 else b.scale_inv
    return scaled_mm(left, right.t(), a_scale, b_scale, **options)


def _row_scales(matrix: QuantizedMatrix, lines: int) -> Tensor:
    scales = scale_grid(matrix)
    if matrix.block == PER_TENSOR:
        scales = scales.expand(matrix.data.shape[0], 1)
    return _laid_out(scales, (lines, 1), (1, 1))


def _per_row(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    rows, cols = left.shape[0], right.shape[0]
    b_scales = _row_scales(b, cols).as_strided((1, cols), (cols, 1))
    return scaled_mm(left, right.t(), _row_scales(a, rows), b_scales, **options)


def _scales_of_128(matrix: QuantizedMatrix, lines: int) -> Tensor:
    scales = scale_grid(matrix)
    rows, cols = scales.shape
    if matrix.block == BLOCK_1X128:
        return _laid_out(scales, (lines, cols), (1, lines))
    # cuBLAS assumes that each row of the grid starts 16-byte aligned.
    if missing := -cols % 4:
        scales = torch.constant_pad_nd(scales, (0, missing), 1.0)
    return _laid_out(scales, (rows, cols + missing), (cols + missing, 1)).t()


def _blocks_of_128(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    # Each operand has lists of its scales, of their types and of their swizzles.
    return scaled_mm_v2(
        left, right.t(),
        [_scales_of_128(a, left.shape[0])], _SCALING_TYPES[a.block], [],
        [_scales_of_128(b, right.shape[0])], _SCALING_TYPES[b.block], [],
        options.get("bias"), options["out_dtype"], out=options.get("out"),
    )  # fmt: skip


def _mx(
    a: QuantizedMatrix, b: QuantizedMatrix, left: Tensor, right: Tensor, options: dict[str, Any]
) -> Tensor:
    options["use_fast_accum"] = False
    return scaled_mm(left, right.t(), swizzled_scales(a), swizzled_scales(b), **options)


@functools.cache
def _block_route(
    a: Block,
    b: Block,
    a_dtype: torch.dtype,
    b_dtype: torch.dtype,
    dtype: torch.dtype,
    platform: devices.Platform,
) -> Route | None:
    blocks, (capability, cuda) = {a, b}, platform
    hopper = capability == (9, 0) and cuda >= (12, 9)
    if blocks <= {PER_ROW, PER_TENSOR}:
        # Elsewhere torch runs a CUTLASS kernel, which is built for fewer types.
        cutlass = capability in ((8, 9), (9, 0), (10, 0)) and dtype == torch.bfloat16
        return _per_row if b_dtype == torch.float8_e4m3fn and (hopper or cutlass) else None
    if blocks in ({BLOCK_1X128}, {BLOCK_1X128, BLOCK_128X128}):
        # cuBLAS would take one operand in E5M2, but torch's check of the scales does not.
        e4m3 = a_dtype == b_dtype == torch.float8_e4m3fn
        return _blocks_of_128 if e4m3 and hopper and dtype != torch.float16 else None
    return None


def route(a: QuantizedMatrix, b: QuantizedMatrix, dtype: torch.dtype) -> Route | None:
    """How cuBLAS multiplies these operands, if every supported torch offers that on their device.

    Shapes have no say, since they are padded.
    """
    a_dtype, b_dtype = a.data.dtype, b.data.dtype
    if a_dtype is b_dtype is torch.float8_e5m2:
        return None
    if not a.scale_inv.dtype is b.scale_inv.dtype is torch.float32:
        return _mx if a.is_mx() and b.is_mx() and devices.mxfp8_support(a.data.device)[0] else None
    if a.block == b.block == PER_TENSOR:
        return _per_tensor
    return _block_route(a.block, b.block, a_dtype, b_dtype, dtype, devices.platform(a.data.device))


def gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Tensor | None,
) -> Tensor | None:
    """None if cuBLAS cannot do it."""
    multiply, (rows, depth), cols = route(a, b, dtype), a.data.shape, b.data.shape[0]
    if multiply is None or not (rows and cols and depth):
        return None
    depth += -depth % (32 if multiply is _mx else 16)
    options: dict[str, Any] = {"out_dtype": dtype, "use_fast_accum": fast_accum}
    padded_rows, whole = aligned(rows) if multiply is _blocks_of_128 else rows, cols % 16 == 0
    left, right = fitted(a.data, padded_rows, depth), fitted(b.data, aligned(cols), depth)
    # The epilogue takes only a 16-bit bias of the result's own type.
    if whole and bias is not None and bias.dtype == dtype != torch.float32 and _is_addressable(bias):
        options["bias"], bias = bias, None
    # torch hands cuBLAS the row stride even of a single row, which is contiguous with any.
    if whole and padded_rows == rows and out is not None and _is_addressable(out) and out.stride(0) == cols:
        options["out"], out = out, None
    try:
        product = multiply(a, b, left, right, options)
    except RuntimeError as error:
        # Its kernels have gaps that no document lists, such as few rows with a long sum under row scales.
        if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
            raise
        warnings.warn(_NO_KERNEL, stacklevel=1)
        return None
    if not whole:
        product = product[:rows, :cols].clone(memory_format=torch.contiguous_format)
    elif padded_rows != rows:
        # No copy, and no view either, which the layer's caller could not change in place.
        product.resize_(rows, cols)
    if bias is not None:
        product.add_(bias)
    return product if out is None else out.copy_(product)
