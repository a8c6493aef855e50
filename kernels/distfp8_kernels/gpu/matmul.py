"""Our own GEMM, for scales that cuBLAS does not take."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.formats import PER_TENSOR, Fp8Matrix, aligned
from distfp8_kernels.gpu.blocks import WHOLE, as_fp32, extents, scale_grid
from distfp8_kernels.gpu.launcher import ceil_div, launch
from distfp8_kernels.gpu.operands import decoded, fitted
from distfp8_kernels.gpu.tiles import window


class Tiling(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int


# By the operands' bytes an element. FP8 needs two accumulators and stalls the tensor cores while it adds one
# to the other, so its tile is small enough for two programs to take turns on one multiprocessor.
TILINGS = {1: Tiling(64, 128, 128, 4), 2: Tiling(128, 128, 64, 8), 4: Tiling(32, 64, 16, 4)}
STAGES = 3
# An FP8 tensor core contracts this many elements at once, so they must share their scales.
LEAST_FP8_DEPTH = 32
# Programs that start together walk down this many tiles before moving right, and so share operands in L2.
GROUP = tl.constexpr(16)


@triton.jit
def _corner(
    rows: tl.tensor, cols: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    group_size = GROUP * tl.cdiv(cols, TILE_COLS)
    first, place = tl.program_id(0) // group_size * GROUP, tl.program_id(0) % group_size
    height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - first, GROUP)
    return (first + place % height).to(tl.int64) * TILE_ROWS, (place // height).to(tl.int64) * TILE_COLS


@triton.jit
def _lines(start: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Lines past the end repeat the last one, which saves masks in the loop. They are never stored."""
    return tl.minimum(start + tl.arange(0, TILE), length - 1)


@triton.jit
def _scale_offsets(
    start: tl.tensor, length: tl.tensor, stride: tl.tensor, EXTENT: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Of the scale of each line of a tile, or of the one that they share."""
    if EXTENT % TILE == 0:
        return start // EXTENT * stride
    else:
        return _lines(start, length, TILE) // EXTENT * stride


@triton.jit
def _load_scales(
    pointer: tl.tensor, start: tl.tensor, stride: tl.tensor, EXTENT: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    if EXTENT != WHOLE:
        pointer += (start // EXTENT).to(tl.int64) * stride
    scales = as_fp32(tl.load(pointer))
    if len(scales.shape) == 1:
        scales = tl.expand_dims(scales, 1 - AXIS)
    return scales


@triton.jit(do_not_specialize=["rows"])
def _gemm_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    out_row_stride: tl.tensor,
    out_col_stride: tl.tensor,
    a_scale_ptr: tl.tensor,
    a_scale_row_stride: tl.tensor,
    a_scale_col_stride: tl.tensor,
    b_scale_ptr: tl.tensor,
    b_scale_row_stride: tl.tensor,
    b_scale_col_stride: tl.tensor,
    A_BLOCK_ROWS: tl.constexpr,
    A_BLOCK_COLS: tl.constexpr,
    B_BLOCK_ROWS: tl.constexpr,
    B_BLOCK_COLS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    top, left = _corner(rows, cols, TILE_ROWS, TILE_COLS)
    step = tl.arange(0, TILE_DEPTH)
    a_tile = a_ptr + _lines(top, rows, TILE_ROWS)[:, None] * depth + step[None, :]
    b_tile = b_ptr + _lines(left, cols, TILE_COLS)[None, :] * depth + step[:, None]
    if a_scale_ptr is not None:
        a_scales = a_scale_ptr + _scale_offsets(top, rows, a_scale_row_stride, A_BLOCK_ROWS, TILE_ROWS)
        b_scales = b_scale_ptr + _scale_offsets(left, cols, b_scale_row_stride, B_BLOCK_ROWS, TILE_COLS)

    total = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    for start in range(0, depth, TILE_DEPTH):
        if WHOLE_STEPS:
            a, b = tl.load(a_tile + start), tl.load(b_tile + start)
        else:
            a = tl.load(a_tile + start, mask=step[None, :] < depth - start, other=0.0)
            b = tl.load(b_tile + start, mask=step[:, None] < depth - start, other=0.0)
        if a_scale_ptr is None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            # FP8 tensor cores accumulate in about 14 bits, so each step is scaled and added in fp32.
            scale = _load_scales(a_scales, tl.cast(start, tl.int32), a_scale_col_stride, A_BLOCK_COLS, 0)
            if B_BLOCK_COLS != WHOLE:
                scale *= _load_scales(b_scales, tl.cast(start, tl.int32), b_scale_col_stride, B_BLOCK_COLS, 1)
            total += tl.dot(a, b) * scale
    if b_scale_ptr is not None and B_BLOCK_COLS == WHOLE:
        total *= _load_scales(b_scales, 0, 0, WHOLE, 1)

    if bias_ptr is not None:
        col = left + tl.arange(0, TILE_COLS)
        total += tl.load(bias_ptr + col, mask=col < cols, other=0.0).to(tl.float32)[None, :]
    out_tile, inside = window(
        out_ptr, top, left, rows, cols, out_row_stride, out_col_stride, TILE_ROWS, TILE_COLS
    )
    if ACCUMULATE:
        total += tl.load(out_tile, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_tile, total.to(out_ptr.dtype.element_ty), mask=inside)


def _operand_dtype(a: Fp8Matrix, b: Fp8Matrix, shared_depth: int) -> torch.dtype | None:
    """What to decode both operands to first, or None to multiply them in FP8."""
    if a.is_mx() and b.is_mx():
        # An FP8 value times a power of two is a bf16 value, and those tensor cores accumulate in fp32.
        return torch.bfloat16
    return torch.float32 if shared_depth < LEAST_FP8_DEPTH else None


def matmul(a: Fp8Matrix, b: Fp8Matrix, bias: Tensor | None, out: Tensor, accumulate: bool = False) -> Tensor:
    """Writes a @ b.T + bias to `out`, or with `accumulate` adds it. `out` has at least one element."""
    rows, cols, depth = len(a.data), len(b.data), aligned(a.data.shape[1])
    # The longest step of the loop that stays within one block of each operand.
    shared_depth = math.gcd(TILINGS[1].depth, a.block.cols or 0, b.block.cols or 0)
    dtype = _operand_dtype(a, b, shared_depth)
    scales: tuple[object, ...]
    if dtype is None:
        left, right = fitted(a.data, rows, depth), fitted(b.data, cols, depth)
        a_scales, b_scales = scale_grid(a), scale_grid(b)
        scales = a_scales, *a_scales.stride(), b_scales, *b_scales.stride()
        blocks, tiling = (*extents(a.block), *extents(b.block)), TILINGS[1]._replace(depth=shared_depth)
    else:
        left, right = decoded(a, dtype, depth), decoded(b, dtype, depth)
        scales, blocks, tiling = (None, 0, 0) * 2, extents(PER_TENSOR) * 2, TILINGS[dtype.itemsize]
    bias = None if bias is None else bias.contiguous()
    launch(
        _gemm_kernel,
        ceil_div(rows, tiling.rows) * ceil_div(cols, tiling.cols),
        (left, right, bias, out, rows, cols, depth, *out.stride(), *scales),
        **dict(zip(("A_BLOCK_ROWS", "A_BLOCK_COLS", "B_BLOCK_ROWS", "B_BLOCK_COLS"), blocks, strict=True)),
        ACCUMULATE=accumulate,
        WHOLE_STEPS=depth % tiling.depth == 0,
        TILE_ROWS=tiling.rows,
        TILE_COLS=tiling.cols,
        TILE_DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=STAGES,
    )
    return out
