"""Our grouped GEMM: the dense main loop and epilogue, with schedulers that give each tile to a group."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from distfp8_kernels.formats import PER_TENSOR, Block, aligned
from distfp8_kernels.gpu.blocks import addressable, extents
from distfp8_kernels.gpu.gemms.main_loop import tile_sums
from distfp8_kernels.gpu.gemms.matmul import (
    DECODED,
    FP8_DEPTH,
    banded,
    finish,
    job,
    operand_dtype,
    ordered_corner,
)
from distfp8_kernels.gpu.gemms.operands import decoded, fitted
from distfp8_kernels.gpu.group_table import find_group, first_block, row_tiles, span
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.runtime.tuning import GemmTile, tunings
from distfp8_kernels.gpu.tiles import window
from distfp8_kernels.groups import Groups, alignment, to_device
from distfp8_kernels.matrix import QuantizedMatrix


@triton.jit
def _zero(
    out: tl.tuple, top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor, TILE: tl.constexpr
) -> None:
    for step in range(0, TILE.bands * TILE.band, 32):
        addresses, inside = window(out[0], top + step, left, rows, cols, out[1], out[2], 32, TILE.cols)
        tl.store(addresses, 0.0, mask=inside)


@triton.jit
def _multiply(
    out: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_grid: tl.tuple,
    b_grid: tl.tuple,
    bias_ptr: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of one group's GEMM. Rows, columns and scales count from that group's own corner."""
    upper, lower = tile_sums(
        a, b, a_grid, b_grid, top, left, rows, cols, depth,
        A_BLOCK, B_BLOCK, TILE.tma, TILE.bands, TILE.band, TILE.cols, TILE.depth, TILE.stages, TILE.tail,
    )  # fmt: skip
    finish(upper, out, b_grid, bias_ptr, top, left, rows, cols, B_BLOCK, ACCUMULATE)
    if TILE.bands == 2:
        finish(lower, out, b_grid, bias_ptr, top + TILE.band, left, rows, cols, B_BLOCK, ACCUMULATE)


