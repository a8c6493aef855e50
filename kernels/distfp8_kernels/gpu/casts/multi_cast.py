"""The amax and the cast of many matrices, each in one launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from distfp8_kernels import devices
from distfp8_kernels.gpu.blocks import WHOLE, cell_amax, cells, extents, load_grid, spread
from distfp8_kernels.gpu.casts.block_cast import store_amax
from distfp8_kernels.gpu.casts.conversion import conversion, e8m0_scales, inverse, scale_from_amax, to_fp8
from distfp8_kernels.gpu.casts.transposes import store_transposed
from distfp8_kernels.gpu.runtime.dtypes import TRITON_DTYPES
from distfp8_kernels.gpu.runtime.launcher import Constants, ceil_div, constants, launch
from distfp8_kernels.gpu.tensor_table import address, find_row, length_at, pointer_at, upload
from distfp8_kernels.gpu.tiles import load_window, rounded, tile_corner, window
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.multi_cast_jobs import AmaxJob, CastJob

# A row of the table: the matrix, and then each copy.
X, ROWS, COLS, X_STRIDE, SCALE = map(tl.constexpr, range(1, 6))
ROWWISE, COLUMNWISE, WIDTH = map(tl.constexpr, (6, 12, 18))
# A copy's fields. Its scales' strides are those of their grid over the matrix.
DATA, STRIDE, AMAX, SCALE_INV, SCALE_ROW_STRIDE, SCALE_COL_STRIDE = map(tl.constexpr, range(6))
WARPS = 8


class Kind(NamedTuple):
    """What the jobs of a launch have in common."""

    dtype: Any
    rounded_to: Any
    # Whether the columns of the matrix are contiguous, and not its rows.
    is_transposed: bool
    aligned: bool
    block_rows: int
    block_cols: int
    rowwise: bool
    columnwise: bool
    tile_rows: int
    tile_cols: int
    e8m0: bool = False
    has_amax: bool = True
    has_scale: bool = False


@triton.jit
def _tile(table_ptr: tl.tensor, count: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """This program's row of the table, its values, and (top, left, rows, cols)."""
    row, tile = find_row(table_ptr, count, WIDTH)
    row_ptr = table_ptr + row * WIDTH
    rows, cols = length_at(row_ptr + ROWS, KIND.aligned), length_at(row_ptr + COLS, KIND.aligned)
    top, left = tile_corner(tile, cols.to(tl.int32), KIND.tile_rows, KIND.tile_cols)
    x_ptr = pointer_at(row_ptr + X, KIND.dtype, KIND.aligned)
    stride = length_at(row_ptr + X_STRIDE, KIND.aligned)
    if KIND.is_transposed:
        x = load_window(x_ptr, top, left, rows, cols, 1, stride, KIND.tile_rows, KIND.tile_cols)
    else:
        x = load_window(x_ptr, top, left, rows, cols, stride, 1, KIND.tile_rows, KIND.tile_cols)
    x = x.to(tl.float32)
    if KIND.rounded_to != KIND.dtype:
        x = rounded(x, KIND.rounded_to)
    return row_ptr, x, (top, left, rows, cols)


