"""Quantizers in a compiled graph. Importing this module imports the compiler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8.quantization.tensor import Quantize
from distfp8_kernels import PER_TENSOR, Block, QuantizedMatrix


@torch.compiler.allow_in_graph
def quantize(
    tensor: Tensor,
    scale: Tensor | None,
    amax: Tensor | None,
    dtype: torch.dtype,
    usage: tuple[bool, bool],
    fp8_dtype: torch.dtype,
    extents: tuple[int, int],
    rule: tuple[float, float, bool, bool],
    group: str | None,
) -> Tensor:
    block = Block(extents[0] or None, extents[1] or None)
    scale_dtype = torch.float8_e8m0fnu if rule[-1] else torch.float32

    def joined(data: Tensor, scales: Tensor, covered: Sequence[int]) -> QuantizedMatrix:
        grid = (1,) if block == PER_TENSOR else block.grid(*covered)
        return QuantizedMatrix(data, scales.view(scale_dtype).view(grid), block)

    def cast(
        matrix: Tensor, rowwise: bool, columnwise: bool
    ) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
        made = torch.ops.distfp8.cast(
            matrix, scale, amax, fp8_dtype, extents, *rule, group, rowwise, columnwise
        )
        return (
            joined(made[0], made[1], matrix.shape) if rowwise else None,
            joined(made[2], made[3], matrix.shape[::-1]) if columnwise else None,
        )

    return Quantize.apply(tensor, cast, dtype, *usage)
