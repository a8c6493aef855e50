"""The step that every block cast ends in: an fp32 tile goes out as FP8 bytes and their scales."""

import triton
import triton.language as tl

from distfp8_kernels.gpu.blocks import WHOLE, cell_amax, cells, spread
from distfp8_kernels.gpu.tiles import load_tile, scale_from_amax, store_tile, to_fp8


@triton.jit
def _e8m0_scales(amax: tl.tensor, FP8_MAX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    bits = (amax * tl.full((), 1.0 / FP8_MAX, tl.float32)).to(tl.int32, bitcast=True)
    # Any mantissa bit rounds up. 2**-127 itself is the subnormal with only the first one set.
    exponent = tl.where(bits > 0x400000, (bits + 0x7FFFFF) >> 23, 0)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), exponent.to(tl.uint8)


@triton.jit
def quantize_tile(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    amax_ptr: tl.tensor,
    scale_inv_ptr: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    FP8_MAX: tl.constexpr,
    HEADROOM: tl.constexpr,
    EPSILON: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> tl.tensor:
    """Stores the scales of the fp32 tile `x`, which is 0 outside its matrix, and returns it in FP8.

    Without `amax_ptr` the tile must be whole blocks. Scales are E8M0 if `scale_inv_ptr` points to bytes.
    """
    row, grid_rows = cells(top, rows, BLOCK_ROWS, x.shape[0])
    col, grid_cols = cells(left, cols, BLOCK_COLS, x.shape[1])
    if amax_ptr is not None:
        amax = load_tile(amax_ptr, row, col, grid_rows, grid_cols, grid_cols, 1)
    else:
        tl.static_assert(x.shape[0] % BLOCK_ROWS == 0 and x.shape[1] % BLOCK_COLS == 0)
        amax = cell_amax(x, row.shape[0], col.shape[0])
    if scale_inv_ptr.dtype.element_ty == tl.uint8:
        scale, scale_inv = _e8m0_scales(amax, FP8_MAX)
    else:
        scale = scale_from_amax(amax, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO)
        scale_inv = tl.div_rn(tl.full((), 1.0, tl.float32), scale)
    stored = (row < grid_rows)[:, None] & (col < grid_cols)[None, :]
    # The first tile along a whole axis speaks for all.
    if BLOCK_ROWS == WHOLE:
        stored &= top == 0
    if BLOCK_COLS == WHOLE:
        stored &= left == 0
    offsets = row[:, None] * scale_row_stride + col[None, :] * scale_col_stride
    tl.store(scale_inv_ptr + offsets, scale_inv, mask=stored)
    return to_fp8(x, spread(scale, x.shape[0], x.shape[1]), FP8_MAX, VIA_FP16)


@triton.jit
def quantize_and_store(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    first_ptr: tl.tensor,
    first_amax_ptr: tl.tensor,
    first_scale_ptr: tl.tensor,
    first_row_stride: tl.tensor,
    first_col_stride: tl.tensor,
    second_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    second_row_stride: tl.tensor,
    second_col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    FP8_MAX: tl.constexpr,
    HEADROOM: tl.constexpr,
    EPSILON: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Writes a tile's part of the two copies of `cast_blocks`, each unless its pointer is None.

    The strides are those of the scales, the way round that `x` is. Square blocks are measured and rounded
    for both copies by the same instructions, which the compiler merges.
    """
    row, col = top + tl.arange(0, x.shape[0]), left + tl.arange(0, x.shape[1])
    # fmt: off
    if first_ptr is not None:
        first = quantize_tile(
            x, top, left, rows, cols, first_amax_ptr, first_scale_ptr, first_row_stride, first_col_stride,
            BLOCK_ROWS, BLOCK_COLS, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO, VIA_FP16,
        )
        store_tile(first_ptr, first, row, col, rows, cols)
    if second_ptr is not None:
        second = quantize_tile(
            x, top, left, rows, cols, second_amax_ptr, second_scale_ptr, second_row_stride, second_col_stride,
            BLOCK_COLS, BLOCK_ROWS, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO, VIA_FP16,
        )
        if TRANSPOSED:
            store_tile(second_ptr, tl.trans(second), col, row, cols, padded_rows)
        else:
            store_tile(second_ptr, second, row, col, rows, cols)
    # fmt: on
