"""Device functions that the kernels share.

Sizes and strides are annotated `tl.tensor`. Under `int`, Triton no longer specializes a stride of 1,
and every load becomes one element wide.
"""

import triton
import triton.language as tl

from distfp8_kernels import formats
from distfp8_kernels.gpu.runtime.launcher import INTERPRETED

FP32_MAX = tl.constexpr(formats.FP32_MAX)
# The interpreter has no inline assembly.
COMPILED = tl.constexpr(not INTERPRETED)
# Neighbours that one thread loads. A loop that reduces only those needs no other thread.
RUN = tl.constexpr(8)


@triton.jit
def tile_corner(
    tile: tl.tensor, cols: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of a tile, in 64 bits because a tensor may pass 2**31 elements."""
    tiles_in_row = tl.maximum(tl.cdiv(cols, TILE_COLS), 1)
    return (tile // tiles_in_row).to(tl.int64) * TILE_ROWS, (tile % tiles_in_row).to(tl.int64) * TILE_COLS


@triton.jit
def load_tile(
    pointer: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
) -> tl.tensor:
    inside = (row < rows)[:, None] & (col < cols)[None, :]
    return tl.load(pointer + row[:, None] * row_stride + col[None, :] * col_stride, mask=inside, other=0.0)


@triton.jit
def store_tile(
    pointer: tl.tensor, values: tl.tensor, row: tl.tensor, col: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> None:
    inside = (row < rows)[:, None] & (col < cols)[None, :]
    tl.store(pointer + row[:, None] * cols + col[None, :], values, mask=inside)


@triton.jit
def window_mask(
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> tl.tensor:
    height = tl.minimum(rows - top, TILE_ROWS).to(tl.int32)
    width = tl.minimum(cols - left, TILE_COLS).to(tl.int32)
    return (tl.arange(0, TILE_ROWS)[:, None] < height) & (tl.arange(0, TILE_COLS)[None, :] < width)


@triton.jit
def window(
    pointer: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's addresses and its mask. Counting from its corner in 32 bits leaves more registers free."""
    row, col = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_COLS)[None, :]
    corner = pointer + top * row_stride + left * col_stride
    addresses = corner + row.to(tl.int64) * row_stride + col.to(tl.int64) * col_stride
    return addresses, window_mask(top, left, rows, cols, TILE_ROWS, TILE_COLS)


@triton.jit
def load_window(
    pointer: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> tl.tensor:
    addresses, inside = window(pointer, top, left, rows, cols, row_stride, col_stride, TILE_ROWS, TILE_COLS)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def store_window(
    pointer: tl.tensor, values: tl.tensor, top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> None:
    addresses, inside = window(pointer, top, left, rows, cols, cols, 1, values.shape[0], values.shape[1])
    tl.store(addresses, values, mask=inside)


@triton.jit
def load_line(pointer: tl.tensor, start: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """SIZE elements of a contiguous vector, in fp32."""
    index = tl.arange(0, SIZE)
    inside = index < tl.minimum(length - start, SIZE).to(tl.int32)
    return tl.load(pointer + start + index, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store_line(pointer: tl.tensor, values: tl.tensor, start: tl.tensor, length: tl.tensor) -> None:
    index = tl.arange(0, values.shape[0])
    inside = index < tl.minimum(length - start, values.shape[0]).to(tl.int32)
    tl.store(pointer + start + index, values, mask=inside)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The fp32 value that `x` would have after a store in DTYPE."""
    if COMPILED and tl.bfloat16 == DTYPE:
        # A pair whose lower half is 0 is that fp32 value. A lone conversion is slower, and needs a shift.
        pair = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.int32, True, 1
        )
        return pair.to(tl.float32, bitcast=True)
    else:
        return x.to(DTYPE).to(tl.float32)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) <= FP32_MAX


@triton.jit
def runs(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0], tile.shape[1] // RUN, RUN))


@triton.jit
def finite_or_nan(x: tl.tensor) -> tl.tensor:
    # x * 0 is NaN where x is not finite, and otherwise changes nothing, not even the sign of a zero.
    return tl.fma(x, 0.0, x)


@triton.jit
def largest_finite(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest finite magnitude along an axis, or 0.

    A maximum skips NaN, and `to_fp8` needs the same values: this takes one instruction and no register.
    """
    largest = tl.max(tl.abs(finite_or_nan(x)), axis=AXIS)
    return tl.where(largest > 0, largest, 0.0)
