"""A norm's backward pass. Each program takes every n-th band of rows, and keeps sums for the parameters."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.producers.norms import load_gain, standardized
from distfp8_kernels.gpu.producers.partial_sums import add_up_into
from distfp8_kernels.gpu.producers.sources import Form, ensure_statistics, norm_args, row_tile
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.runtime.tuning import tunings
from distfp8_kernels.gpu.tiles import load_line, load_window, store_line, store_window, window_mask
from distfp8_kernels.producers import Normalized

# 16 elements a thread, each with a gain and two sums. A tile of WIDEST takes all the registers of an SM.
TILE, WIDEST, ELEMENTS_A_WARP = 4096, 8192, 512


@triton.jit
def _load(
    matrix: tl.tuple, top: tl.tensor, left: tl.tensor, shape: tl.tuple, FORM: tl.constexpr
) -> tl.tensor:
    return load_window(matrix[0], top, left, shape[0], shape[1], matrix[1], matrix[2], FORM.rows, FORM.cols)


@triton.jit
def _unit(
    x: tl.tensor, operands: tl.tuple, top: tl.tensor, left: tl.tensor, shape: tl.tuple, FORM: tl.constexpr
) -> tl.tensor:
    unit = standardized(x, operands, top, shape[0])
    if operands.mean_ptr is not None:
        # Past the end of a row it is -mean * rstd, which can overflow.
        unit = tl.where(window_mask(top, left, shape[0], shape[1], FORM.rows, FORM.cols), unit, 0.0)
    return unit


@triton.jit
def _store_dx(
    dx_ptr: tl.tensor,
    residual: tl.tensor,
    scaled: tl.tensor,
    unit: tl.tensor,
    along_unit: tl.tensor,
    along_ones: tl.tensor,
    operands: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    shape: tl.tuple,
) -> None:
    """`scaled` is dy * gain. The two row sums are the parts of it that the norm cancels."""
    reciprocal = tl.div_rn(tl.full((), 1.0, tl.float32), tl.cast(shape[1], tl.float32))
    dx = scaled - unit * (along_unit * reciprocal)[:, None]
    if operands.mean_ptr is not None:
        dx -= (along_ones * reciprocal)[:, None]
    dx *= load_line(operands.rstd_ptr, top, shape[0], dx.shape[0])[:, None]
    if residual is not None:
        # Rounded first, as it would be for a pass of its own.
        dx = dx.to(residual.dtype).to(tl.float32) + residual.to(tl.float32)
    store_window(dx_ptr, dx.to(dx_ptr.dtype.element_ty), top, left, shape[0], shape[1])


@triton.jit
def _add_to_parts(
    parts_ptr: tl.tensor, values: tl.tensor, left: tl.tensor, cols: tl.tensor, filled: tl.tensor
) -> None:
    """Adds the rows of `values` to this program's row of sums, of which `filled` columns hold anything."""
    if parts_ptr is not None:
        line_ptr = parts_ptr + tl.program_id(0).to(tl.int64) * cols
        sums = tl.sum(values, axis=0)
        if filled is not None:
            sums += load_line(line_ptr, left, filled, values.shape[1])
        store_line(line_ptr, sums, left, cols)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    dy_ptr: tl.tensor,
    dy_row_stride: tl.tensor,
    dy_col_stride: tl.tensor,
    residual_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    weight_parts_ptr: tl.tensor,
    bias_parts_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """For rows that fit a tile. The sums stay in registers."""
    top, left = tl.program_id(0).to(tl.int64) * FORM.rows, tl.zeros((), tl.int64)
    xs, dys, shape = (x_ptr, row_stride, col_stride), (dy_ptr, dy_row_stride, dy_col_stride), (rows, cols)
    gain = load_gain(operands.weight_ptr, left, cols, FORM)
    weight_sums = tl.full((FORM.rows, FORM.cols), 0.0, tl.float32)
    bias_sums = tl.full((FORM.rows, FORM.cols), 0.0, tl.float32)
    x, dy = _load(xs, top, left, shape, FORM), _load(dys, top, left, shape, FORM)
    while top < rows:
        unit, wide_dy = _unit(x, operands, top, left, shape, FORM), dy.to(tl.float32)
        residual = None if residual_ptr is None else _load((residual_ptr, cols, 1), top, left, shape, FORM)
        # Too few programs share an SM to hide a load, so the next band is fetched during this one's sums.
        below = top + tl.num_programs(0) * FORM.rows
        x, dy = _load(xs, below, left, shape, FORM), _load(dys, below, left, shape, FORM)
        weight_sums += wide_dy * unit
        bias_sums += wide_dy
        scaled = wide_dy * gain
        along_unit, along_ones = tl.sum(scaled * unit, axis=1), tl.sum(scaled, axis=1)
        _store_dx(dx_ptr, residual, scaled, unit, along_unit, along_ones, operands, top, left, shape)
        top = below
    _add_to_parts(weight_parts_ptr, weight_sums, left, cols, None)
    _add_to_parts(bias_parts_ptr, bias_sums, left, cols, None)


