"""How a kernel reads a tensor or a producer: `reading` on the host, and `source_tiles` on the device."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.blocks import scale_grid
from distfp8_kernels.gpu.producers.activations import activated_tile, gradient_tiles, half_gradient_tile
from distfp8_kernels.gpu.producers.norms import measure_rows, normalized_tile
from distfp8_kernels.gpu.runtime.dtypes import TRITON_DTYPES
from distfp8_kernels.gpu.runtime.launcher import Constants, ceil_div, constants, launch
from distfp8_kernels.gpu.runtime.tuning import Tile, tunings
from distfp8_kernels.gpu.tiles import load_window, tile_corner
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.producers import Activated, ActivationGradient, Normalized, Source


class Form(NamedTuple):
    """What the compiler knows of a source. `rows` and `cols` are those of a tile."""

    rows: int
    cols: int
    kind: str = "tensor"
    # What a producer is rounded to.
    dtype: Any = None
    zero_centered: bool = False
    # A program finds the statistics of its rows, and then walks along them in `steps` tiles.
    measures: bool = False
    steps: int = 1
    function: str = ""
    gated: bool = False
    # A program makes a tile of each half of a gated gradient from one read.
    paired: bool = False
    # Or each tile lies within one half of it, and the function has a sigmoid.
    one_half: bool = False
    # This many neighbours in a tile of an FP8 input are sure to share a scale.
    scale_run: int = 32


class NormOperands(NamedTuple):
    weight_ptr: Tensor
    bias_ptr: Tensor | None
    mean_ptr: Tensor | None
    rstd_ptr: Tensor
    eps: float
    # Two contiguous matrices, whose sum is to be stored as the input.
    residual_ptr: Tensor | None = None
    branch_ptr: Tensor | None = None


class GradientOperands(NamedTuple):
    dy_ptr: Tensor
    dy_row_stride: int
    dy_col_stride: int
    width: int
    sums_ptr: Tensor | None
    probs_ptr: Tensor | None
    probs_sums_ptr: Tensor | None
    scales_ptr: Tensor | None = None
    scale_row_stride: int = 0
    scale_col_stride: int = 0


# How a launch reads a source:
# - x_ptr, row_stride, col_stride and operands, the first arguments of each kernel that takes one;
# - the shares of the work. An axis of length 0 has one too, because there are still scales and sums to write;
# - FORM, and Triton's options.
Reading = tuple[tuple[Any, ...], int, Constants]


@triton.jit
def share_corner(
    share: tl.tensor, operands: tl.tuple, cols: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if FORM.paired:
        top, left = tile_corner(share, operands.width, FORM.rows, FORM.cols)
        # The last tile backs up to end with its half. Where it overlaps, it writes the same values again.
        return top, tl.minimum(left, operands.width - FORM.cols)
    else:
        return tile_corner(share, cols, FORM.rows, FORM.cols)


@triton.jit
def source_tiles(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    share: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """One or two (values, top, left) for each of a share's steps. Values are fp32, and 0 outside."""
    if FORM.measures:
        top, left = share.to(tl.int64) * FORM.rows, tl.cast(step, tl.int64) * FORM.cols
        if step == 0:
            measure_rows(x_ptr, row_stride, col_stride, operands, top, rows, cols, FORM)
            # Other threads read back what it stored. The second read of the rows comes from the cache.
            tl.debug_barrier()
    else:
        top, left = share_corner(share, operands, cols, FORM)
    return tiles_at(x_ptr, row_stride, col_stride, operands, top, left, rows, cols, FORM)


