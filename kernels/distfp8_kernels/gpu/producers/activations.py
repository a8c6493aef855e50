"""Device functions for a tile of an activation, and of its gradient."""

import math

import triton
import triton.language as tl

from distfp8_kernels.gpu.blocks import as_fp32, spread
from distfp8_kernels.gpu.tiles import (
    COMPILED,
    load_line,
    load_tile,
    load_window,
    rounded,
    store_line,
    window,
    window_mask,
)

# tanh(u) = 2 sigmoid(2 u) - 1, so GELU is x * sigmoid(LINEAR * x + CUBIC * x**3).
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(0.044715 * LINEAR.value)
QUICK = tl.constexpr(1.702)
MINUS_LOG2_E = tl.constexpr(-math.log2(math.e))


@triton.jit
def _odds(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """The sigmoid in a function is 1 / (1 + this)."""
    if FUNCTION == "gelu":
        return tl.exp2(x * tl.fma(x * x, CUBIC * MINUS_LOG2_E, LINEAR * MINUS_LOG2_E))
    else:
        return tl.exp2(x * (QUICK * MINUS_LOG2_E if FUNCTION == "qgelu" else MINUS_LOG2_E))


@triton.jit
def _sigmoid(odds: tl.tensor) -> tl.tensor:
    if COMPILED:
        # Good to one ulp. `/` spends six more instructions on denominators that cannot occur here.
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [1.0 + odds], tl.float32, True, 1
        )
    else:
        return 1.0 / (1.0 + odds)


