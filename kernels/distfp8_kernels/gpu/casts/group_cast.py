"""The amax and the cast of every group of a matrix, each in one launch."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels import devices
from distfp8_kernels.formats import PER_TENSOR, Block, ScaleRule
from distfp8_kernels.gpu.blocks import WHOLE
from distfp8_kernels.gpu.casts import block_cast
from distfp8_kernels.gpu.casts.block_cast import destination, kept_value, reading_blocks, store_amax
from distfp8_kernels.gpu.casts.block_quantize import tile_scales
from distfp8_kernels.gpu.casts.conversion import conversion, scale_from_amax, to_fp8
from distfp8_kernels.gpu.casts.stochastic_rounding import to_fp8_stochastically
from distfp8_kernels.gpu.casts.transposes import loads_runs, store_transposed
from distfp8_kernels.gpu.group_table import find_group, first_block, row_tiles, span
from distfp8_kernels.gpu.producers.sources import share_corner, tiles_at
from distfp8_kernels.gpu.runtime.launcher import Constants, ceil_div, constants, launch
from distfp8_kernels.gpu.tiles import largest_finite, store_window
from distfp8_kernels.groups import Groups, alignment
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.producers import ActivationGradient, Producer, Source


@triton.jit
def _grid_of_group(
    grid_ptr: tl.tensor,
    table: tl.tuple,
    group: tl.tensor,
    cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tl.tensor:
    """Where the group's part of a contiguous grid begins."""
    if BLOCK_COLS == WHOLE:
        return grid_ptr + first_block(table, group, BLOCK_ROWS)
    else:
        return grid_ptr + first_block(table, group, BLOCK_ROWS) * tl.cdiv(cols, BLOCK_COLS)


@triton.jit
def _keep_values(
    value_ptr: tl.tensor, tiles: tl.tuple, end: tl.tensor, cols: tl.tensor, FORM: tl.constexpr
) -> None:
    if value_ptr is not None:
        for side in tl.static_range(len(tiles)):
            x, top, left = tiles[side]
            store_window(value_ptr, x.to(FORM.dtype), top, left, end, cols)


@triton.jit(do_not_specialize=["count"])
def _group_amax_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    value_ptr: tl.tensor,
    table_ptr: tl.tensor,
    count: tl.tensor,
    cols: tl.tensor,
    first_amax_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    table = table_ptr, count
    top, corner = share_corner(tl.program_id(0), operands, cols, FORM)
    group, top = find_group(table, top, FORM.rows, 0)
    # Nobody's rows are read only for what a producer leaves behind.
    if FORM.kind == "tensor" and group == count:
        return
    start, end = span(table, group, 1)
    rows = (end - start).to(tl.int32)
    tiles = tiles_at(x_ptr, row_stride, col_stride, operands, start + top, corner, end, cols, FORM)
    _keep_values(value_ptr, tiles, end, cols, FORM)
    if group == count:
        return
    for side in tl.static_range(len(tiles)):
        x, _, left = tiles[side]
        if first_amax_ptr is not None:
            first = _grid_of_group(first_amax_ptr, table, group, cols, BLOCK_ROWS, BLOCK_COLS)
            store_amax(first, x, top, left, rows, cols, BLOCK_ROWS, BLOCK_COLS)
        if second_amax_ptr is not None:
            second = _grid_of_group(second_amax_ptr, table, group, cols, BLOCK_COLS, BLOCK_ROWS)
            store_amax(second, x, top, left, rows, cols, BLOCK_COLS, BLOCK_ROWS)


@triton.jit
def _block_scales(
    x: tl.tensor,
    place: tl.tuple,
    table: tl.tuple,
    amax_ptr: tl.tensor,
    scale_inv_ptr: tl.tensor,
    stride: tl.tensor,
    COLUMN_MAJOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    CAST: tl.constexpr,
) -> tl.tensor:
    """`tile_scales`, in the group's part of each grid."""
    group, top, left, rows, cols = place
    if amax_ptr is not None:
        amax_ptr = _grid_of_group(amax_ptr, table, group, cols, BLOCK_ROWS, BLOCK_COLS)
    scale_inv_ptr += first_block(table, group, BLOCK_ROWS) * (1 if COLUMN_MAJOR else stride)
    return tile_scales(
        x, top, left, rows, cols, amax_ptr, scale_inv_ptr, stride, COLUMN_MAJOR, BLOCK_ROWS, BLOCK_COLS, CAST
    )


