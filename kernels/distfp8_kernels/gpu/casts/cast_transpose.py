"""Cast, transpose and amax in one pass, and the transpose of FP8 bytes."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels import devices
from distfp8_kernels.formats import AMAX_PARTS, ScaleRule, aligned
from distfp8_kernels.gpu.casts import absolute_max
from distfp8_kernels.gpu.casts.absolute_max import PARTS
from distfp8_kernels.gpu.casts.conversion import conversion, scale_from_amax, to_fp8
from distfp8_kernels.gpu.casts.stochastic_rounding import to_fp8_stochastically
from distfp8_kernels.gpu.casts.transposes import loads_runs, store_transposed
from distfp8_kernels.gpu.producers.sources import reading, source_tiles, tile_for
from distfp8_kernels.gpu.runtime.launcher import Constants, ceil_div, constants, launch
from distfp8_kernels.gpu.runtime.tuning import tunings
from distfp8_kernels.gpu.tiles import largest_finite, load_window, store_window, tile_corner
from distfp8_kernels.producers import Source


# One compiled copy serves every token count and every place in the table of scales. With `rows` fixed at 1,
# the ptxas of Triton 3.6 crashes for sm_100.
@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scale_ptr", "record_amax_ptr"])
def _cast_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    operands: tl.tuple,
    data_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    scale_inv_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    record_amax_ptr: tl.tensor,
    record_scale_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    CAST: tl.constexpr,
    IN_WORDS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    share = tl.program_id(0)
    if record_amax_ptr is not None and amax_ptr is None:
        # It only ever rises, so even an outdated value spares most tiles their atomic on the one address.
        recorded = tl.load(record_amax_ptr)
    for step in range(FORM.steps):
        tiles = source_tiles(x_ptr, row_stride, col_stride, operands, share, step, rows, cols, FORM)
        if amax_ptr is not None:
            amax = tl.max(tl.load(amax_ptr + tl.arange(0, PARTS)))
            scale = scale_from_amax(amax, CAST)
        else:
            amax, scale = tl.zeros((), tl.float32), tl.load(scale_ptr)

        for side in tl.static_range(len(tiles)):
            x, top, left = tiles[side]
            data = to_fp8(x, scale, CAST)
            if data_ptr is not None:
                store_window(data_ptr, data, top, left, rows, cols)
            if transposed_ptr is not None:
                if CAST.stochastic:
                    data = to_fp8_stochastically(x, scale, top, left, CAST)
                store_transposed(transposed_ptr, data, top, left, padded_rows, cols, padded_rows, IN_WORDS)
            if record_amax_ptr is not None and amax_ptr is None:
                amax = tl.maximum(amax, largest_finite(x, None))
        if record_amax_ptr is not None:
            # Magnitudes order as their bits do, and an integer maximum is one atomic, not two.
            bits = amax.to(tl.int32, bitcast=True)
            is_news = amax > recorded if amax_ptr is None else share == 0
            tl.atomic_max(record_amax_ptr.to(tl.pointer_type(tl.int32)), bits, mask=is_news, sem="relaxed")
        if share == 0 and step == FORM.steps - 1:
            tl.store(scale_inv_ptr, tl.div_rn(tl.full((), 1.0, tl.float32), scale))
            if record_scale_ptr is not None:
                tl.store(record_scale_ptr, scale)


@triton.jit(do_not_specialize=["rows"])
def _transpose_kernel(
    data_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    padded_rows: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), cols, TILE_ROWS, TILE_COLS)
    bytes_ptr = data_ptr.to(tl.pointer_type(tl.uint8))
    data = load_window(bytes_ptr, top, left, rows, cols, row_stride, col_stride, TILE_ROWS, TILE_COLS)
    store_transposed(
        transposed_ptr.to(bytes_ptr.dtype), data, top, left, padded_rows, cols, padded_rows, IN_WORDS
    )


@functools.cache
def _constants(
    form: Constants, dtype: torch.dtype, rule: ScaleRule, platform: devices.Platform, in_words: bool
) -> Constants:
    return constants(CAST=conversion(dtype, rule, platform), IN_WORDS=in_words, **form.values)


def cast(
    x: Source,
    dtype: torch.dtype,
    scale: Tensor | None,
    amax: Tensor | None,
    rule: ScaleRule,
    rowwise: bool,
    columnwise: bool,
    record_amax: Tensor | None,
    record_scale: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    rows, cols = x.shape
    if scale is None and amax is None:
        amax = x.new_empty(AMAX_PARTS, dtype=torch.float32)
        absolute_max.amax(x, amax)
    padded_rows = aligned(rows)
    data = x.new_empty(rows, cols, dtype=dtype) if rowwise else None
    transposed = x.new_empty(cols, padded_rows, dtype=dtype) if columnwise else None
    scale_inv = x.new_empty(1, dtype=torch.float32)
    args, shares, form = reading(
        x, tile_for("cast and transpose" if columnwise else "cast", x), by_rows=not columnwise
    )
    launch(
        _cast_kernel,
        shares,
        (*args, data, transposed, scale_inv, scale, amax, record_amax, record_scale, rows, cols, padded_rows),
        _constants(form, dtype, rule, devices.platform(x.device), loads_runs(cols, args[1], args[2])),
    )
    return data, transposed, scale_inv


def transpose(data: Tensor) -> Tensor:
    (rows, cols), tile = data.shape, tunings(data.device)["transpose"]
    transposed = data.new_empty(cols, aligned(rows))
    launch(
        _transpose_kernel,
        max(ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols), 1),
        (data, transposed, rows, cols, aligned(rows), *data.stride()),
        constants(
            TILE_ROWS=tile.rows,
            TILE_COLS=tile.cols,
            IN_WORDS=loads_runs(cols, *data.stride()),
            num_warps=tile.warps,
        ),
    )
    return transposed
