"""`distfp8::cast`: a quantizer as one operator, which gives a compiled graph the bytes of eager mode."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8 import _compat
from distfp8.quantization.quantizers import shared_quantizer
from distfp8_kernels import Block, ScaleRule, aligned


def _block(extents: Sequence[int]) -> Block:
    return Block(*(extent or None for extent in extents))


@torch.library.custom_op("distfp8::cast", mutates_args=("amax",))
def _cast(
    matrix: Tensor,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    extents: Sequence[int],
    margin: float,
    epsilon: float,
    power_of_two: bool,
    e8m0: bool,
    group: str | None,
    rowwise: bool,
    columnwise: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Bytes and scales of each copy, the scales as bytes too, because inductor refuses E8M0.

    A copy that is not asked for is empty.
    """
    quantizer = shared_quantizer(dtype, _block(extents), ScaleRule(margin, epsilon, power_of_two, e8m0))
    copies = quantizer.cast_alone(matrix, rowwise, columnwise, scale, amax, _compat.group_named(group))
    # The two copies may share their scales, and an operator's results may not.
    tensors = [
        (matrix.new_empty(0), matrix.new_empty(0))
        if copy is None
        else (copy.data, copy.scale_inv.reshape(-1).view(torch.uint8).clone())
        for copy in copies
    ]
    return *tensors[0], *tensors[1]


@_cast.register_fake
def _(
    matrix: Tensor,
    scale: Any,
    amax: Any,
    dtype: torch.dtype,
    extents: Sequence[int],
    margin: float,
    epsilon: float,
    power_of_two: bool,
    e8m0: bool,
    group: Any,
    rowwise: bool,
    columnwise: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    block, (rows, cols) = _block(extents), matrix.shape

    def blank(wanted: bool, shape: tuple[int, int], covered: tuple[int, int]) -> tuple[Tensor, Tensor]:
        if not wanted:
            return matrix.new_empty(0), matrix.new_empty(0)
        scales = math.prod(block.grid(*covered)) * (1 if e8m0 else 4)
        return matrix.new_empty(shape, dtype=dtype), matrix.new_empty(scales, dtype=torch.uint8)

    return *blank(rowwise, (rows, cols), (rows, cols)), *blank(
        columnwise, (cols, aligned(rows)), (cols, rows)
    )
