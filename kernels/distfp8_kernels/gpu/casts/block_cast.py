"""The amax of blocks, and the cast that makes a row copy and a column copy from one read."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels import devices
from distfp8_kernels.formats import PER_ROW, Block, ScaleRule, aligned
from distfp8_kernels.gpu.blocks import WHOLE, addressable, cell_amax, cells, extents
from distfp8_kernels.gpu.casts.block_quantize import tile_scales
from distfp8_kernels.gpu.casts.conversion import conversion, to_fp8
from distfp8_kernels.gpu.casts.stochastic_rounding import to_fp8_stochastically
from distfp8_kernels.gpu.casts.transposes import loads_runs, store_transposed
from distfp8_kernels.gpu.producers.sources import (
    Reading,
    for_rows,
    measuring_tile,
    reading,
    source_tiles,
    tile_for,
)
from distfp8_kernels.gpu.runtime.launcher import Constants, constants, launch
from distfp8_kernels.gpu.runtime.tuning import tunings
from distfp8_kernels.gpu.tiles import store_window
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.producers import Activated, Normalized, Producer, Source

# A row of up to this many tiles is still cast in one read, by as many times the warps.
ROW_GROWTH = 2


@triton.jit
def store_amax(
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
    value_ptr: tl.tensor,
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
            if value_ptr is not None:
                store_window(value_ptr, x.to(FORM.dtype), top, left, rows, cols)
            if first_amax_ptr is not None:
                store_amax(first_amax_ptr, x, top, left, rows, cols, BLOCK_ROWS, BLOCK_COLS)
            if second_amax_ptr is not None:
                store_amax(second_amax_ptr, x, top, left, rows, cols, BLOCK_COLS, BLOCK_ROWS)


@triton.jit(do_not_specialize=["rows", "first_stride", "second_stride"])
def _block_cast_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    value_ptr: tl.tensor,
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
    CAST: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Writes the two copies of `cast_blocks`, each unless its pointer is None.

    The scales lie as `empty_copy` has them, with that longer stride. For square blocks the two copies are
    the same arithmetic, which the compiler merges.
    """
    for step in range(FORM.steps):
        tiles = source_tiles(
            x_ptr, row_stride, col_stride, operands, tl.program_id(0), step, rows, cols, FORM
        )
        for side in tl.static_range(len(tiles)):
            x, top, left = tiles[side]
            if value_ptr is not None:
                store_window(value_ptr, x.to(FORM.dtype), top, left, rows, cols)
            if first_ptr is not None:
                first_scale = tile_scales(
                    x, top, left, rows, cols, first_amax_ptr, first_scale_ptr, first_stride,
                    BLOCK_ROWS == 1, BLOCK_ROWS, BLOCK_COLS, CAST,
                )  # fmt: skip
                store_window(first_ptr, to_fp8(x, first_scale, CAST), top, left, rows, cols)
            if second_ptr is not None:
                second_scale = tile_scales(
                    x, top, left, rows, cols, second_amax_ptr, second_scale_ptr, second_stride,
                    BLOCK_ROWS != 1 if TRANSPOSED else BLOCK_COLS == 1, BLOCK_COLS, BLOCK_ROWS, CAST,
                )  # fmt: skip
                if CAST.stochastic:
                    second = to_fp8_stochastically(x, second_scale, top, left, CAST)
                else:
                    second = to_fp8(x, second_scale, CAST)
                if TRANSPOSED:
                    store_transposed(second_ptr, second, top, left, padded_rows, cols, padded_rows, IN_WORDS)
                else:
                    store_window(second_ptr, second, top, left, rows, cols)


def reading_blocks(x: Source, block: Block, columnwise: bool, job: str, by_rows: bool = True) -> Reading:
    height, width = block.rows or 1, block.cols or 1
    if columnwise:
        height = width = max(height, width)
    if height > 64:
        job = "large square cast"
        if isinstance(x, Tensor) and 1 not in x.stride():
            # Without a contiguous axis, a tall tile spills under Triton 3.6.
            x = x.contiguous()
    elif height > 1:
        job = "small square cast"
    return reading(x, tile_for(job, x), (height, width), by_rows and block.rows == 1 and not columnwise)


def _whole_rows(x: Source) -> Reading | None:
    """A reading in which each tile holds whole rows, if they are short enough and contiguous."""
    if isinstance(x, Normalized) and x.rstd is None:
        tile = measuring_tile(x)
    elif (
        isinstance(x, Tensor | Normalized | Activated)
        and (x if isinstance(x, Tensor) else x.x).stride(1) == 1
    ):
        tile = for_rows(tunings(x.device)["whole row cast"], x.shape[1], ROW_GROWTH)
    else:
        return None
    return reading(x, tile) if x.shape[1] <= tile.cols else None


def kept_value(x: Source) -> Tensor | None:
    """Where the launch that follows must write a producer's values, if they are wanted."""
    if isinstance(x, Producer) and x.keeps_value:
        x.value = x.new_empty(*x.shape, dtype=x.dtype)
        return x.value
    return None


