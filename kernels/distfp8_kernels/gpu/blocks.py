"""Device functions for grids of block scales, and how the host hands such a grid to a kernel.

A tile is divided into cells: the largest rectangles that never straddle two blocks. Each cell has one scale.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.formats import Block
from distfp8_kernels.gpu.tiles import finite_or_nan, load_tile
from distfp8_kernels.matrix import QuantizedMatrix

# The extent of a block that covers a whole axis: a power of two that no index reaches.
WHOLE = tl.constexpr(2**62)


@functools.cache
def extents(block: Block) -> tuple[int, int]:
    return block.rows or WHOLE.value, block.cols or WHOLE.value


def addressable(scale_inv: Tensor) -> Tensor:
    """Triton has no E8M0 type, so kernels take those scales as bytes."""
    return scale_inv.view(torch.uint8) if scale_inv.dtype == torch.float8_e8m0fnu else scale_inv


def scale_grid(matrix: QuantizedMatrix) -> Tensor:
    """The scales with the shape of their grid. A misfit raises, before a kernel reads past them."""
    grid, scale_inv = matrix.block.grid(*matrix.data.shape), matrix.scale_inv
    return addressable(scale_inv if scale_inv.shape == grid else scale_inv.expand(grid))


@triton.constexpr_function
def cell_count(extent: int, tile: int) -> int:
    return tile // min(extent & -extent, tile)


@triton.jit
def cells(
    start: tl.tensor, length: tl.tensor, EXTENT: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis: the block of each cell of the tile at `start`, and the number of blocks."""
    CELLS: tl.constexpr = cell_count(EXTENT, TILE)
    if EXTENT == WHOLE:
        return tl.zeros((1,), tl.int64), tl.full((), 1, tl.int32)
    elif EXTENT * CELLS == TILE:
        # Written so that Triton sees neighbouring addresses.
        return start // EXTENT + tl.arange(0, CELLS), tl.cdiv(length, EXTENT)
    else:
        return (start + tl.arange(0, CELLS) * (TILE // CELLS)) // EXTENT, tl.cdiv(length, EXTENT)


@triton.jit
def cell_amax(x: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """The largest finite magnitude in each of the ROWS by COLS cells of a tile."""
    size = tl.abs(finite_or_nan(x))
    if COLS == 1:
        size = tl.max(size, axis=1, keep_dims=True)
    elif x.shape[1] > COLS:
        size = tl.max(tl.reshape(size, (x.shape[0], COLS, x.shape[1] // COLS)), axis=2)
    if ROWS == 1:
        size = tl.max(size, axis=0, keep_dims=True)
    elif x.shape[0] > ROWS:
        size = tl.max(tl.reshape(size, (ROWS, x.shape[0] // ROWS, COLS)), axis=1)
    # A maximum is NaN only if all of its cell is.
    return tl.where(size > 0, size, 0.0)


@triton.jit
def spread(values: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr) -> tl.tensor:
    """One value a cell, in a shape that broadcasts against the tile."""
    ROWS: tl.constexpr = values.shape[0]
    COLS: tl.constexpr = values.shape[1]
    if ROWS > 1 and ROWS < TILE_ROWS:
        values = tl.reshape(
            tl.broadcast_to(values[:, None, :], (ROWS, TILE_ROWS // ROWS, COLS)), (TILE_ROWS, COLS)
        )
    if COLS > 1 and COLS < TILE_COLS:
        values = tl.reshape(
            tl.broadcast_to(values[:, :, None], (values.shape[0], COLS, TILE_COLS // COLS)),
            (values.shape[0], TILE_COLS),
        )
    return values


@triton.jit
def as_fp32(scale_inv: tl.tensor) -> tl.tensor:
    if scale_inv.dtype == tl.uint8:
        exponent = scale_inv.to(tl.int32)
        # One more bit makes the two ends right: 0 is the subnormal 2**-127, and 255 is NaN.
        bits = (exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 0x400000, 0)
        scale_inv = bits.to(tl.float32, bitcast=True)
    return scale_inv


@triton.jit
def load_grid(
    grid_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    grid_rows: tl.tensor,
    grid_cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
) -> tl.tensor:
    # As a 2-D tile, a single value or line would be loaded again for each element that a thread holds.
    if row.shape[0] == 1 and col.shape[0] == 1:
        i, j = tl.sum(row), tl.sum(col)
        inside = (i < grid_rows) & (j < grid_cols)
        return tl.broadcast_to(tl.load(grid_ptr + i * row_stride + j * col_stride, inside, 0.0), (1, 1))
    elif row.shape[0] == 1 or col.shape[0] == 1:
        inside = (row < grid_rows) & (col < grid_cols)
        line = tl.load(grid_ptr + row * row_stride + col * col_stride, mask=inside, other=0.0)
        return tl.expand_dims(line, 0 if row.shape[0] == 1 else 1)
    else:
        return load_tile(grid_ptr, row, col, grid_rows, grid_cols, row_stride, col_stride)


@triton.jit
def load_cells(
    grid_ptr: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The fp32 scale of each cell of a tile, and whether the cell is inside the matrix."""
    row, grid_rows = cells(top, rows, BLOCK_ROWS, TILE_ROWS)
    col, grid_cols = cells(left, cols, BLOCK_COLS, TILE_COLS)
    values = load_grid(grid_ptr, row, col, grid_rows, grid_cols, row_stride, col_stride)
    return as_fp32(values), (row < grid_rows)[:, None] & (col < grid_cols)[None, :]
