"""Partial sums in FP8, for a reduce-scatter that sends half the bytes.

A packed row is its E4M3 bytes and then an fp32 `scale_inv` for each 128 of them, both starting on a multiple
of 16 bytes. Scales are powers of two, so decoding is exact and every back end gives the same sum.
"""

import torch
from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import backend_for
from distfp8_kernels.formats import BLOCK_1X128, ScaleRule, aligned
from distfp8_kernels.matrix import QuantizedMatrix

_RULE, _DTYPE = ScaleRule(power_of_two=True), torch.float8_e4m3fn


def _scale_bytes(cols: int) -> int:
    return 4 * BLOCK_1X128.grid(1, cols)[1]


def packed_width(cols: int) -> int:
    return aligned(cols) + aligned(_scale_bytes(cols))


def _fields(packed: Tensor, cols: int) -> QuantizedMatrix:
    scale_inv = packed[:, aligned(cols) :][:, : _scale_bytes(cols)].view(torch.float32)
    return QuantizedMatrix(packed[:, :cols].view(_DTYPE), scale_inv, BLOCK_1X128)


def _check(packed: Tensor, rows: int, cols: int) -> None:
    shape = rows, packed_width(cols)
    if packed.shape != shape or packed.dtype != torch.uint8 or not packed.is_contiguous():
        raise ValueError(f"packed partial sums must be a contiguous uint8 tensor of shape {shape}")


def pack_partial(x: Tensor, out: Tensor) -> None:
    """Casts the rows of `x` into those of `out`. What is not finite becomes NaN."""
    _check(out, *x.shape)
    if not x.numel():
        return
    if (backend := backend_for(x)) is not reference:
        backend.partial_exchange.pack_partial(x, out, _RULE)
        return
    cast = reference.cast_in_blocks(x, _DTYPE, BLOCK_1X128, _RULE, None)
    fields = _fields(out, x.shape[1])
    fields.data.copy_(cast.data)
    fields.scale_inv.copy_(cast.scale_inv)


def sum_partials(packed: Tensor, own: Tensor, rank: int, ranks: int) -> Tensor:
    """The sum of a chunk from each rank, in fp32 and in their order, rounded to the type of `own`.

    `own` never travelled, and takes the place of chunk `rank` of `packed`, which is not read.
    """
    rows, cols = own.shape
    _check(packed, ranks * rows, cols)
    if not own.numel():
        return torch.empty_like(own)
    if (backend := backend_for(own)) is not reference:
        return backend.partial_exchange.sum_partials(packed, own, rank, ranks)
    total = own.new_zeros(own.shape, dtype=torch.float32)
    for source, chunk in enumerate(packed.chunk(ranks)):
        total += own if source == rank else _fields(chunk, cols).dequantize()
    return total.to(own.dtype)