@functools.lru_cache(1024)
def _grids(shape: tuple[int, ...], block: Block) -> tuple[tuple[int, int], tuple[int, int]]:
    return block.grid(*shape), block.transposed().grid(*shape)


@functools.cache
def with_block(form: Constants, block: Block) -> Constants:
    block_rows, block_cols = extents(block)
    return constants(BLOCK_ROWS=block_rows, BLOCK_COLS=block_cols, **form.values)


def empty_grids(
    x: Source,
    grid: tuple[int, int],
    other_grid: tuple[int, int],
    rowwise: bool,
    columnwise: bool,
    zeroed: bool,
) -> tuple[Tensor | None, Tensor | None]:
    # Each starts 16-byte aligned.
    start = aligned(grid[0] * grid[1]) * rowwise
    both = x.new_empty(start + other_grid[0] * other_grid[1] * columnwise, dtype=torch.float32)
    if zeroed:
        both.zero_()
    first = both.as_strided(grid, (grid[1], 1)) if rowwise else None
    second = both.as_strided(other_grid, (other_grid[1], 1), start) if columnwise else None
    return first, second


def block_amax(
    x: Source, block: Block, rowwise: bool, columnwise: bool
) -> tuple[Tensor | None, Tensor | None]:
    shape = x.shape
    # Blocks that span tiles are raised from 0 by atomics.
    first, second = empty_grids(x, *_grids(shape, block), rowwise, columnwise, None in block)
    args, shares, form = reading_blocks(x, block, columnwise, "block amax")
    launch(_block_amax_kernel, shares, (*args, kept_value(x), first, second, *shape), with_block(form, block))
    return first, second


def scale_strides(grid: tuple[int, int], block: Block) -> tuple[int, int]:
    return (1, max(grid[0], 1)) if block.rows == 1 and grid[1] > 1 else (max(grid[1], 1), 1)


@functools.lru_cache(1024)
def _layout(rows: int, cols: int, block: Block) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """The rows that a copy has room for, and the shape and the strides of their scales."""
    padded_rows = aligned(rows) if block.cols == 128 else rows
    grid = block.grid(padded_rows, cols)
    return padded_rows, grid, scale_strides(grid, block)


def empty_copy(
    x: Source, rows: int, cols: int, dtype: torch.dtype, block: Block, rule: ScaleRule
) -> QuantizedMatrix:
    """Its scales lie as cuBLAS reads them: those of one-row blocks column by column, others row by row.

    With blocks of 128, cuBLAS takes rows in multiples of 16. There is room for those, so none are copied.
    """
    padded_rows, grid, strides = _layout(rows, cols, block)
    data = x.new_empty(padded_rows, cols, dtype=dtype)
    scale_inv = data.new_empty_strided(
        grid, strides, dtype=torch.float8_e8m0fnu if rule.e8m0 else torch.float32
    )
    if padded_rows != rows:
        data, scale_inv = data[:rows], scale_inv[: block.grid(rows, cols)[0]]
    return QuantizedMatrix(data, scale_inv, block)


@functools.cache
def _constants(
    form: Constants,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    platform: devices.Platform,
    transposed: bool,
    in_words: bool,
) -> Constants:
    cast = conversion(dtype, rule, platform)
    return constants(TRANSPOSED=transposed, IN_WORDS=in_words, CAST=cast, **with_block(form, block).values)


def destination(copy: QuantizedMatrix | None, amax: Tensor | None) -> tuple[object, ...]:
    if copy is None:
        return None, None, None, 0
    amax = None if amax is None else amax.contiguous()
    return copy.data, amax, addressable(copy.scale_inv), max(copy.scale_inv.stride())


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
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    rows, cols = x.shape
    padded_rows, source = aligned(rows), None
    if None in block and row_amax is None and column_amax is None:
        source = _whole_rows(x) if block == PER_ROW and not columnwise else None
        if source is None:
            row_amax, column_amax = block_amax(x, block, rowwise, columnwise)
            if isinstance(x, Producer) and x.value is not None:
                x = x.value
    first = empty_copy(x, rows, cols, dtype, block, rule) if rowwise else None
    second = None
    shared = rowwise and block.rows == block.cols
    if columnwise and transposed:
        second = empty_copy(x, cols, padded_rows, dtype, block, rule)
    elif columnwise and (rule.stochastic or not shared):
        second = empty_copy(x, rows, cols, dtype, block.transposed(), rule)
    job = "row and column cast" if None in block else "block cast"
    args, shares, form = source or reading_blocks(x, block, columnwise, job)
    copies = *destination(first, row_amax), *destination(second, row_amax if shared else column_amax)
    in_words = loads_runs(cols, args[1], args[2])
    launch(
        _block_cast_kernel,
        shares,
        (*args, kept_value(x), rows, cols, padded_rows, *copies),
        _constants(form, dtype, block, rule, devices.platform(x.device), transposed, in_words),
    )
    return first, first if columnwise and second is None else second
