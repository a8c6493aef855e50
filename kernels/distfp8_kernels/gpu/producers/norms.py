"""Device functions for the statistics of a norm's rows, and for a tile of its result."""

import triton
import triton.language as tl

from distfp8_kernels.gpu.tiles import load_line, load_window, rounded, store_line, window, window_mask


@triton.jit
def _sum_of_squares(x: tl.tensor) -> tl.tensor:
    """Along the last of three axes. The compiler must not fuse products and sums, so this does it by hand."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], 1, x.shape[2] // 4, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return tl.sum(tl.fma(a, a, tl.fma(b, b, tl.fma(c, c, d * d))), axis=2)


@triton.jit
def _term(
    pointer: tl.tensor, top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    addresses, inside = window(pointer, top, left, rows, cols, cols, 1, FORM.rows, FORM.cols)
    return tl.load(addresses[:, None, :], mask=inside[:, None, :], other=0.0).to(tl.float32)


@triton.jit
def measure_rows(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    top: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Stores `rstd`, and `mean` unless its pointer is None, for the rows of the tiles at `top`.

    With a residual it stores those rows of the input too.
    """
    mean = tl.full((FORM.rows, 1), 0.0, tl.float32)
    squares = tl.full((FORM.rows, 1), 0.0, tl.float32)
    for step in range(FORM.steps):
        left = tl.cast(step, tl.int64) * FORM.cols
        addresses, inside = window(x_ptr, top, left, rows, cols, row_stride, col_stride, FORM.rows, FORM.cols)
        # Triton gives accesses of one shape one layout. With a shape of its own, this one is summed in the
        # same order whatever else the kernel stores, so that all kernels find the same bits.
        if operands.residual_ptr is None:
            x = tl.load(addresses[:, None, :], mask=inside[:, None, :], other=0.0).to(tl.float32)
        else:
            x = _term(operands.residual_ptr, top, left, rows, cols, FORM)
            x = (x + _term(operands.branch_ptr, top, left, rows, cols, FORM)).to(x_ptr.dtype.element_ty)
            tl.store(addresses[:, None, :], x, mask=inside[:, None, :])
            x = x.to(tl.float32)
        if operands.mean_ptr is not None:
            # Squares are taken about the tile's own mean, and then moved to the mean of all so far.
            seen, count = left.to(tl.float32), tl.minimum(cols - left, FORM.cols).to(tl.float32)
            tile_mean = tl.div_rn(tl.sum(x, axis=2), count)
            x = tl.where(inside[:, None, :], x - tile_mean[:, :, None], 0.0)
            if FORM.steps == 1:
                mean = tile_mean
            else:
                gap, share = tile_mean - mean, tl.div_rn(count, seen + count)
                mean += gap * share
                squares += gap * (seen * share) * gap
        squares += _sum_of_squares(x)
    variance = tl.div_rn(squares, tl.cast(cols, tl.float32))
    rstd = tl.div_rn(tl.full((), 1.0, tl.float32), tl.sqrt_rn(variance + operands.eps))
    store_line(operands.rstd_ptr, tl.reshape(rstd, (FORM.rows,)), top, rows)
    if operands.mean_ptr is not None:
        store_line(operands.mean_ptr, tl.reshape(mean, (FORM.rows,)), top, rows)


@triton.jit
def load_gain(weight_ptr: tl.tensor, left: tl.tensor, cols: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    gain = load_line(weight_ptr, left, cols, FORM.cols)[None, :]
    return gain + 1.0 if FORM.zero_centered else gain


@triton.jit
def standardized(x: tl.tensor, operands: tl.tuple, top: tl.tensor, rows: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    if operands.mean_ptr is not None:
        x -= load_line(operands.mean_ptr, top, rows, x.shape[0])[:, None]
    return x * load_line(operands.rstd_ptr, top, rows, x.shape[0])[:, None]


@triton.jit
def normalized_tile(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    x = load_window(x_ptr, top, left, rows, cols, row_stride, col_stride, FORM.rows, FORM.cols)
    unit, gain = standardized(x, operands, top, rows), load_gain(operands.weight_ptr, left, cols, FORM)
    if operands.bias_ptr is not None:
        y = tl.fma(unit, gain, load_line(operands.bias_ptr, left, cols, FORM.cols)[None, :])
    else:
        # Adding 0 keeps a negative gain from making the padding -0.
        y = tl.fma(unit, gain, 0.0)
    if operands.bias_ptr is not None or operands.mean_ptr is not None:
        y = tl.where(window_mask(top, left, rows, cols, FORM.rows, FORM.cols), y, 0.0)
    return rounded(y, FORM.dtype)
