"""The amax of blocks, and the cast that makes a row copy and a column copy from one read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.formats import FP8_MAX, Block, Fp8Matrix, ScaleRule, aligned
from distfp8_kernels.gpu import cast_transpose
from distfp8_kernels.gpu.block_quantize import quantize_and_store
from distfp8_kernels.gpu.blocks import WHOLE, addressable, cell_amax, cells, extents
from distfp8_kernels.gpu.launcher import launch
from distfp8_kernels.gpu.sources import Reading, reading, source_tiles
from distfp8_kernels.producers import Source

# A tile is as low as its blocks allow. On 128 rows, 16 warps spend more instructions on scales, and spill.
LEAST_TILE_ROWS, TILE_COLS = 64, 128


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
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    first_amax_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    for step in range(FORM.steps):
        tiles = source_tiles(
            x_ptr, row_stride, col_stride, operands, tl.program_id(0), step, rows, cols, FORM
        )
        for side in tl.static_range(len(tiles)):
            x, top, left = tiles[side]
            if first_amax_ptr is not None:
                _store_amax(first_amax_ptr, x, top, left, rows, cols, BLOCK_ROWS, BLOCK_COLS)
            if second_amax_ptr is not None:
                _store_amax(second_amax_ptr, x, top, left, rows, cols, BLOCK_COLS, BLOCK_ROWS)


@triton.jit(do_not_specialize=["rows"])
def _block_cast_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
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
    FORM: tl.constexpr,
) -> None:
    for step in range(FORM.steps):
        tiles = source_tiles(
            x_ptr, row_stride, col_stride, operands, tl.program_id(0), step, rows, cols, FORM
        )
        for side in tl.static_range(len(tiles)):
            x, top, left = tiles[side]
            quantize_and_store(
                x, top, left, rows, cols, padded_rows,
                first_ptr, first_amax_ptr, first_scale_ptr, first_row_stride, first_col_stride,
                second_ptr, second_amax_ptr, second_scale_ptr, second_row_stride, second_col_stride,
                BLOCK_ROWS, BLOCK_COLS, TRANSPOSED, FP8_MAX, HEADROOM, EPSILON, POWER_OF_TWO, VIA_FP16,
            )  # fmt: skip


def _reading(x: Source, block: Block, columnwise: bool) -> Reading:
    unit = block.rows or 1, block.cols or 1
    if columnwise:
        unit = max(unit), max(unit)
    tile = max(LEAST_TILE_ROWS, unit[0]), TILE_COLS
    if tile[0] > LEAST_TILE_ROWS and isinstance(x, Tensor) and 1 not in x.stride():
        # Without a contiguous axis, a tall tile spills under Triton 3.6.
        x = x.contiguous()
    return reading(x, tile, unit, by_rows=block.rows == 1 and not columnwise)


def block_amax(
    x: Source, block: Block, rowwise: bool, columnwise: bool
) -> tuple[Tensor | None, Tensor | None]:
    def grid(of: Block) -> Tensor:
        amax = x.new_empty(of.grid(*x.shape), dtype=torch.float32)
        # Blocks that span tiles are raised from 0 by atomics.
        return amax.zero_() if None in block else amax

    first, second = grid(block) if rowwise else None, grid(block.transposed()) if columnwise else None
    source, (block_rows, block_cols) = _reading(x, block, columnwise), extents(block)
    launch(
        _block_amax_kernel,
        source.shares,
        (*source.args, first, second, *x.shape),
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
        **source.constants(),
    )
    return first, second


def empty_copy(
    x: Source, shape: tuple[int, int], dtype: torch.dtype, block: Block, rule: ScaleRule
) -> Fp8Matrix:
    """Its scales lie as cuBLAS reads them: those of one-row blocks column by column, others row by row."""
    grid = block.grid(*shape)
    strides = (1, max(grid[0], 1)) if block.rows == 1 and grid[1] > 1 else (max(grid[1], 1), 1)
    scale_dtype = torch.float8_e8m0fnu if rule.e8m0 else torch.float32
    scale_inv = torch.empty_strided(grid, strides, dtype=scale_dtype, device=x.device)
    return Fp8Matrix(x.new_empty(shape, dtype=dtype), scale_inv, block)


def _destination(copy: Fp8Matrix | None, amax: Tensor | None, transposed: bool) -> tuple[object, ...]:
    if copy is None:
        return None, None, None, 0, 0
    strides = copy.scale_inv.stride()
    amax = None if amax is None else amax.contiguous()
    return copy.data, amax, addressable(copy.scale_inv), *(strides[::-1] if transposed else strides)


def cast_blocks(
    x: Source,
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
    source, (block_rows, block_cols) = _reading(x, block, columnwise), extents(block)
    launch(
        _block_cast_kernel,
        source.shares,
        (
            *(*source.args, rows, cols, aligned(rows)),
            *_destination(first, row_amax, False),
            *_destination(second, row_amax if shared else column_amax, transposed),
        ),
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
        TRANSPOSED=transposed,
        FP8_MAX=FP8_MAX[dtype],
        HEADROOM=2.0**rule.margin,
        EPSILON=rule.epsilon,
        POWER_OF_TWO=rule.power_of_two,
        VIA_FP16=cast_transpose.converts_via_fp16(x.device),
        **source.constants(),
    )
    return first, first if columnwise and second is None else second
