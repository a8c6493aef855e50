"""The scales of the blocks in a tile."""

import triton
import triton.language as tl

from distfp8_kernels.gpu.blocks import WHOLE, cell_amax, cells, load_grid, spread
from distfp8_kernels.gpu.casts.conversion import e8m0_scales, inverse, scale_from_amax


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
    CAST: tl.constexpr,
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
        scale, scale_inv = e8m0_scales(amax, CAST)
    else:
        scale = scale_from_amax(amax, CAST)
        scale_inv = inverse(scale, CAST)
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
