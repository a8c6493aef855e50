"""One pass for a tensor's ordinary statistics, and one for what its FP8 copy lost."""

import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels import statistics_buffer as fields
from distfp8_kernels.formats import FP8_MAX
from distfp8_kernels.gpu.blocks import cell_count, extents, load_cells, scale_grid, spread
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.tiles import RUN, is_finite, load_tile, runs, tile_corner
from distfp8_kernels.matrix import QuantizedMatrix

# 8 elements a thread: with 16, the float64 sums spill registers on the unaligned path.
TILE_ROWS, TILE_COLS, WARPS, PROGRAMS = tl.constexpr(8), tl.constexpr(256), 8, 1024
INF = tl.constexpr(float("inf"))


@triton.jit
def _run_sums(tile: tl.tensor) -> tl.tensor:
    return tl.sum(runs(tile), axis=2)


@triton.jit
def _run_maxima(tile: tl.tensor, counts: tl.tensor) -> tl.tensor:
    return tl.max(runs(tl.where(counts, tile, -INF)), axis=2)


@triton.jit
def _add(field_ptr: tl.tensor, sums: tl.tensor) -> None:
    tl.atomic_add(field_ptr, tl.sum(sums.to(tl.float64)), sem="relaxed")


@triton.jit
def _raise_to(field_ptr: tl.tensor, maxima: tl.tensor) -> None:
    tl.atomic_max(field_ptr, tl.max(maxima).to(tl.float64), sem="relaxed")


