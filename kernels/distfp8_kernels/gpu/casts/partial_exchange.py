"""Packs partial sums as FP8, and adds up those that arrive. `packed_width` gives the format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels import devices
from distfp8_kernels.formats import ScaleRule, aligned
from distfp8_kernels.gpu.casts.conversion import conversion, inverse, scale_from_amax, to_fp8
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.tiles import largest_finite, load_tile, store_tile, tile_corner

TILE_ROWS, BLOCK, WARPS = tl.constexpr(32), tl.constexpr(128), 4


@triton.jit
def _fields(
    packed_ptr: tl.tensor, row: tl.tensor, left: tl.tensor, width: tl.tensor, scales_at: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of one block of each row, and of its scale."""
    data = packed_ptr + row[:, None] * width + (left + tl.arange(0, BLOCK))[None, :]
    scales = (packed_ptr + scales_at).to(tl.pointer_type(tl.float32)) + row * (width // 4) + left // BLOCK
    return data, scales


@triton.jit(do_not_specialize=["rows"])
def _pack_kernel(
    x_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    width: tl.tensor,
    scales_at: tl.tensor,
    CAST: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), cols, TILE_ROWS, BLOCK)
    row, col = top + tl.arange(0, TILE_ROWS), left + tl.arange(0, BLOCK)
    x = load_tile(x_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
    scale = scale_from_amax(largest_finite(x, 1), CAST)
    data_at, scale_at = _fields(packed_ptr, row, left, width, scales_at)
    data = to_fp8(x, scale[:, None], CAST).to(tl.uint8, bitcast=True)
    tl.store(data_at, data, mask=(row < rows)[:, None] & (col < cols)[None, :])
    tl.store(scale_at, inverse(scale, CAST), mask=row < rows)


@triton.jit(do_not_specialize=["rows", "rank", "ranks"])
def _sum_kernel(
    packed_ptr: tl.tensor,
    own_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    width: tl.tensor,
    scales_at: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
) -> None:
    top, left = tile_corner(tl.program_id(0), cols, TILE_ROWS, BLOCK)
    row, col = top + tl.arange(0, TILE_ROWS), left + tl.arange(0, BLOCK)
    inside = (row < rows)[:, None] & (col < cols)[None, :]
    total = tl.full((TILE_ROWS, BLOCK), 0.0, tl.float32)
    source = rank * 0
    while source < ranks:
        if source == rank:
            total += load_tile(own_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
        else:
            data_at, scale_at = _fields(packed_ptr, source.to(tl.int64) * rows + row, left, width, scales_at)
            data = tl.load(data_at, mask=inside, other=0)
            values = data.to(tl.float8e4nv, bitcast=True).to(tl.float32)
            total += values * tl.load(scale_at, mask=row < rows, other=0.0)[:, None]
        source += 1
    store_tile(out_ptr, total.to(out_ptr.dtype.element_ty), row, col, rows, cols)


def _tiles(rows: int, cols: int) -> int:
    return ceil_div(rows, TILE_ROWS.value) * ceil_div(cols, BLOCK.value)


def pack_partial(x: Tensor, out: Tensor, rule: ScaleRule) -> None:
    rows, cols = x.shape
    cast = conversion(torch.float8_e4m3fn, rule, devices.platform(x.device))
    arguments = (x, out, rows, cols, *x.stride(), out.shape[1], aligned(cols))
    launch(_pack_kernel, _tiles(rows, cols), arguments, constants(CAST=cast, num_warps=WARPS))


def sum_partials(packed: Tensor, own: Tensor, rank: int, ranks: int) -> Tensor:
    rows, cols = own.shape
    out = own.new_empty(rows, cols)
    arguments = (packed, own, out, rows, cols, *own.stride(), packed.shape[1], aligned(cols), rank, ranks)
    launch(_sum_kernel, _tiles(rows, cols), arguments, constants(num_warps=WARPS))
    return out