@triton.jit
def _group_scale(
    x: tl.tensor,
    place: tl.tuple,
    amax_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    scale_inv_ptr: tl.tensor,
    record_amax_ptr: tl.tensor,
    record_scale_ptr: tl.tensor,
    strides: tl.tuple,
    CAST: tl.constexpr,
) -> tl.tensor:
    """The one scale of a group. Its first tile stores that."""
    group, top, left, _, _ = place
    is_first = (top == 0) & (left == 0)
    if amax_ptr is not None:
        amax = tl.load(amax_ptr + group)
        scale, is_news = scale_from_amax(amax, CAST), is_first
    else:
        scale = tl.load(scale_ptr + group * strides[0])
        if record_amax_ptr is not None:
            # It only ever rises, so even an outdated value spares most tiles their atomic.
            amax = largest_finite(x, None)
            is_news = amax > tl.load(record_amax_ptr + group * strides[1])
    if record_amax_ptr is not None:
        record = (record_amax_ptr + group * strides[1]).to(tl.pointer_type(tl.int32))
        tl.atomic_max(record, amax.to(tl.int32, bitcast=True), mask=is_news, sem="relaxed")
    if is_first:
        tl.store(scale_inv_ptr + group, tl.div_rn(tl.full((), 1.0, tl.float32), scale))
        if record_scale_ptr is not None:
            tl.store(record_scale_ptr + group, scale)
    return scale