@triton.jit
def tiles_at(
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
    """As `source_tiles`, from any row on."""
    if FORM.one_half:
        return (half_gradient_tile(x_ptr, row_stride, col_stride, operands, top, left, rows, cols, FORM),)
    elif FORM.kind == "gradient":
        return gradient_tiles(x_ptr, row_stride, col_stride, operands, top, left, rows, cols, FORM)
    else:
        if FORM.kind == "norm":
            x = normalized_tile(x_ptr, row_stride, col_stride, operands, top, left, rows, cols, FORM)
        elif FORM.kind == "activation":
            x = activated_tile(x_ptr, row_stride, col_stride, operands, top, left, rows, cols, FORM)
        else:
            x = load_window(x_ptr, top, left, rows, cols, row_stride, col_stride, FORM.rows, FORM.cols)
        return ((x.to(tl.float32), top, left),)


@triton.jit(do_not_specialize=["rows"])
def _norm_statistics_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    top = tl.program_id(0).to(tl.int64) * FORM.rows
    measure_rows(x_ptr, row_stride, col_stride, operands, top, rows, cols, FORM)


def _count(length: int, step: int) -> int:
    return (length + step - 1) // step or 1


@functools.cache
def _form(tile: Tile, kind: str = "tensor", dtype: torch.dtype | None = None, **more: Any) -> Constants:
    form = Form(tile.rows, tile.cols, kind, dtype and TRITON_DTYPES[dtype], **more)
    # Left to itself, the compiler might fuse a producer's products and sums differently in each kernel.
    options: dict[str, Any] = {"num_warps": tile.warps, "enable_fp_fusion": kind == "tensor"}
    if tile.registers or form.steps > 1:
        # With no limit given, ptxas spills a loop of steps to stay at 80 registers.
        options["maxnreg"] = tile.registers or min(2048 // tile.warps, 255)
    return constants(FORM=form, **options)


@functools.lru_cache(1024)
def _tiling(shape: tuple[int, ...], tile: Tile, *kind: Any, **more: Any) -> tuple[int, Constants]:
    return _count(shape[0], tile.rows) * _count(shape[1], tile.cols), _form(tile, *kind, **more)


def row_tile(cols: int, widest: int) -> int:
    """The width of a tile that holds whole blocks and, if it can, a whole row."""
    return min(max(1 << (cols - 1).bit_length(), 128), widest)


@functools.cache
def for_rows(tile: Tile, cols: int, growth: int = 1) -> Tile:
    """A tile of the same area for whole rows. For long rows it takes up to `growth` times the warps."""
    area = tile.rows * tile.cols
    width = row_tile(cols, area * growth)
    if width <= area:
        return tile._replace(rows=area // width, cols=width)
    warps = tile.warps * width // area
    # The registers that leave room for two programs on an SM.
    return Tile(1, width, warps, min(max(1024 // warps, 64), 255))


def norm_args(norm: Normalized) -> tuple[Any, ...]:
    assert norm.rstd is not None
    bias = None if norm.bias is None else norm.bias.contiguous()
    mean = None if norm.rms or norm.mean is None else norm.mean.contiguous()
    operands = NormOperands(
        norm.weight.contiguous(), bias, mean, norm.rstd.contiguous(), float(norm.eps), *norm.take_terms()
    )
    return norm.x, *norm.x.stride(), operands


def measuring_tile(norm: Normalized) -> Tile:
    return for_rows(tunings(norm.device)["norm statistics"], norm.shape[1])


def _measuring(norm: Normalized) -> Reading:
    (rows, cols), tile = norm.shape, measuring_tile(norm)
    norm.rstd = norm.new_empty(rows, dtype=torch.float32)
    norm.mean = None if norm.rms else norm.new_empty(rows, dtype=torch.float32)
    steps = _count(cols, tile.cols)
    form = _form(tile, "norm", norm.dtype, zero_centered=norm.zero_centered, measures=True, steps=steps)
    return norm_args(norm), _count(rows, tile.rows), form


def ensure_statistics(norm: Normalized) -> None:
    if norm.rstd is None:
        args, shares, form = _measuring(norm)
        launch(_norm_statistics_kernel, shares, (*args, *norm.shape), form)


@functools.cache
def _paired_tile(width: int, tile: Tile, unit: tuple[int, int]) -> Tile | None:
    """Half of `tile` on half the warps: a pair takes no more registers. None if the blocks allow no pair."""
    if tile.cols > unit[1]:
        tile = tile._replace(cols=tile.cols // 2)
    elif tile.rows > unit[0]:
        tile = tile._replace(rows=tile.rows // 2)
    else:
        # A pair of 128x128 tiles spills. The halves run side by side instead, and meet in the cache.
        return None
    tile = tile._replace(warps=max(tile.warps // 2, 1))
    return tile if width >= tile.cols and width % unit[1] == 0 else None


def _gradient(source: ActivationGradient, tile: Tile, unit: tuple[int, int]) -> Reading:
    (rows, cols), dy, width = source.shape, source.dy, source.dy.shape[1]
    pair = _paired_tile(width, tile, unit) if source.gated else None
    tile = pair or tile
    in_halves = source.gated and pair is None and width % tile.cols == 0
    x, scales, scale_run = source.x, (), 32
    if isinstance(x, QuantizedMatrix):
        grid = scale_grid(x)
        x, scales, scale_run = x.data, (grid, *grid.stride()), 1 if width % 32 else 32  # type: ignore[assignment]
    form = _form(
        tile,
        "gradient",
        source.dtype,
        function=source.function,
        gated=source.gated,
        paired=pair is not None,
        one_half=in_halves and isinstance(source.x, Tensor) and "relu" not in source.function,
        scale_run=scale_run,
    )
    bands, sums = _count(rows, tile.rows), None
    if source.sums_columns and source.partial_sums is None:
        sums = source.partial_sums = source.new_empty(bands, cols, dtype=torch.float32)
    probs, probs_sums = None if source.probs is None else source.probs.contiguous(), None
    if probs is not None and source.probs_sums is None:
        probs_sums = source.probs_sums = source.new_empty(
            rows, ceil_div(width, tile.cols), dtype=torch.float32
        )
    dy_row_stride, dy_col_stride = dy.stride()
    operands = GradientOperands(dy, dy_row_stride, dy_col_stride, width, sums, probs, probs_sums, *scales)
    return (x, *x.stride(), operands), bands * _count(width if pair else cols, tile.cols), form


_KINDS: dict[type, str] = {Normalized: "norm", Activated: "activation", ActivationGradient: "gradient"}


def tile_for(job: str, x: Source) -> Tile:
    return tunings(x.device)[f"{job} of {_KINDS.get(type(x), 'tensor')}"]


def reading(x: Source, tile: Tile, unit: tuple[int, int] = (1, 1), by_rows: bool = True) -> Reading:
    """Plans a launch, which must follow: it is what fills the statistics and the sums that this allocates.

    The kernel would like `tile`, and can work with any multiple of `unit`. `by_rows` says that a tile of a
    few long rows is as good.
    """
    if tile.rows < unit[0] or tile.cols < unit[1]:
        tile = Tile(max(tile.rows, unit[0]), max(tile.cols, unit[1]), tile.warps)
    if isinstance(x, Tensor):
        shares, form = _tiling(x.shape, tile)
        return (x, *x.stride(), None), shares, form
    if isinstance(x, ActivationGradient):
        return _gradient(x, tile, unit)
    if isinstance(x, Activated):
        shares, form = _tiling(x.shape, tile, "activation", x.dtype, function=x.function, gated=x.gated)
        return (x.x, *x.x.stride(), None if x.probs is None else x.probs.contiguous()), shares, form
    assert isinstance(x, Normalized)
    if x.rstd is None and by_rows:
        return _measuring(x)
    ensure_statistics(x)
    return norm_args(x), *_tiling(x.shape, tile, "norm", x.dtype, zero_centered=x.zero_centered)
