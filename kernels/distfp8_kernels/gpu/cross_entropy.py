"""The two passes of cross-entropy over the logits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.producers.sources import for_rows
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.runtime.tuning import tunings
from distfp8_kernels.gpu.tiles import (
    FP32_MAX,
    RUN,
    load_line,
    load_window,
    runs,
    store_line,
    store_window,
    tile_corner,
    window,
)

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit(do_not_specialize=["rows", "start"])
def _row_statistics_kernel(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    target_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    start: tl.tensor,
    WITH_SUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    top = tl.program_id(0).to(tl.int64) * ROWS
    # A thread keeps a maximum and a sum for each of its runs, so the loop needs no other thread.
    # A finite first maximum keeps logits of -inf from making NaN.
    largest = tl.full((ROWS, COLS // RUN), -FP32_MAX, tl.float32)
    exponentials, total = tl.zeros_like(largest), tl.zeros_like(largest)
    for left in range(0, cols, COLS):
        addresses, inside = window(
            logits_ptr, top, tl.cast(left, tl.int64), rows, cols, row_stride, col_stride, ROWS, COLS
        )
        x = tl.load(addresses, mask=inside, other=-float("inf")).to(tl.float32)
        before, largest = largest, tl.maximum(largest, tl.max(runs(x), axis=2))
        exponentials *= _exp(before - largest)
        exponentials += tl.sum(_exp(runs(x) - largest[:, :, None]), axis=2)
        if WITH_SUM:
            total += tl.sum(runs(tl.where(inside, x, 0.0)), axis=2)
    peak = tl.max(largest, axis=1)
    log_sum = peak + tl.log(tl.sum(exponentials * _exp(largest - peak[:, None]), axis=1))
    row = top + tl.arange(0, ROWS)
    column = tl.load(target_ptr + row, mask=row < rows, other=-1) - start
    is_own = (column >= 0) & (column < cols)
    picked = tl.load(logits_ptr + row * row_stride + column * col_stride, mask=is_own, other=0.0)
    store_line(out_ptr, log_sum, top, rows)
    store_line(out_ptr + rows, picked.to(tl.float32), top, rows)
    if WITH_SUM:
        store_line(out_ptr + rows + rows, tl.sum(total, axis=1), top, rows)


@triton.jit(do_not_specialize=["rows", "start", "ignored"])
def _logits_gradient_kernel(
    logits_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    target_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    dloss_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    start: tl.tensor,
    ignored: tl.tensor,
    on_target: tl.tensor,
    on_all: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), cols, ROWS, COLS)
    x = load_window(logits_ptr, top, left, rows, cols, row_stride, col_stride, ROWS, COLS).to(tl.float32)
    row = top + tl.arange(0, ROWS)
    target = tl.load(target_ptr + row, mask=row < rows, other=0)
    place = tl.minimum(tl.maximum(target - start - left, -1), COLS).to(tl.int32)
    error = _exp(x - load_line(log_sum_ptr, top, rows, ROWS)[:, None]) - on_all
    error = tl.where(tl.arange(0, COLS)[None, :] == place[:, None], error - on_target, error)
    gradient = tl.where(
        (target == ignored)[:, None], 0.0, error * load_line(dloss_ptr, top, rows, ROWS)[:, None]
    )
    store_window(out_ptr, gradient.to(out_ptr.dtype.element_ty), top, left, rows, cols)


def row_statistics(logits: Tensor, target: Tensor, start: int, with_sum: bool) -> Tensor:
    rows, cols = logits.shape
    tile = for_rows(tunings(logits.device)["loss statistics"], cols)
    out = logits.new_empty(2 + with_sum, rows, dtype=torch.float32)
    launch(
        _row_statistics_kernel,
        ceil_div(rows, tile.rows) or 1,
        (logits, *logits.stride(), target.contiguous(), out, rows, cols, start),
        constants(WITH_SUM=with_sum, ROWS=tile.rows, COLS=tile.cols, num_warps=tile.warps),
    )
    return out


def logits_gradient(
    logits: Tensor,
    target: Tensor,
    start: int,
    log_sum: Tensor,
    dloss: Tensor,
    ignored: int,
    on_target: float,
    on_all: float,
) -> Tensor:
    (rows, cols), out = logits.shape, logits.new_empty(logits.shape)
    tile = for_rows(tunings(logits.device)["loss gradient"], cols)
    lines = target.contiguous(), log_sum.contiguous(), dloss.contiguous()
    launch(
        _logits_gradient_kernel,
        ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols) or 1,
        (logits, *logits.stride(), *lines, out, rows, cols, start, ignored, on_target, on_all),
        constants(ROWS=tile.rows, COLS=tile.cols, num_warps=tile.warps),
    )
    return out
