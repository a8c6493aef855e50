"""The amax of blocks, and the cast that makes a row copy and a column copy from one read."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.formats import FP8_MAX, Block, Fp8Matrix, ScaleRule, aligned
from distfp8_kernels.gpu import cast_transpose
from distfp8_kernels.gpu.block_quantize import quantize_and_store
from distfp8_kernels.gpu.blocks import WHOLE, addressable, cell_amax, cells, extents
from distfp8_kernels.gpu.launcher import ceil_div, launch
from distfp8_kernels.gpu.tiles import tile_corner, window

# A tile is as low as its blocks allow. On 128 rows, 16 warps spend more instructions on scales, and spill.
LEAST_TILE_ROWS, TILE_COLS, WARPS = 64, 128, 8


@triton.jit
def _store_amax(
    amax_ptr: tl.tensor,
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row, grid_rows = cells(top, rows, BLOCK_ROWS, x.shape[0])
    col, grid_cols = cells(left, cols, BLOCK_COLS, x.shape[1])
    amax = cell_amax(x, row.shape[0], col.shape[0])
    offsets = row[:, None] * grid_cols + col[None, :]
    inside = (row < grid_rows)[:, None] & (col < grid_cols)[None, :]
    if BLOCK_ROWS == WHOLE or BLOCK_COLS == WHOLE:
        # Magnitudes order as their bits do, and an integer maximum is one atomic, not two.
        bits = amax.to(tl.int32, bitcast=True)
        tl.atomic_max(amax_ptr.to(tl.pointer_type(tl.int32)) + offsets, bits, mask=inside, sem="relaxed")
    else:
        tl.store(amax_ptr + offsets, amax, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _block_amax_kernel(
    x_ptr: tl.tensor,
    first_amax_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), cols, TILE_ROWS, TILE_COLS)
    addresses, inside = window(x_ptr, top, left, rows, cols, row_stride, col_stride, TILE_ROWS, TILE_COLS)
    x = tl.load(addresses, mask=inside, other=0.0).to(tl.float32)
    if first_amax_ptr is not None:
        _store_amax(first_amax_ptr, x, top, left, rows, cols, BLOCK_ROWS, BLOCK_COLS)
    if second_amax_ptr is not None:
        _store_amax(second_amax_ptr, x, top, left, rows, cols, BLOCK_COLS, BLOCK_ROWS)


@triton.jit(do_not_specialize=["rows"])
def _block_cast_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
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
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), cols, TILE_ROWS, TILE_COLS)
    addresses, inside = window(x_ptr, top, left, rows, cols, row_stride, col_stride, TILE_ROWS, TILE_COLS)
    x = tl.load(addresses, mask=inside, other=0.0).to(tl.float32)
    quantize_and_store(
        x, top, left, rows, cols, padded_rows,
        first_ptr, first_amax_ptr, first_scale_ptr, first_row_stride, first_col_stride,
        second_ptr, second_amax_ptr, second_scale_ptr, second_row_stride, second_col_stride,
        BLOCK_ROWS, BLOCK_COLS, TRANSPOSED, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO, VIA_FP16,
    )  # fmt: skip


@functools.cache
def _tiling(block: Block, columnwise: bool) -> dict[str, int]:
    tile_rows = max(LEAST_TILE_ROWS, block.rows or 0, (block.cols or 0) * columnwise)
    block_rows, block_cols = extents(block)
    return {
        "BLOCK_ROWS": block_rows,
        "BLOCK_COLS": block_cols,
        "TILE_ROWS": tile_rows,
        "TILE_COLS": TILE_COLS,
        "num_warps": WARPS,
    }


def _tiles(rows: int, cols: int, tiling: dict[str, int]) -> int:
    # An axis of length 0 still has a block if that covers it whole, and so a scale to write.
    return max(ceil_div(rows, tiling["TILE_ROWS"]), 1) * max(ceil_div(cols, TILE_COLS), 1)


def block_amax(
    x: Tensor, block: Block, rowwise: bool, columnwise: bool
) -> tuple[Tensor | None, Tensor | None]:
    rows, cols = x.shape
    # Blocks that span tiles are raised from 0 by atomics.
    allocate = x.new_zeros if None in block else x.new_empty
    first = allocate(block.grid(rows, cols), dtype=torch.float32) if rowwise else None
    second = allocate(block.transposed().grid(rows, cols), dtype=torch.float32) if columnwise else None
    tiling = _tiling(block, columnwise)
    launch(
        _block_amax_kernel, _tiles(rows, cols, tiling), (x, first, second, rows, cols, *x.stride()), **tiling
    )
    return first, second


def empty_copy(
    x: Tensor, shape: tuple[int, int], dtype: torch.dtype, block: Block, rule: ScaleRule
) -> Fp8Matrix:
    """Its scales lie as cuBLAS reads them: those of one-row blocks column by column, others row by row."""
    grid = block.grid(*shape)
    strides = (1, max(grid[0], 1)) if block.rows == 1 and grid[1] > 1 else (max(grid[1], 1), 1)
    scale_inv = x.new_empty_strided(grid, strides, dtype=torch.float8_e8m0fnu if rule.e8m0 else torch.float32)
    return Fp8Matrix(x.new_empty(shape, dtype=dtype), scale_inv, block)


def _destination(copy: Fp8Matrix | None, amax: Tensor | None, transposed: bool) -> tuple[object, ...]:
    if copy is None:
        return None, None, None, 0, 0
    strides = copy.scale_inv.stride()
    amax = None if amax is None else amax.contiguous()
    return copy.data, amax, addressable(copy.scale_inv), *(strides[::-1] if transposed else strides)


def cast_blocks(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    rowwise: bool,
    columnwise: bool,
    transposed: bool,
    row_amax: Tensor | None,
    column_amax: Tensor | None,
) -> tuple[Fp8Matrix | None, Fp8Matrix | None]:
    rows, cols = x.shape
    first = empty_copy(x, (rows, cols), dtype, block, rule) if rowwise else None
    second = None
    shared = rowwise and block.rows == block.cols
    if columnwise and transposed:
        second = empty_copy(x, (cols, aligned(rows)), dtype, block, rule)
    elif columnwise and not shared:
        second = empty_copy(x, (rows, cols), dtype, block.transposed(), rule)
    tiling = _tiling(block, columnwise)
    if tiling["TILE_ROWS"] > LEAST_TILE_ROWS and 1 not in x.stride():
        # Without a contiguous axis, a tall tile spills under Triton 3.6.
        x = x.contiguous()
    launch(
        _block_cast_kernel,
        _tiles(rows, cols, tiling),
        (
            *(x, *x.stride(), rows, cols, aligned(rows)),
            *_destination(first, row_amax, False),
            *_destination(second, row_amax if shared else column_amax, transposed),
        ),
        TRANSPOSED=transposed,
        FP8_MAX=FP8_MAX[dtype],
        HEADROOM=2.0**rule.margin,
        EPSILON=rule.epsilon,
        POWER_OF_TWO=rule.power_of_two,
        VIA_FP16=cast_transpose.converts_via_fp16(x.device),
        **tiling,
    )
    return first, first if columnwise and second is None else second
