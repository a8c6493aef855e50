"""Brings GEMM operands into the forms that tensor cores take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.blocks import extents, load_cells, scale_grid, spread
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.tiles import load_tile, store_tile, tile_corner
from distfp8_kernels.matrix import QuantizedMatrix

TILE_ROWS, TILE_COLS, WARPS = tl.constexpr(32), tl.constexpr(128), 8
# cuBLAS reads MXFP8 scales in patches of 128 rows by 4 blocks. A program writes a strip of 8 patches.
PATCH_ROWS, PATCH_COLS, STRIP = tl.constexpr(128), tl.constexpr(4), tl.constexpr(8)


def has_room(tensor: Tensor, elements: int) -> bool:
    """Whether its storage has that many, from its first on."""
    return (tensor.storage_offset() + elements) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def fitted(data: Tensor, rows: int, cols: int) -> Tensor:
    """FP8 `data` as a row-major, 16-byte aligned [rows, cols] matrix, copied only if it is not one.

    Added columns are 0. Added rows hold anything, since their products are dropped.
    """
    height, width = data.shape
    if width == cols and data.stride() == (cols, 1) and data.storage_offset() % 16 == 0:
        if height == rows:
            return data
        if has_room(data, rows * cols):
            return data.as_strided((rows, cols), (cols, 1))
    padded = data.new_zeros((rows, cols), dtype=torch.uint8)
    padded[:height, :width] = data.view(torch.uint8)
    return padded.view(data.dtype)


@triton.jit(do_not_specialize=["rows", "scale_col_stride"])
def _decode_kernel(
    data_ptr: tl.tensor,
    scale_inv_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    padded_cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), padded_cols, TILE_ROWS, TILE_COLS)
    row, col = top + tl.arange(0, TILE_ROWS), left + tl.arange(0, TILE_COLS)
    data = load_tile(data_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
    scales, _ = load_cells(
        scale_inv_ptr, top, left, rows, cols, scale_row_stride, scale_col_stride,
        BLOCK_ROWS, BLOCK_COLS, TILE_ROWS, TILE_COLS,
    )  # fmt: skip
    values = data * spread(scales, TILE_ROWS, TILE_COLS)
    store_tile(out_ptr, values.to(out_ptr.dtype.element_ty), row, col, rows, padded_cols)


def decoded(matrix: QuantizedMatrix, dtype: torch.dtype, padded_cols: int) -> Tensor:
    """The values of `matrix`, row-major and filled up with zeros."""
    data, scales, (block_rows, block_cols) = matrix.data, scale_grid(matrix), extents(matrix.block)
    rows, cols = data.shape
    out = data.new_empty(rows, padded_cols, dtype=dtype)
    launch(
        _decode_kernel,
        ceil_div(rows, TILE_ROWS.value) * ceil_div(padded_cols, TILE_COLS.value),
        (data, scales, out, rows, cols, padded_cols, *data.stride(), *scales.stride()),
        constants(BLOCK_ROWS=block_rows, BLOCK_COLS=block_cols, num_warps=WARPS),
    )
    return out


def dequantize(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    if not matrix.data.numel():
        return matrix.data.new_empty(matrix.shape, dtype=dtype)
    if matrix.scale_inv.dim() == 2:
        # The view of a transposed copy may have scales for blocks that are all padding.
        rows, cols = matrix.block.grid(*matrix.shape)
        matrix = QuantizedMatrix(matrix.data, matrix.scale_inv[:rows, :cols], matrix.block)
    return decoded(matrix, dtype, matrix.shape[1])


@triton.jit(do_not_specialize=["grid_rows", "grid_cols", "patches_in_row", "col_stride"])
def _swizzle_kernel(
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grid_rows: tl.tensor,
    grid_cols: tl.tensor,
    patches_in_row: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), grid_cols, PATCH_ROWS, STRIP * PATCH_COLS)
    row, col = top + tl.arange(0, PATCH_ROWS), left + tl.arange(0, STRIP * PATCH_COLS)
    scales = load_tile(scales_ptr, row // BLOCK_ROWS, col, grid_rows, grid_cols, row_stride, col_stride)
    # Within a patch, rows 32 apart are neighbours.
    patches = tl.permute(tl.reshape(scales, (4, 32, STRIP, PATCH_COLS)), (2, 1, 0, 3))
    SIZE: tl.constexpr = PATCH_ROWS * PATCH_COLS
    patch = (left // PATCH_COLS + tl.arange(0, STRIP))[:, None]
    offsets = (top // PATCH_ROWS * patches_in_row + patch) * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out_ptr + offsets, tl.reshape(patches, (STRIP, SIZE)), mask=patch < patches_in_row)


def swizzled_scales(matrix: QuantizedMatrix) -> Tensor:
    """The E8M0 scales of an MX operand, one for each 1x32 run, in the order that Blackwell reads them."""
    scales = scale_grid(matrix)
    down, across = ceil_div(len(matrix.data), PATCH_ROWS.value), ceil_div(scales.shape[1], PATCH_COLS.value)
    out = scales.new_empty(down * across * PATCH_ROWS.value * PATCH_COLS.value)
    launch(
        _swizzle_kernel,
        down * ceil_div(across, STRIP.value),
        (scales, out, *scales.shape, across, *scales.stride()),
        constants(BLOCK_ROWS=extents(matrix.block)[0], num_warps=WARPS),
    )
    return out.view(torch.float8_e8m0fnu)