@triton.jit
def _count(field_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> None:
    tl.store(field_ptr, tl.full((), 1, tl.float64) * rows * cols)


@triton.jit(do_not_specialize=["tiles", "rows"], do_not_specialize_on_alignment=["buffer_ptr"])
def _statistics_kernel(
    x_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
) -> None:
    first = tl.load(x_ptr).to(tl.float32)
    pivot = tl.where(is_finite(first), first, 0.0).to(tl.float64)
    shifted_sum = tl.zeros((TILE_ROWS, TILE_COLS // RUN), tl.float64)
    shifted_squares, abs_sum, squares = shifted_sum, shifted_sum, shifted_sum
    nans = tl.zeros((TILE_ROWS, TILE_COLS // RUN), tl.int32)
    infs = nans
    largest = tl.full((TILE_ROWS, TILE_COLS // RUN), -INF, tl.float32)
    neg_min, neg_smallest = largest, largest
    tile = tl.program_id(0)
    while tile < tiles:
        top, left = tile_corner(tile, cols, TILE_ROWS, TILE_COLS)
        row, col = top + tl.arange(0, TILE_ROWS), left + tl.arange(0, TILE_COLS)
        inside = (row < rows)[:, None] & (col < cols)[None, :]
        x = load_tile(x_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
        wide = x.to(tl.float64)
        shifted = tl.where(inside, wide - pivot, 0.0)
        shifted_sum += _run_sums(shifted)
        shifted_squares += _run_sums(shifted * shifted)
        abs_sum += _run_sums(tl.abs(wide))
        squares += _run_sums(wide * wide)
        nans += _run_sums((x != x).to(tl.int32))
        infs += _run_sums((tl.abs(x) == INF).to(tl.int32))
        largest = tl.maximum(largest, _run_maxima(x, inside & (x == x)))
        neg_min = tl.maximum(neg_min, _run_maxima(-x, inside & (x == x)))
        neg_smallest = tl.maximum(neg_smallest, _run_maxima(-tl.abs(x), tl.abs(x) > 0))
        tile += tl.num_programs(0)
    _add(buffer_ptr + fields.SHIFTED_SUM, shifted_sum)
    _add(buffer_ptr + fields.SHIFTED_SQUARES, shifted_squares)
    _add(buffer_ptr + fields.ABS_SUM, abs_sum)
    _add(buffer_ptr + fields.SQUARES, squares)
    _add(buffer_ptr + fields.NANS, nans)
    _add(buffer_ptr + fields.INFS, infs)
    _raise_to(buffer_ptr + fields.MAX, largest)
    _raise_to(buffer_ptr + fields.NEG_MIN, neg_min)
    _raise_to(buffer_ptr + fields.NEG_SMALLEST, neg_smallest)
    if tl.program_id(0) == 0:
        _count(buffer_ptr + fields.COUNT, rows, cols)
        tl.store(buffer_ptr + fields.PIVOT, pivot)


@triton.jit(
    do_not_specialize=["tiles", "rows", "scale_col_stride"], do_not_specialize_on_alignment=["buffer_ptr"]
)
def _fp8_statistics_kernel(
    x_ptr: tl.tensor,
    data_ptr: tl.tensor,
    scale_inv_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    data_row_stride: tl.tensor,
    data_col_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_col_stride: tl.tensor,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    largest = tl.full(
        (cell_count(BLOCK_ROWS, TILE_ROWS), cell_count(BLOCK_COLS, TILE_COLS)), -INF, tl.float32
    )
    neg_min = largest
    squared_error = tl.zeros((TILE_ROWS, TILE_COLS // RUN), tl.float64)
    underflows = tl.zeros((TILE_ROWS, TILE_COLS // RUN), tl.int32)
    overflows, nans, infs = underflows, underflows, underflows
    tile = tl.program_id(0)
    while tile < tiles:
        top, left = tile_corner(tile, cols, TILE_ROWS, TILE_COLS)
        row, col = top + tl.arange(0, TILE_ROWS), left + tl.arange(0, TILE_COLS)
        scales, inside = load_cells(
            scale_inv_ptr, top, left, rows, cols, scale_row_stride, scale_col_stride,
            BLOCK_ROWS, BLOCK_COLS, TILE_ROWS, TILE_COLS,
        )  # fmt: skip
        largest = tl.maximum(largest, tl.where(inside, scales, -INF))
        neg_min = tl.maximum(neg_min, tl.where(inside, -scales, -INF))
        scale_inv = spread(scales, TILE_ROWS, TILE_COLS)
        x = load_tile(x_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
        data = load_tile(data_ptr, row, col, rows, cols, data_row_stride, data_col_stride).to(tl.float32)
        error = x.to(tl.float64) - data.to(tl.float64) * scale_inv.to(tl.float64)
        squared_error += _run_sums(error * error)
        underflows += _run_sums(((x != 0) & (data == 0)).to(tl.int32))
        overflows += _run_sums((tl.abs(x) > LIMIT * scale_inv).to(tl.int32))
        nans += _run_sums((x != x).to(tl.int32))
        infs += _run_sums((tl.abs(x) == INF).to(tl.int32))
        tile += tl.num_programs(0)
    _add(buffer_ptr + fields.SQUARED_ERROR, squared_error)
    _add(buffer_ptr + fields.UNDERFLOWS, underflows)
    _add(buffer_ptr + fields.OVERFLOWS, overflows)
    _add(buffer_ptr + fields.NANS, nans)
    _add(buffer_ptr + fields.INFS, infs)
    _raise_to(buffer_ptr + fields.SCALE_INV_MAX, largest)
    _raise_to(buffer_ptr + fields.NEG_SCALE_INV_MIN, neg_min)
    if tl.program_id(0) == 0:
        _count(buffer_ptr + fields.COUNT, rows, cols)


def _tiles(x: Tensor) -> int:
    return ceil_div(x.shape[0], TILE_ROWS.value) * ceil_div(x.shape[1], TILE_COLS.value)


def _programs(x: Tensor) -> int:
    # Each program ends in atomics on one buffer, so it should have several tiles to show for them.
    return min(ceil_div(_tiles(x), 8), PROGRAMS)


def statistics(x: Tensor, buffer: Tensor) -> None:
    launch(
        _statistics_kernel,
        _programs(x),
        (x, buffer, _tiles(x), *x.shape, *x.stride()),
        constants(num_warps=WARPS),
    )


def fp8_statistics(x: Tensor, copy: QuantizedMatrix, buffer: Tensor) -> None:
    scales, (block_rows, block_cols) = scale_grid(copy), extents(copy.block)
    strides = *x.stride(), *copy.data.stride(), *scales.stride()
    launch(
        _fp8_statistics_kernel,
        _programs(x),
        (x, copy.data, scales, buffer, _tiles(x), *x.shape, *strides),
        constants(
            LIMIT=FP8_MAX[copy.data.dtype] * fields.OVERFLOW_SLACK,
            BLOCK_ROWS=block_rows,
            BLOCK_COLS=block_cols,
            num_warps=WARPS,
        ),
    )
