"""The largest finite magnitude of a tensor, as partial maxima."""

import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.formats import AMAX_PARTS
from distfp8_kernels.gpu.launcher import ceil_div, launch
from distfp8_kernels.gpu.tiles import finite_magnitude, load_tile, tile_indices

TILE_ROWS, TILE_COLS, WARPS = 32, 256, 8


@triton.jit
def _amax_kernel(
    x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    PARTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    largest = tl.zeros((TILE_ROWS,), tl.float32)
    tile = program
    while tile < tiles:
        row, col = tile_indices(tile, cols, TILE_ROWS, TILE_COLS)
        x = load_tile(x_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
        largest = tl.maximum(largest, tl.max(finite_magnitude(x), axis=1))
        tile += tl.num_programs(0)
    tl.store(parts_ptr + program, tl.max(largest))
    if program == 0:
        part = tl.arange(0, PARTS)
        tl.store(parts_ptr + part, 0.0, mask=part >= tl.num_programs(0))


def amax(x: Tensor, out: Tensor) -> None:
    rows, cols = x.shape
    tiles = ceil_div(rows, TILE_ROWS) * ceil_div(cols, TILE_COLS)
    launch(
        _amax_kernel,
        min(max(tiles, 1), AMAX_PARTS),
        (x, out, tiles, rows, cols, *x.stride()),
        PARTS=AMAX_PARTS,
        TILE_ROWS=TILE_ROWS,
        TILE_COLS=TILE_COLS,
        num_warps=WARPS,
    )
