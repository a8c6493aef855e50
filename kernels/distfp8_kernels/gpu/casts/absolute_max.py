"""The largest finite magnitude of a tensor, as partial maxima."""

import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.formats import AMAX_PARTS
from distfp8_kernels.gpu.producers.sources import reading, source_tiles, tile_for
from distfp8_kernels.gpu.runtime.launcher import launch
from distfp8_kernels.gpu.tiles import RUN, largest_finite, runs
from distfp8_kernels.producers import Source

PARTS = tl.constexpr(AMAX_PARTS)


@triton.jit(do_not_specialize=["shares", "rows"])
def _amax_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    parts_ptr: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    # A program that measures a norm's rows has no registers to spare for the maximum of each run.
    RUNS: tl.constexpr = 1 if FORM.measures else FORM.cols // RUN
    largest = tl.full((FORM.rows, RUNS), 0.0, tl.float32)
    share = program
    while share < shares:
        for step in range(FORM.steps):
            tiles = source_tiles(x_ptr, row_stride, col_stride, operands, share, step, rows, cols, FORM)
            for side in tl.static_range(len(tiles)):
                x = tiles[side][0]
                found = largest_finite(x, 1)[:, None] if FORM.measures else largest_finite(runs(x), 2)
                largest = tl.maximum(largest, found)
        share += tl.num_programs(0)
    tl.store(parts_ptr + program, tl.max(largest))
    if program == 0:
        part = tl.arange(0, PARTS)
        tl.store(parts_ptr + part, 0.0, mask=part >= tl.num_programs(0))


def amax(x: Source, out: Tensor) -> None:
    args, shares, form = reading(x, tile_for("amax", x))
    launch(_amax_kernel, min(shares, AMAX_PARTS), (*args, out, shares, *x.shape), form)