@triton.jit(do_not_specialize=["rows"])
def _wide_norm_backward_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    dy_ptr: tl.tensor,
    dy_row_stride: tl.tensor,
    dy_col_stride: tl.tensor,
    residual_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    weight_parts_ptr: tl.tensor,
    bias_parts_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """For longer rows. It walks along a band twice, the second time from the cache."""
    first = tl.program_id(0).to(tl.int64) * FORM.rows
    xs, dys, shape = (x_ptr, row_stride, col_stride), (dy_ptr, dy_row_stride, dy_col_stride), (rows, cols)
    top = first
    while top < tl.maximum(rows, 1):
        along_unit, along_ones = (
            tl.full((FORM.rows,), 0.0, tl.float32),
            tl.full((FORM.rows,), 0.0, tl.float32),
        )
        for step in range(FORM.steps):
            left = tl.cast(step, tl.int64) * FORM.cols
            unit = _unit(_load(xs, top, left, shape, FORM), operands, top, left, shape, FORM)
            dy = _load(dys, top, left, shape, FORM).to(tl.float32)
            scaled = dy * load_gain(operands.weight_ptr, left, cols, FORM)
            along_unit += tl.sum(scaled * unit, axis=1)
            along_ones += tl.sum(scaled, axis=1)
        filled = cols * (top != first).to(tl.int32)
        for step in range(FORM.steps):
            left = tl.cast(step, tl.int64) * FORM.cols
            unit = _unit(_load(xs, top, left, shape, FORM), operands, top, left, shape, FORM)
            dy = _load(dys, top, left, shape, FORM).to(tl.float32)
            scaled = dy * load_gain(operands.weight_ptr, left, cols, FORM)
            residual = (
                None if residual_ptr is None else _load((residual_ptr, cols, 1), top, left, shape, FORM)
            )
            _store_dx(dx_ptr, residual, scaled, unit, along_unit, along_ones, operands, top, left, shape)
            _add_to_parts(weight_parts_ptr, dy * unit, left, cols, filled)
            _add_to_parts(bias_parts_ptr, dy, left, cols, filled)
        # The thread that reads a sum back need not be the one that stored it.
        tl.debug_barrier()
        top += tl.num_programs(0) * FORM.rows


def _plan(x: Tensor, dy: Tensor) -> tuple[Any, int, int]:
    """The kernel and the shape of its tile."""
    cols = x.shape[1]
    # WIDEST spills with narrow accesses, and with a band of fp32 fetched ahead.
    largest = WIDEST if cols % 16 == 0 and x.stride(1) == dy.stride(1) == 1 else TILE
    if cols > (TILE if torch.float32 in (x.dtype, dy.dtype) else largest):
        return _wide_norm_backward_kernel, 2, largest // 2
    width = row_tile(cols, largest)
    return _norm_backward_kernel, max(TILE // width, 1), width


def norm_backward(
    dy: Tensor, norm: Normalized, for_parameters: bool, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    ensure_statistics(norm)
    rows, cols = norm.shape
    kernel, height, width = _plan(norm.x, dy)
    form = Form(height, width, zero_centered=norm.zero_centered, steps=ceil_div(cols, width))
    most = tunings(norm.device)["norm backward programs"] * TILE // (height * width)
    programs = min(ceil_div(rows, height) or 1, most)

    def buffers(parameter: Tensor | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if parameter is None or not for_parameters:
            return None, None
        return parameter.new_empty(programs, cols, dtype=torch.float32), parameter.new_empty(cols)

    dx, residual = norm.x.new_empty(rows, cols), None if residual is None else residual.contiguous()
    (weight_parts, dweight), (bias_parts, dbias) = buffers(norm.weight), buffers(norm.bias)
    launch(
        kernel,
        programs,
        (*norm_args(norm), dy, *dy.stride(), residual, dx, weight_parts, bias_parts, rows, cols),
        constants(FORM=form, num_warps=height * width // ELEMENTS_A_WARP),
    )
    if weight_parts is not None and dweight is not None:
        add_up_into(weight_parts, dweight, bias_parts, dbias)
    return dx, dweight, dbias