@triton.jit
def _raise_amax(
    copy_ptr: tl.tensor, x: tl.tensor, place: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    top, left, rows, cols = place
    store_amax(
        pointer_at(copy_ptr + AMAX, tl.float32, False), x, top, left, rows, cols, BLOCK_ROWS, BLOCK_COLS
    )


@triton.jit(do_not_specialize=["count"])
def _multi_amax_kernel(
    table_ptr: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    row_ptr, x, place = _tile(table_ptr, count, KIND)
    if KIND.rowwise:
        _raise_amax(row_ptr + ROWWISE, x, place, KIND.block_rows, KIND.block_cols)
    if KIND.columnwise:
        _raise_amax(row_ptr + COLUMNWISE, x, place, KIND.block_cols, KIND.block_rows)


@triton.jit
def _cast_tile(
    row_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    x: tl.tensor,
    place: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    KIND: tl.constexpr,
    CAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's FP8 values, and the `scale_inv` of its blocks."""
    top, left, rows, cols = place
    row, grid_rows = cells(top, rows, BLOCK_ROWS, x.shape[0])
    col, grid_cols = cells(left, cols, BLOCK_COLS, x.shape[1])
    if KIND.has_scale:
        scale = tl.broadcast_to(tl.load(pointer_at(row_ptr + SCALE, tl.float32, False)), (1, 1))
        scale_inv = tl.div_rn(tl.full((), 1.0, tl.float32), scale)
    else:
        if KIND.has_amax:
            amax_ptr = pointer_at(copy_ptr + AMAX, tl.float32, False)
            amax = load_grid(amax_ptr, row, col, grid_rows, grid_cols, grid_cols, 1)
        else:
            amax = cell_amax(x, row.shape[0], col.shape[0])
        if KIND.e8m0:
            scale, scale_inv = e8m0_scales(amax, CAST)
        else:
            scale = scale_from_amax(amax, CAST)
            scale_inv = inverse(scale, CAST)
    return to_fp8(x, spread(scale, x.shape[0], x.shape[1]), CAST), scale_inv


@triton.jit
def _store_scales(
    copy_ptr: tl.tensor,
    scale_inv: tl.tensor,
    place: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    top, left, rows, cols = place
    row, grid_rows = cells(top, rows, BLOCK_ROWS, KIND.tile_rows)
    col, grid_cols = cells(left, cols, BLOCK_COLS, KIND.tile_cols)
    stored = (row < grid_rows)[:, None] & (col < grid_cols)[None, :]
    # The first tile along a whole axis speaks for all.
    if BLOCK_ROWS == WHOLE:
        stored &= top == 0
    if BLOCK_COLS == WHOLE:
        stored &= left == 0
    row_stride, col_stride = tl.load(copy_ptr + SCALE_ROW_STRIDE), tl.load(copy_ptr + SCALE_COL_STRIDE)
    scales_ptr = pointer_at(copy_ptr + SCALE_INV, scale_inv.dtype, False)
    tl.store(scales_ptr + row[:, None] * row_stride + col[None, :] * col_stride, scale_inv, mask=stored)


@triton.jit(do_not_specialize=["count"])
def _multi_cast_kernel(
    table_ptr: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
    CAST: tl.constexpr,
) -> None:
    row_ptr, x, place = _tile(table_ptr, count, KIND)
    top, left, rows, cols = place
    first_ptr, second_ptr = row_ptr + ROWWISE, row_ptr + COLUMNWISE
    if KIND.has_scale and KIND.has_amax:
        _raise_amax(first_ptr if KIND.rowwise else second_ptr, x, place, WHOLE, WHOLE)
    if KIND.rowwise:
        data, scale_inv = _cast_tile(
            row_ptr, first_ptr, x, place, KIND.block_rows, KIND.block_cols, KIND, CAST
        )
        _store_scales(first_ptr, scale_inv, place, KIND.block_rows, KIND.block_cols, KIND)
        data_ptr = pointer_at(first_ptr + DATA, CAST.dtype, KIND.aligned)
        stride = length_at(first_ptr + STRIDE, KIND.aligned)
        addresses, inside = window(data_ptr, top, left, rows, cols, stride, 1, x.shape[0], x.shape[1])
        tl.store(addresses, data, mask=inside)
    if KIND.columnwise:
        if not (KIND.rowwise and KIND.block_rows == KIND.block_cols):
            data, scale_inv = _cast_tile(
                row_ptr, second_ptr, x, place, KIND.block_cols, KIND.block_rows, KIND, CAST
            )
        _store_scales(second_ptr, scale_inv, place, KIND.block_cols, KIND.block_rows, KIND)
        data_ptr, stride = (
            pointer_at(second_ptr + DATA, CAST.dtype, True),
            length_at(second_ptr + STRIDE, True),
        )
        IN_WORDS: tl.constexpr = KIND.aligned and not KIND.is_transposed
        store_transposed(data_ptr, data, top, left, tl.cdiv(rows, 16) * 16, cols, stride, IN_WORDS)


def _fields(copy: QuantizedMatrix | None, amax: torch.Tensor | None, is_transposed: bool) -> list[int]:
    if copy is None:
        return [0, 0, address(amax), 0, 0, 0]
    strides = copy.scale_inv.stride() if copy.scale_inv.dim() == 2 else (0, 0)
    addresses = address(copy.data), copy.data.stride(0), address(amax), address(copy.scale_inv)
    return [*addresses, *(reversed(strides) if is_transposed else strides)]


def _row_and_kind(
    job: AmaxJob | CastJob, copies: Sequence[QuantizedMatrix | None], scale: torch.Tensor | None
) -> tuple[list[int], Kind]:
    x, block = job.x, job.block
    is_transposed = x.stride(1) != 1 and x.shape[1] > 1
    matrix = [address(x), *x.shape, x.stride(int(is_transposed))]
    first, second = _fields(copies[0], job.row_amax, False), _fields(copies[1], job.column_amax, True)
    rowwise = copies[0] is not None or job.row_amax is not None
    columnwise = copies[1] is not None or job.column_amax is not None
    aligned = not any(value % 16 for value in (*matrix, *first[:2]))
    # A tile holds whole blocks. Without wide accesses it takes more registers.
    height, width = block.rows or 1, block.cols or 1
    if columnwise:
        height = width = max(height, width)
    tile = max(height, 64 if aligned else 32), max(width, 128 if aligned else 64)
    dtypes = TRITON_DTYPES[x.dtype], TRITON_DTYPES[job.dtype or x.dtype]
    kind = Kind(*dtypes, is_transposed, aligned, *extents(block), rowwise, columnwise, *tile)
    return [*matrix, address(scale), *first, *second], kind


def _launches(
    kernel: Any, tables: dict[Constants, list[list[int]]], device: torch.device
) -> list[Callable[[], None]]:
    launches: list[Callable[[], None]] = []
    for fixed, rows in tables.items():
        kind = fixed.values["KIND"]
        tiles = [ceil_div(row[1], kind.tile_rows) * ceil_div(row[2], kind.tile_cols) for row in rows]
        arguments = upload(rows, tiles, device), len(rows)
        launches.append(functools.partial(launch, kernel, sum(tiles), arguments, fixed))
    return launches


def amax_launches(jobs: Sequence[AmaxJob]) -> list[Callable[[], None]]:
    tables: dict[Constants, list[list[int]]] = {}
    for job in jobs:
        row, kind = _row_and_kind(job, (None, None), None)
        tables.setdefault(constants(KIND=kind, num_warps=WARPS), []).append(row)
    return _launches(_multi_amax_kernel, tables, jobs[0].x.device)


def cast_launches(jobs: Sequence[CastJob]) -> list[Callable[[], None]]:
    device, tables = jobs[0].x.device, dict[Constants, list[list[int]]]()
    for job in jobs:
        row, kind = _row_and_kind(job, (job.rowwise, job.columnwise), job.scale)
        kind = kind._replace(e8m0=job.rule.e8m0, has_amax=job.has_amax, has_scale=job.scale is not None)
        cast = conversion(job.first_copy.dtype, job.rule, devices.platform(device))
        tables.setdefault(constants(KIND=kind, CAST=cast, num_warps=WARPS), []).append(row)
    return _launches(_multi_cast_kernel, tables, device)
