"""Our own GEMM: for scales that cuBLAS does not take, and to add into the output, which it cannot."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from distfp8_kernels.formats import PER_TENSOR, aligned
from distfp8_kernels.gpu.blocks import WHOLE, addressable, extents, scale_grid
from distfp8_kernels.gpu.gemms.main_loop import load_scales, tile_sums
from distfp8_kernels.gpu.gemms.operands import decoded, fitted
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.runtime.tuning import GemmTile, tunings
from distfp8_kernels.gpu.tiles import load_line, window
from distfp8_kernels.matrix import QuantizedMatrix

# FP8 tensor cores accumulate in about 14 bits. As in cuBLAS, their sum moves to fp32 after this many terms.
FP8_DEPTH = 128
# An FP8 tensor core contracts this many elements at once, so they must share their scales.
LEAST_FP8_DEPTH = 32
# The tile and its depth for operands that were decoded first.
DECODED = {torch.bfloat16: (GemmTile(128, 128, 8, 3), 64), torch.float32: (GemmTile(32, 64, 4, 3), 16)}
DECODED[torch.float16] = DECODED[torch.bfloat16]
# A warp multiplies this many rows at once. A tile of twice as many is done in two bands, one after the other,
# so that they take turns in the registers of one FP8 accumulator.
ROWS_A_WARP = 16
# Programs that start together walk down this many rows before moving right, and so share operands in L2.
GROUP_ROWS = tl.constexpr(2048)


@triton.jit
def ordered_corner(
    program: tl.tensor, tiles: tl.tensor, cols: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of a program's tile, in a result that is `tiles` high."""
    GROUP: tl.constexpr = GROUP_ROWS // TILE_ROWS
    group_size = GROUP * tl.cdiv(cols, TILE_COLS)
    first, place = program // group_size * GROUP, program % group_size
    height = tl.minimum(tiles - first, GROUP)
    return (first + place % height).to(tl.int64) * TILE_ROWS, (place // height).to(tl.int64) * TILE_COLS


@triton.jit
def finish(
    total: tl.tensor,
    out: tl.tuple,
    b_grid: tl.tuple,
    bias_ptr: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    B_BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    # Half of the columns at a time: few registers are left for what is loaded here.
    BAND: tl.constexpr = total.shape[0]
    HALF: tl.constexpr = total.shape[1] // 2
    halves = tl.split(tl.permute(tl.reshape(total, (BAND, 2, HALF)), (0, 2, 1)))
    for side in tl.static_range(2):
        values, first = halves[side], left + side * HALF
        if b_grid[0] is not None and B_BLOCK[1] == WHOLE:
            values *= load_scales(b_grid, first, cols, 0, B_BLOCK, HALF, 1)
        if bias_ptr is not None:
            values += load_line(bias_ptr, first, cols, HALF)[None, :]
        addresses, inside = window(out[0], top, first, rows, cols, out[1], out[2], BAND, HALF)
        if ACCUMULATE:
            values += tl.load(addresses, mask=inside, other=0.0).to(tl.float32)
        tl.store(addresses, values.to(out[0].dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows", "a_scale_step", "b_scale_step"])
def _gemm_kernel(
    out_ptr: tl.tensor,
    out_row_stride: tl.tensor,
    out_col_stride: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_scale_ptr: tl.tensor,
    a_scale_stride: tl.tensor,
    a_scale_step: tl.tensor,
    b_scale_ptr: tl.tensor,
    b_scale_stride: tl.tensor,
    b_scale_step: tl.tensor,
    bias_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TMA: tl.constexpr,
    BANDS: tl.constexpr,
    BAND: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Scales are a stride apart from line to line, and a step along the sum. Decoded operands have none."""
    a_grid, b_grid = (a_scale_ptr, a_scale_stride, a_scale_step), (b_scale_ptr, b_scale_stride, b_scale_step)
    top, left = ordered_corner(tl.program_id(0), tl.cdiv(rows, BANDS * BAND), cols, BANDS * BAND, COLS)
    upper, lower = tile_sums(
        ((a, depth, 1), a, 0, 0), ((b, depth, 1), b, 0, 0), a_grid, b_grid, top, left, rows, cols, depth,
        A_BLOCK, B_BLOCK, TMA, BANDS, BAND, COLS, DEPTH, STAGES, False,
    )  # fmt: skip
    out = out_ptr, out_row_stride, out_col_stride
    finish(upper, out, b_grid, bias_ptr, top, left, rows, cols, B_BLOCK, ACCUMULATE)
    if BANDS == 2:
        finish(lower, out, b_grid, bias_ptr, top + BAND, left, rows, cols, B_BLOCK, ACCUMULATE)


def operand_dtype(a: QuantizedMatrix, b: QuantizedMatrix, shared_depth: int) -> torch.dtype | None:
    """What to decode both operands to first, or None to multiply them in FP8."""
    if a.is_mx() and b.is_mx():
        # An FP8 value times a power of two is a bf16 value, and those tensor cores accumulate in fp32.
        return torch.bfloat16
    return torch.float32 if shared_depth < LEAST_FP8_DEPTH else None


def job(a: QuantizedMatrix, b: QuantizedMatrix) -> str:
    """Its name among the tunings. Scales that change along the sum take registers in the loop."""
    return "gemm" if a.block.cols is b.block.cols is None else "block gemm"


def banded(tile: GemmTile, out: Tensor, is_aligned: bool = True) -> tuple[GemmTile, int]:
    """The tile for this result, and the rows of each of its bands."""
    band = tile.rows // 2 if tile.rows == 2 * ROWS_A_WARP * tile.warps else tile.rows
    if out.shape[1] % 16 or out.stride(0) % 16 or out.stride(1) != 1 or not is_aligned:
        # The addresses of narrow stores leave no registers for a second band.
        tile = tile._replace(rows=band)
    return tile, band


def _grid(matrix: QuantizedMatrix) -> tuple[Tensor, int, int]:
    if matrix.block == PER_TENSOR and matrix.scale_inv.numel() == 1:
        return addressable(matrix.scale_inv), 0, 0
    scales = scale_grid(matrix)
    return scales, scales.stride(0), scales.stride(1)


def matmul(
    a: QuantizedMatrix, b: QuantizedMatrix, bias: Tensor | None, out: Tensor, accumulate: bool = False
) -> Tensor:
    """Writes a @ b.T + bias to `out`, or with `accumulate` adds it. `out` has at least one element."""
    (rows, cols), depth = out.shape, aligned(a.data.shape[1])
    # The longest step of the loop that stays within one block of each operand.
    step = math.gcd(FP8_DEPTH, a.block.cols or 0, b.block.cols or 0)
    dtype = operand_dtype(a, b, step)
    grids: tuple[object, ...]
    if dtype is None:
        left, right = fitted(a.data, rows, depth), fitted(b.data, cols, depth)
        grids, tile = (*_grid(a), *_grid(b)), tunings(out.device)[job(a, b)]
    else:
        left, right = decoded(a, dtype, depth), decoded(b, dtype, depth)
        grids, (tile, step) = (None, 0, 0) * 2, DECODED[dtype]
    tile, band = banded(tile, out)
    if tile.tma:
        left = TensorDescriptor(left, [rows, depth], [depth, 1], [band, step])
        right = TensorDescriptor(right, [cols, depth], [depth, 1], [tile.cols, step])
    bias = None if bias is None else bias.contiguous()
    launch(
        _gemm_kernel,
        ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols),
        (out, *out.stride(), left, right, *grids, bias, rows, cols, depth),
        constants(
            A_BLOCK=extents(a.block),
            B_BLOCK=extents(b.block),
            ACCUMULATE=accumulate,
            TMA=tile.tma,
            BANDS=tile.rows // band,
            BAND=band,
            COLS=tile.cols,
            DEPTH=step,
            STAGES=tile.stages,
            num_warps=tile.warps,
        ),
    )
    return out
