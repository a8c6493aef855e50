"""Adds up the partial sums of parameter gradients, always in the same order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.group_table import span
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.tiles import load_window, store_line
from distfp8_kernels.groups import Groups

# Narrow tiles, so that a few thousand columns are enough to occupy every SM.
TILE_ROWS, TILE_COLS, WARPS = tl.constexpr(128), tl.constexpr(32), 8


@triton.jit
def _add_up(
    parts_ptr: tl.tensor, out_ptr: tl.tensor, strip: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> None:
    left = strip.to(tl.int64) * TILE_COLS
    total = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    for top in range(0, rows, TILE_ROWS):
        total += load_window(
            parts_ptr, tl.cast(top, tl.int64), left, rows, cols, cols, 1, TILE_ROWS, TILE_COLS
        )
    store_line(out_ptr, tl.sum(total, axis=0).to(out_ptr.dtype.element_ty), left, cols)


@triton.jit(do_not_specialize=["rows"])
def _partial_sums_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    other_parts_ptr: tl.tensor,
    other_out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> None:
    _add_up(parts_ptr, out_ptr, tl.program_id(0), rows, cols)
    if other_parts_ptr is not None:
        _add_up(other_parts_ptr, other_out_ptr, tl.program_id(0), rows, cols)


@triton.jit(do_not_specialize=["count"])
def _group_sums_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, table_ptr: tl.tensor, count: tl.tensor, cols: tl.tensor
) -> None:
    strips = tl.cdiv(cols, TILE_COLS)
    group, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    start, end = span((table_ptr, count), group, 1)
    _add_up(
        x_ptr + start * cols, out_ptr + group.to(tl.int64) * cols, strip, (end - start).to(tl.int32), cols
    )


def add_up_into(
    parts: Tensor, out: Tensor, other_parts: Tensor | None = None, other_out: Tensor | None = None
) -> None:
    """One launch for one or two contiguous fp32 matrices of the same shape."""
    programs = ceil_div(parts.shape[1], TILE_COLS.value) or 1
    launch(
        _partial_sums_kernel,
        programs,
        (parts, out, other_parts, other_out, *parts.shape),
        constants(num_warps=WARPS),
    )


def add_up(parts: Tensor, dtype: torch.dtype) -> Tensor:
    out = parts.new_empty(parts.shape[1], dtype=dtype)
    add_up_into(parts.contiguous(), out)
    return out


def group_column_sums(x: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
    count, cols = len(groups), x.shape[1]
    out = x.new_empty(count, cols, dtype=dtype)
    if cols:
        args = x.contiguous(), out, groups.table, count, cols
        launch(_group_sums_kernel, count * ceil_div(cols, TILE_COLS.value), args, constants(num_warps=WARPS))
    return out
