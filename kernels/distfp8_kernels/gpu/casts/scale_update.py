"""The delayed-scaling update of all layers in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.formats import ScaleRule
from distfp8_kernels.gpu.casts.conversion import Conversion, scale_from_amax
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch

TILE_ROWS, TILE_COLS, WARPS = tl.constexpr(256), tl.constexpr(16), 8


@triton.jit
def _update_kernel(
    history_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    scale_stride: tl.tensor,
    CAST: tl.constexpr,
    MOST_RECENT: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * TILE_COLS + tl.arange(0, TILE_COLS)
    inside = slot < slots
    column = history_ptr + slot * col_stride
    now = tl.load(column, mask=inside, other=0.0)
    used = now > 0
    amax = now
    start = 0
    while start < length:
        row = (start + tl.arange(0, TILE_ROWS))[:, None]
        # Masking by `inside` and not by `used` keeps the accesses 16 bytes wide.
        here = column[None, :] + row * row_stride
        old = tl.load(here, mask=(row < length) & inside[None, :], other=0.0)
        below = tl.load(here + row_stride, mask=(row + 1 < length) & inside[None, :], other=0.0)
        if not MOST_RECENT:
            amax = tl.maximum(amax, tl.max(old, axis=0))
        new = tl.where(row == 0, 0.0, tl.where(row == length - 1, now[None, :], below))
        # A thread overwrites rows that others read.
        tl.debug_barrier()
        tl.store(here, tl.where(used[None, :], new, old), mask=(row < length) & inside[None, :])
        start += TILE_ROWS
    scale = scale_from_amax(amax, CAST)
    tl.store(scale_ptr + slot * scale_stride, scale, mask=used)


def update_scales(history: Tensor, scale: Tensor, fp8_max: float, rule: ScaleRule, most_recent: bool) -> None:
    length, slots = history.shape
    launch(
        _update_kernel,
        ceil_div(slots, TILE_COLS.value),
        (history, scale, length, slots, *history.stride(), scale.stride(0)),
        constants(
            CAST=Conversion(fp8_max, 2.0**rule.margin, 0.0, rule.power_of_two),
            MOST_RECENT=most_recent,
            num_warps=WARPS,
        ),
    )
