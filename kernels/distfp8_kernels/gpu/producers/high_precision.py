"""Writes a producer out in its own dtype."""

import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.producers.sources import reading, source_tiles, tile_for
from distfp8_kernels.gpu.runtime.launcher import launch
from distfp8_kernels.gpu.tiles import store_window
from distfp8_kernels.producers import Producer


@triton.jit(do_not_specialize=["rows"])
def _materialize_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    for step in range(FORM.steps):
        tiles = source_tiles(
            x_ptr, row_stride, col_stride, operands, tl.program_id(0), step, rows, cols, FORM
        )
        for side in tl.static_range(len(tiles)):
            x, top, left = tiles[side]
            store_window(out_ptr, x.to(FORM.dtype), top, left, rows, cols)


def materialize(x: Producer) -> Tensor:
    out = x.new_empty(*x.shape, dtype=x.dtype)
    args, shares, form = reading(x, tile_for("values", x))
    launch(_materialize_kernel, shares, (*args, out, *x.shape), form)
    return out