@triton.jit
def _function(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu" or FUNCTION == "srelu":
        # A maximum would drop NaN.
        y = tl.where(x < 0, 0.0, x)
        return y if FUNCTION == "relu" else y * y
    elif FUNCTION == "sigmoid":
        return _sigmoid(_odds(x, FUNCTION))
    else:
        return x * _sigmoid(_odds(x, FUNCTION))


@triton.jit
def _slope(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Of a function with a sigmoid in it."""
    odds = _odds(x, FUNCTION)
    factor = _sigmoid(odds)
    if FUNCTION == "sigmoid":
        return factor * (1.0 - factor)
    elif FUNCTION == "gelu":
        # 1 - factor cancels for a large x, and the cubic would magnify that.
        rest = tl.where(x > 0, odds * factor, 1.0 - factor)
        return tl.fma(x * factor * rest, tl.fma(x * x, 3 * CUBIC, LINEAR), factor)
    else:
        return tl.fma(x * factor, (1.0 - factor) * (QUICK if FUNCTION == "qgelu" else 1.0), factor)


@triton.jit
def _backward(dy: tl.tensor, x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu" or FUNCTION == "srelu":
        return tl.where(x <= 0, 0.0, dy if FUNCTION == "relu" else 2.0 * x * dy)
    else:
        return dy * _slope(x, FUNCTION)


@triton.jit
def _weighted(tile: tl.tensor, probs_ptr: tl.tensor, top: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if probs_ptr is not None:
        tile *= load_line(probs_ptr, top, rows, tile.shape[0])[:, None]
    return tile


@triton.jit
def activated_tile(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    probs_ptr: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    # Triton 3.6 cannot pass a bare string on.
    FUNCTION: tl.constexpr = FORM.function
    x = load_window(x_ptr, top, left, rows, cols, row_stride, col_stride, FORM.rows, FORM.cols)
    y = _function(x.to(tl.float32), FUNCTION)
    if FORM.gated:
        b_ptr = x_ptr + tl.cast(cols, tl.int64) * col_stride
        b = load_window(b_ptr, top, left, rows, cols, row_stride, col_stride, FORM.rows, FORM.cols)
        y *= b.to(tl.float32)
    elif FUNCTION == "sigmoid":
        # Everything else is 0 where its inputs are.
        y = tl.where(window_mask(top, left, rows, cols, FORM.rows, FORM.cols), y, 0.0)
    return rounded(_weighted(y, probs_ptr, top, rows), FORM.dtype)


@triton.jit
def _input_columns(left: tl.tensor, width: tl.tensor, STEP: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Every STEP-th column of `dy` that the tile needs. It is `width` or more outside the matrix."""
    col = left + tl.arange(0, FORM.cols // STEP) * STEP
    if FORM.gated and not FORM.paired:
        col = tl.where(col < width, col, col - width)
    return col


@triton.jit
def _load_input(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    row: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """A tile of that half of the activation's input which begins at column `start`."""
    col, end = start + _input_columns(left, operands.width, 1, FORM), start + operands.width
    x = load_tile(x_ptr, row, col, rows, end, row_stride, col_stride).to(tl.float32)
    if operands.scales_ptr is not None:
        col = start + _input_columns(left, operands.width, FORM.scale_run, FORM)
        scales = load_tile(
            operands.scales_ptr, row, col // 32, rows, (end + 31) // 32,
            operands.scale_row_stride, operands.scale_col_stride,
        )  # fmt: skip
        scales = as_fp32(scales)
        if FORM.scale_run == 1:
            # A NaN scale must not reach the lanes past the end of its block.
            scales = tl.where((col < end)[None, :], scales, 0.0)
        x *= spread(scales, FORM.rows, FORM.cols)
    return x


@triton.jit
def _finished(
    dx: tl.tensor,
    operands: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    dx = rounded(_weighted(dx, operands.probs_ptr, top, rows), FORM.dtype)
    if operands.sums_ptr is not None:
        store_line(operands.sums_ptr + top // FORM.rows * cols, tl.sum(dx, axis=0), left, cols)
    return dx, top, left


@triton.jit
def _store_probs_sums(
    terms: tl.tensor, operands: tl.tuple, top: tl.tensor, left: tl.tensor, rows: tl.tensor, FORM: tl.constexpr
) -> None:
    """`terms` is dy times the activation. Each tile of `dy` has a column of sums."""
    part, parts = tl.cdiv(left, FORM.cols), tl.cdiv(operands.width, FORM.cols)
    if not FORM.one_half:
        # A tile may overlap the one before it, or reach into the right half.
        col = left + tl.arange(0, FORM.cols)
        terms = tl.where(((col >= part * FORM.cols) & (col < operands.width))[None, :], terms, 0.0)
    row = top + tl.arange(0, FORM.rows)
    inside = (row < rows) & (part < parts)
    tl.store(operands.probs_sums_ptr + row * parts + part, tl.sum(terms, axis=1), mask=inside)


@triton.jit
def gradient_tiles(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The tile at `left` and, if paired, the one at the same place in the right half."""
    FUNCTION: tl.constexpr = FORM.function
    width = operands.width
    row, col = top + tl.arange(0, FORM.rows), _input_columns(left, width, 1, FORM)
    dy = load_tile(operands.dy_ptr, row, col, rows, width, operands.dy_row_stride, operands.dy_col_stride)
    dy = dy.to(tl.float32)
    a = _load_input(x_ptr, row_stride, col_stride, operands, row, left, rows, 0, FORM)
    if FORM.gated:
        b = _load_input(x_ptr, row_stride, col_stride, operands, row, left, rows, width, FORM)
        da, db = _backward(dy * b, a, FUNCTION), dy * _function(a, FUNCTION)
        if not FORM.paired:
            da = tl.where((left + tl.arange(0, FORM.cols) < width)[None, :], da, db)
    else:
        da = _backward(dy, a, FUNCTION)
    if operands.probs_sums_ptr is not None:
        terms = db * b if FORM.gated else dy * _function(a, FUNCTION)
        _store_probs_sums(terms, operands, top, left, rows, FORM)
    first = _finished(da, operands, top, left, rows, cols, FORM)
    if FORM.paired:
        return first, _finished(db, operands, top, left + width, rows, cols, FORM)
    else:
        return (first,)


@triton.jit
def half_gradient_tile(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A tile within one half of a gated gradient: dy * b * f'(a) on the left, and dy * 1 * f(a) on the right.

    A branch between the two would take more registers than two programs on an SM can have.
    """
    FUNCTION: tl.constexpr = FORM.function
    width, dy_ptr, is_left = operands.width, operands.dy_ptr, left < operands.width
    start = tl.where(is_left, left, left - width)
    dy = load_window(
        dy_ptr, top, start, rows, width, operands.dy_row_stride, operands.dy_col_stride, FORM.rows, FORM.cols
    )
    a = load_window(x_ptr, top, start, rows, width, row_stride, col_stride, FORM.rows, FORM.cols)
    b_ptr, inside = window(
        x_ptr, top, start + width, rows, cols, row_stride, col_stride, FORM.rows, FORM.cols
    )
    a, b = a.to(tl.float32), tl.load(b_ptr, mask=inside & is_left, other=1.0).to(tl.float32)
    dx = dy.to(tl.float32) * b * tl.where(is_left, _slope(a, FUNCTION), _function(a, FUNCTION))
    if operands.probs_sums_ptr is not None:
        _store_probs_sums(dy.to(tl.float32) * b * _function(a, FUNCTION), operands, top, left, rows, FORM)
    return _finished(dx, operands, top, left, rows, cols, FORM)