@triton.jit(
    do_not_specialize=["count", "first_stride", "second_stride", "scale_stride", "record_amax_stride"],
    do_not_specialize_on_alignment=["scale_ptr", "record_amax_ptr", "record_scale_ptr"],
)
def _group_cast_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    value_ptr: tl.tensor,
    table_ptr: tl.tensor,
    count: tl.tensor,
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
    scale_ptr: tl.tensor,
    record_amax_ptr: tl.tensor,
    record_scale_ptr: tl.tensor,
    scale_stride: tl.tensor,
    record_amax_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    IN_WORDS: tl.constexpr,
    CAST: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Writes each copy unless its pointer is None. Per-tensor copies share their amax and their scales."""
    IN_BLOCKS: tl.constexpr = BLOCK_ROWS != WHOLE or BLOCK_COLS != WHOLE
    table = table_ptr, count
    top, corner = share_corner(tl.program_id(0), operands, cols, FORM)
    # Widened after a branch on the group, Triton 3.6 may forget that it is aligned, and store single bytes.
    cols = tl.cast(cols, tl.int64)
    # A block that spans a group has a scale even if the group is empty.
    group, top = find_group(table, top, FORM.rows, 1 if BLOCK_ROWS == WHOLE or BLOCK_COLS == WHOLE else 0)
    if FORM.kind == "tensor" and group == count:
        return
    start, end = span(table, group, 1)
    tiles = tiles_at(x_ptr, row_stride, col_stride, operands, start + top, corner, end, cols, FORM)
    _keep_values(value_ptr, tiles, end, cols, FORM)
    if group == count:
        return
    for side in tl.static_range(len(tiles)):
        x, _, left = tiles[side]
        place = group, top, left, (end - start).to(tl.int32), cols
        if not IN_BLOCKS:
            scale = _group_scale(
                x, place, first_amax_ptr if first_ptr is not None else second_amax_ptr, scale_ptr,
                first_scale_ptr if first_ptr is not None else second_scale_ptr,
                record_amax_ptr, record_scale_ptr, (scale_stride, record_amax_stride), CAST,
            )  # fmt: skip
        if first_ptr is not None:
            if IN_BLOCKS:
                scale = _block_scales(
                    x, place, table, first_amax_ptr, first_scale_ptr, first_stride,
                    BLOCK_ROWS == 1, BLOCK_ROWS, BLOCK_COLS, CAST,
                )  # fmt: skip
            store_window(first_ptr, to_fp8(x, scale, CAST), start + top, left, end, cols)
        if second_ptr is not None:
            if IN_BLOCKS:
                scale = _block_scales(
                    x, place, table, second_amax_ptr, second_scale_ptr, second_stride,
                    BLOCK_ROWS != 1, BLOCK_COLS, BLOCK_ROWS, CAST,
                )  # fmt: skip
            begin, stop = span(table, group, ALIGNMENT)
            if CAST.stochastic:
                second = to_fp8_stochastically(x, scale, top, left, CAST)
            else:
                second = to_fp8(x, scale, CAST)
            store_transposed(second_ptr, second, begin + top, left, stop, cols, padded_rows, IN_WORDS)


def _keep_for_sums(x: Source) -> None:
    """Partial sums are of whole bands of rows. The sums of groups are taken from the values instead."""
    if isinstance(x, ActivationGradient) and x.sums_columns and x.partial_sums is None:
        x.sums_columns, x.keeps_value = False, True


def _reading(
    x: Source, groups: Groups, block: Block, columnwise: bool, job: str, spare_tiles: int = 0
) -> tuple[tuple[Any, ...], int, Constants]:
    """The arguments up to `cols`, the programs, and FORM."""
    args, shares, form = reading_blocks(x, block, columnwise, job, by_rows=False)
    (rows, cols), height = x.shape, form.values["FORM"].rows
    programs = shares // (ceil_div(rows, height) or 1) * (row_tiles(groups, height) + spare_tiles)
    return (*args, kept_value(x), groups.table, len(groups), cols), programs or 1, form


def group_amax(
    x: Source, groups: Groups, block: Block, rowwise: bool, columnwise: bool
) -> tuple[Tensor | None, Tensor | None]:
    _keep_for_sums(x)
    grids = groups.grid(block, x.shape[1]), groups.grid(block.transposed(), x.shape[1])
    # Atomics start from 0, and no tile writes past the last group.
    zeroed = None in block or groups.counts is None
    amax = block_cast.empty_grids(x, *grids, rowwise, columnwise, zeroed)
    args, programs, form = _reading(x, groups, block, columnwise, "block amax")
    launch(_group_amax_kernel, programs, (*args, *amax), block_cast.with_block(form, block))
    return amax


def _empty_copy(
    x: Source, groups: Groups, axis: int, dtype: torch.dtype, block: Block, rule: ScaleRule
) -> QuantizedMatrix:
    rows, cols = x.shape
    if not axis and block.rows == 1:
        dense = block_cast.empty_copy(x, rows, cols, dtype, block, rule)
        return QuantizedMatrix(dense.data, dense.scale_inv, block, groups)
    data = x.new_empty((cols, groups.padded_rows(block)) if axis else (rows, cols), dtype=dtype)
    if block == PER_TENSOR:
        scale_inv = x.new_empty(len(groups), dtype=torch.float32)
    else:
        grid = groups.grid(block.transposed(), cols)[::-1] if axis else groups.grid(block, cols)
        scale_dtype = torch.float8_e8m0fnu if rule.e8m0 else torch.float32
        scale_inv = data.new_empty_strided(grid, block_cast.scale_strides(grid, block), dtype=scale_dtype)
    return QuantizedMatrix(data, scale_inv, block, groups, axis)


@functools.cache
def _constants(
    form: Constants,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    platform: devices.Platform,
    in_words: bool,
) -> Constants:
    cast, values = conversion(dtype, rule, platform), block_cast.with_block(form, block).values
    return constants(ALIGNMENT=alignment(block), IN_WORDS=in_words, CAST=cast, **values)


def cast_groups(
    x: Source,
    groups: Groups,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    rowwise: bool,
    columnwise: bool,
    row_amax: Tensor | None,
    column_amax: Tensor | None,
    scale: Tensor | None,
    record_amax: Tensor | None,
    record_scale: Tensor | None,
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    _keep_for_sums(x)
    if block.rows == 1 and not columnwise:
        # No block can cross a group.
        dense = block_cast.cast_blocks(x, dtype, block, rule, True, False, True, row_amax, None)[0]
        assert dense is not None
        return QuantizedMatrix(dense.data, dense.scale_inv, block, groups), None
    if None in block and row_amax is None and column_amax is None and scale is None:
        square = block == PER_TENSOR
        row_amax, column_amax = group_amax(x, groups, block, rowwise or square, columnwise and not square)
        if isinstance(x, Producer) and x.value is not None:
            x = x.value
    first = _empty_copy(x, groups, 0, dtype, block, rule) if rowwise else None
    second = _empty_copy(x, groups, 1, dtype, block, rule) if columnwise else None
    if block == PER_TENSOR:
        job = "cast and transpose" if columnwise else "cast"
        if first and second:
            second.scale_inv = first.scale_inv
    else:
        job = "row and column cast" if None in block else "block cast"
    if block == PER_TENSOR or (rowwise and block.rows == block.cols):
        column_amax = row_amax
    args, programs, form = _reading(x, groups, block, columnwise, job, len(groups) * (None in block))
    copies = *destination(first, row_amax), *destination(second, column_amax)
    # Delayed state has the slots of an expert side by side.
    strides = (0 if vector is None else vector.stride(0) for vector in (scale, record_amax))
    launch(
        _group_cast_kernel,
        programs,
        (*args, groups.padded_rows(block), *copies, scale, record_amax, record_scale, *strides),
        _constants(form, dtype, block, rule, devices.platform(x.device), loads_runs(x.shape[1], *args[1:3])),
    )
    return first, second