@triton.jit(do_not_specialize=["a_scale_step", "b_scale_step", "count", "tiles"])
def _rows_gemm_kernel(
    out_ptr: tl.tensor,
    out_strides: tl.tuple,
    a: tl.tuple,
    a_descriptor: tl.tensor,
    a_scale_ptr: tl.tensor,
    a_scale_stride: tl.tensor,
    a_scale_step: tl.tensor,
    b: tl.tuple,
    b_descriptor: tl.tensor,
    b_scale_ptr: tl.tensor,
    b_scale_stride: tl.tensor,
    b_scale_step: tl.tensor,
    table_ptr: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    weight_shift: tl.tuple,
    bias_ptr: tl.tensor,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """fprop and dgrad. From group to group, `b` moves on by `weight_shift`: in lines, depth and scales."""
    ROWS: tl.constexpr = TILE.bands * TILE.band
    table = table_ptr, count
    # In the dense order, the tiles that run together are those of one expert or of a few neighbours.
    top, left = ordered_corner(tl.program_id(0), tiles, cols, ROWS, TILE.cols)
    group, top = find_group(table, top, ROWS, 0)
    start, end = span(table, group, 1)
    rows, out = (end - start).to(tl.int32), (out_ptr + start * out_strides[0], out_strides[0], out_strides[1])
    if group == count:
        if not ACCUMULATE:
            _zero(out, top, left, rows, cols, TILE)
        return
    expert = group.to(tl.int64)
    if a_scale_ptr is not None:
        a_scale_ptr += first_block(table, group, A_BLOCK[0]) * a_scale_stride
        b_scale_ptr += expert * weight_shift[2]
    if bias_ptr is not None:
        bias_ptr += expert * cols
    _multiply(
        out, (a, a_descriptor, start, 0),
        (b, b_descriptor, expert * weight_shift[0], expert * weight_shift[1]),
        (a_scale_ptr, a_scale_stride, a_scale_step), (b_scale_ptr, b_scale_stride, b_scale_step),
        bias_ptr, top, left, rows, cols, depth, A_BLOCK, B_BLOCK, ACCUMULATE, TILE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["a_scale_stride", "a_scale_step", "b_scale_stride", "b_scale_step", "count"])
def _depth_gemm_kernel(
    out_ptr: tl.tensor,
    out_strides: tl.tuple,
    a: tl.tuple,
    a_descriptor: tl.tensor,
    a_scale_ptr: tl.tensor,
    a_scale_stride: tl.tensor,
    a_scale_step: tl.tensor,
    b: tl.tuple,
    b_descriptor: tl.tensor,
    b_scale_ptr: tl.tensor,
    b_scale_stride: tl.tensor,
    b_scale_step: tl.tensor,
    table_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    addresses_ptr: tl.tensor,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
    ALIGNMENTS: tl.constexpr,
    OUT_ALIGNMENT: tl.constexpr,
) -> None:
    """wgrad. The groups' results lie one below the other, or at their `addresses`."""
    ROWS: tl.constexpr = TILE.bands * TILE.band
    table, tiles = (table_ptr, count), tl.cdiv(rows, ROWS)
    programs = tiles * tl.cdiv(cols, TILE.cols)
    group = tl.program_id(0) // programs
    top, left = ordered_corner(tl.program_id(0) % programs, tiles, cols, ROWS, TILE.cols)
    if addresses_ptr is None:
        out_ptr += group.to(tl.int64) * rows * out_strides[0]
    else:
        out_ptr = tl.multiple_of(tl.load(addresses_ptr + group).to(out_ptr.dtype), OUT_ALIGNMENT)
    out = out_ptr, out_strides[0], out_strides[1]
    # As far as both operands have padding.
    start, end = span(table, group, ALIGNMENTS[2])
    depth = (end - start).to(tl.int32)
    if depth == 0:
        if not ACCUMULATE:
            _zero(out, top, left, rows, cols, TILE)
        return
    # In 1x128 blocks the scales of neighbouring lines are neighbours, which the compiler must know.
    a_stride, b_stride = 1 if A_BLOCK[0] == 1 else a_scale_stride, 1 if B_BLOCK[0] == 1 else b_scale_stride
    if a_scale_ptr is not None:
        a_scale_ptr += first_block(table, group, A_BLOCK[1]) * a_scale_step
        b_scale_ptr += first_block(table, group, B_BLOCK[1]) * b_scale_step
    a_start, b_start = span(table, group, ALIGNMENTS[0])[0], span(table, group, ALIGNMENTS[1])[0]
    _multiply(
        out, (a, a_descriptor, 0, a_start), (b, b_descriptor, 0, b_start),
        (a_scale_ptr, a_stride, a_scale_step), (b_scale_ptr, b_stride, b_scale_step),
        None, top, left, rows, cols, depth, A_BLOCK, B_BLOCK, ACCUMULATE, TILE,
    )  # fmt: skip


class _Tiling(NamedTuple):
    """What the compiler knows of a tile. The names are those of `tile_sums`."""

    tma: bool
    bands: int
    band: int
    cols: int
    depth: int
    stages: int
    tail: bool


class _Operand(NamedTuple):
    data: Tensor
    # Along the sum, each group starts at a multiple of this.
    alignment: int = 1
    scales: Tensor | None = None
    block: Block = PER_TENSOR

    def arguments(self, lines: int, step: int, tma: bool) -> tuple[Any, ...]:
        data, scales = self.data, self.scales
        descriptor = TensorDescriptor(data, data.shape, data.stride(), [lines, step]) if tma else None
        return (data, *data.stride()), descriptor, scales, *((0, 0) if scales is None else scales.stride())


# A layer's `main_grad` stays where it is, so its addresses reach the device once.
@functools.lru_cache(4096)
def _on_device(addresses: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """They, and the alignment that they share."""
    return to_device(torch.tensor(addresses, device="cpu"), device), math.gcd(16, *addresses)


def _launch(
    a: _Operand,
    b: _Operand,
    groups: Groups,
    kind: str,
    bias: Tensor | None,
    out: Tensor | Sequence[Tensor],
    accumulate: bool,
    tile: GemmTile,
    step: int,
) -> None:
    count, addresses, out_alignment = len(groups), None, 16
    if not isinstance(out, Tensor):
        addresses, out_alignment = _on_device(tuple(map(Tensor.data_ptr, out)), out[0].device)
        out = out[0]
    (rows, depth), cols, width = a.data.shape, out.shape[1], b.data.shape[1]
    tile, band = banded(tile, out, out_alignment == 16)
    # The tensor memory accelerator ends a step only where the matrix ends, not where a group does.
    if kind == "wgrad":
        tail = min(a.alignment, b.alignment) < step
    else:
        tail = kind == "dgrad" and width // count % step != 0
    tiling = _Tiling(tile.tma, tile.rows // band, band, tile.cols, step, tile.stages, tile.tma and tail)
    operands = *a.arguments(band, step, tile.tma), *b.arguments(tile.cols, step, tile.tma)
    args = out, out.stride(), *operands, groups.table, count
    fixed = {"A_BLOCK": extents(a.block), "B_BLOCK": extents(b.block), "ACCUMULATE": accumulate}
    fixed |= {"TILE": tiling, "num_warps": tile.warps}
    if kind == "wgrad":
        alignments = a.alignment, b.alignment, min(a.alignment, b.alignment, 16)
        launch(
            _depth_gemm_kernel,
            count * ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols),
            (*args, rows, cols, addresses),
            constants(ALIGNMENTS=alignments, OUT_ALIGNMENT=out_alignment, **fixed),
        )
        return
    axis, tiles = int(kind == "dgrad"), row_tiles(groups, tile.rows)
    scales = 0 if b.scales is None else b.scales.shape[axis] // count * b.scales.stride(axis)
    shift = (0, width // count, scales) if axis else (cols, 0, scales)
    depth = min(depth, width // count if axis else width)
    launch(
        _rows_gemm_kernel,
        tiles * ceil_div(cols, tile.cols),
        (*args, tiles, cols, depth, shift, None if bias is None else bias.contiguous()),
        constants(**fixed),
    )


def _in_fp8(matrix: QuantizedMatrix) -> _Operand:
    rows, depth = matrix.data.shape
    scales = addressable(matrix.group_scales())
    if matrix.group_axis and matrix.block.rows == 1 and scales.stride(0) != 1:
        scales = scales.t().contiguous().t()
    return _Operand(fitted(matrix.data, rows, aligned(depth)), alignment(matrix.block), scales, matrix.block)


def _decoded(matrix: QuantizedMatrix, dtype: torch.dtype) -> _Operand:
    assert matrix.groups is not None
    extent, size = matrix.block[matrix.group_axis], matrix.groups.size
    if matrix.group_axis:
        as_dense = extent == alignment(matrix.block)
    else:
        as_dense = extent == 1 or (extent is not None and size is not None and size % extent == 0)
    if not (as_dense and matrix.data.numel()):
        return _Operand(matrix.dequantize(dtype))
    # Every group is whole blocks.
    dense = QuantizedMatrix(matrix.data, matrix.scale_inv, matrix.block)
    return _Operand(decoded(dense, dtype, aligned(matrix.data.shape[1])), alignment(matrix.block))


def _plain_tile(a: _Operand, b: _Operand, kind: str) -> tuple[GemmTile, int]:
    """Loads of single elements take an address each, for which only the small tile has the registers."""
    for data, step, *_ in a, b:
        across, along = data.stride()
        if across == 1:
            in_runs = along % 16 == data.shape[0] % 16 == 0
        else:
            whole_runs = step > 1 or (kind != "wgrad" and data.shape[1] % 16 == 0)
            in_runs = along == 1 and across % 16 == 0 and whole_runs
        if not in_runs:
            return DECODED[torch.float32]
    return DECODED[a.data.dtype]


def grouped_matmul(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    groups: Groups,
    kind: str,
    bias: Tensor | None,
    out: Tensor | Sequence[Tensor],
    accumulate: bool = False,
) -> None:
    """There is at least one row, and one element of `out`. Separate outs have the same strides."""
    step = math.gcd(FP8_DEPTH, a.block.cols or 0, b.block.cols or 0)
    dtype = operand_dtype(a, b, step) if a.data.numel() else torch.float32
    if dtype is None:
        tile = tunings(a.device)[f"grouped {job(a, b)}"]
        _launch(_in_fp8(a), _in_fp8(b), groups, kind, bias, out, accumulate, tile, step)
    else:
        left, right = _decoded(a, dtype), _decoded(b, dtype)
        _launch(left, right, groups, kind, bias, out, accumulate, *_plain_tile(left, right, kind))


def plain_matmul(
    a: Tensor,
    b: Tensor,
    groups: Groups,
    kind: str,
    bias: Tensor | None,
    out: Tensor | Sequence[Tensor],
    accumulate: bool = False,
) -> None:
    """As `grouped_matmul`, in high precision and with any strides."""
    if a.dtype != b.dtype:
        a, b = a.float(), b.float()
    left, right = _Operand(a), _Operand(b)
    _launch(left, right, groups, kind, bias, out, accumulate, *_plain_tile(left, right, kind))
