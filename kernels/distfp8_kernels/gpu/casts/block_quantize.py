"""The step that every block cast ends in: an fp32 tile goes out as FP8 bytes and their scales."""

import triton
import triton.language as tl

from distfp8_kernels.gpu.blocks import WHOLE, cell_amax, cells, load_grid, spread
from distfp8_kernels.gpu.casts.transposes import store_transposed
from distfp8_kernels.gpu.tiles import inverse, scale_from_amax, store_window, to_fp8


@triton.jit
def _e8m0_scales(amax: tl.tensor, FP8_MAX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    bits = (amax * tl.full((), 1.0 / FP8_MAX, tl.float32)).to(tl.int32, bitcast=True)
    # Any mantissa bit rounds up. 2**-127 itself is the subnormal with only the first one set.
    exponent = tl.where(bits > 0x400000, (bits + 0x7FFFFF) >> 23, 0)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), exponent.to(tl.uint8)


@triton.jit
def tile_scales(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    amax_ptr: tl.tensor,
    scale_inv_ptr: tl.tensor,
    scale_stride: tl.tensor,
    COLUMN_MAJOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    FP8_MAX: tl.constexpr,
    HEADROOM: tl.constexpr,
    EPSILON: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> tl.tensor:
    """Stores `scale_inv` for the blocks of the tile `x`, and returns what to multiply `x` by.

    Without `amax_ptr` the tile must be whole blocks. Scales are E8M0 if `scale_inv_ptr` points to bytes.
    """
    row, grid_rows = cells(top, rows, BLOCK_ROWS, x.shape[0])
    col, grid_cols = cells(left, cols, BLOCK_COLS, x.shape[1])
    if amax_ptr is not None:
        amax = load_grid(amax_ptr, row, col, grid_rows, grid_cols, grid_cols, 1)
    else:
        tl.static_assert(
            x.shape[0] % BLOCK_ROWS == 0 and (BLOCK_COLS == WHOLE or x.shape[1] % BLOCK_COLS == 0)
        )
        amax = cell_amax(x, row.shape[0], col.shape[0])
    if scale_inv_ptr.dtype.element_ty == tl.uint8:
        scale, scale_inv = _e8m0_scales(amax, FP8_MAX)
    else:
        scale = scale_from_amax(amax, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO)
        scale_inv = inverse(scale, POWER_OF_TWO, HEADROOM)
    stored = (row < grid_rows)[:, None] & (col < grid_cols)[None, :]
    # The first tile along a whole axis speaks for all.
    if BLOCK_ROWS == WHOLE:
        stored &= top == 0
    if BLOCK_COLS == WHOLE:
        stored &= left == 0
    if COLUMN_MAJOR:
        offsets = row[:, None] + col[None, :] * scale_stride
    else:
        offsets = row[:, None] * scale_stride + col[None, :]
    tl.store(scale_inv_ptr + offsets, scale_inv, mask=stored)
    return spread(scale, x.shape[0], x.shape[1])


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
    first_stride: tl.tensor,
    second_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    second_scale_ptr: tl.tensor,
    second_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    IN_WORDS: tl.constexpr,
    FP8_MAX: tl.constexpr,
    HEADROOM: tl.constexpr,
    EPSILON: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Writes a tile's part of the two copies of `cast_blocks`, each unless its pointer is None.

    `x` is fp32, and 0 outside its matrix. The scales lie as `empty_copy` has them, with that longer stride.
    For square blocks the two copies are the same arithmetic, which the compiler merges.
    """
    if first_ptr is not None:
        first_scale = tile_scales(
            x, top, left, rows, cols, first_amax_ptr, first_scale_ptr, first_stride, BLOCK_ROWS == 1,
            BLOCK_ROWS, BLOCK_COLS, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO,
        )  # fmt: skip
        store_window(first_ptr, to_fp8(x, first_scale, FP8_MAX, VIA_FP16), top, left, rows, cols)
    if second_ptr is not None:
        second_scale = tile_scales(
            x, top, left, rows, cols, second_amax_ptr, second_scale_ptr, second_stride,
            BLOCK_ROWS != 1 if TRANSPOSED else BLOCK_COLS == 1,
            BLOCK_COLS, BLOCK_ROWS, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO,
        )  # fmt: skip
        second = to_fp8(x, second_scale, FP8_MAX, VIA_FP16)
        if TRANSPOSED:
            store_transposed(second_ptr, second, top, left, padded_rows, cols, IN_WORDS)
        else:
            store_window(second_ptr, second, top, left, rows, cols)
