"""Quantizers in a compiled graph. Importing this module imports the compiler.

The cast stays one operator, so it runs the kernel of eager mode and gives the same bytes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from distfp8.quantization.standalone import Quantize, cast_matrix
from distfp8.quantization.tensor import Dequantize
from distfp8_kernels import PER_TENSOR, Block, QuantizedMatrix, ScaleRule
from distfp8_kernels.formats import aligned


def _block(extents: Sequence[int]) -> Block:
    return Block(*(extent or None for extent in extents))


@torch.library.custom_op("distfp8::cast", mutates_args=("amax",))
def _cast(
    matrix: Tensor,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    extents: Sequence[int],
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
    rule, ranks = ScaleRule(0.0, epsilon, power_of_two, e8m0), group and _resolve_process_group(group)  # type: ignore[arg-type]
    copies = cast_matrix(
        matrix, dtype, _block(extents), rule, scale, amax, ranks or None, rowwise, columnwise
    )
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


@torch.compiler.allow_in_graph
def quantize(
    tensor: Tensor,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    usage: tuple[bool, bool],
    fp8_dtype: torch.dtype,
    extents: tuple[int, int],
    rule: tuple[float, bool, bool],
    group: str | None,
) -> Tensor:
    block, scale_dtype = _block(extents), torch.float8_e8m0fnu if rule[2] else torch.float32

    def joined(data: Tensor, scales: Tensor, covered: Sequence[int]) -> QuantizedMatrix:
        grid = (1,) if block == PER_TENSOR else block.grid(*covered)
        return QuantizedMatrix(data, scales.view(scale_dtype).view(grid), block)

    def cast(
        matrix: Tensor, rowwise: bool, columnwise: bool
    ) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
        made = _cast(matrix, scale, amax, fp8_dtype, extents, *rule, group, rowwise, columnwise)
        return (
            joined(made[0], made[1], matrix.shape) if rowwise else None,
            joined(made[2], made[3], matrix.shape[::-1]) if columnwise else None,
        )

    return Quantize.apply(tensor, cast, dtype, *usage)


@torch.compiler.allow_in_graph
def dequantize(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return Dequantize.apply(tensor, dtype)
