"""A cast outside any layer, and the `Float8Tensor` that it makes."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.parallel.collectives import all_reduce_max
from distfp8.quantization.tensor import CastFunction, Float8Tensor, as_matrix
from distfp8_kernels import PER_TENSOR, Block, QuantizedMatrix, ScaleRule


def cast_matrix(
    matrix: Tensor,
    dtype: torch.dtype,
    block: Block,
    rule: ScaleRule,
    scale: Tensor | None,
    amax: Tensor | None,
    group: ProcessGroup | None,
    rowwise: bool,
    columnwise: bool,
) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
    """With `scale`, the amax is folded into `amax`. Without, one scale is shared over `group`."""
    if block != PER_TENSOR:
        return kernels.cast_blocks(matrix, dtype, block, rule=rule, rowwise=rowwise, columnwise=columnwise)
    if scale is not None:
        record = None if amax is None else amax.detach().view(1)
        scale = scale.detach().view(1)
        return kernels.cast(
            matrix, dtype, scale=scale, record_amax=record, rowwise=rowwise, columnwise=columnwise
        )
    parts = kernels.amax(matrix)
    if group is not None:
        all_reduce_max(parts, group)
    return kernels.cast(matrix, dtype, amax=parts, rule=rule, rowwise=rowwise, columnwise=columnwise)


class Quantize(torch.autograd.Function):
    """Gradients pass straight through."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, cast: CastFunction, dtype: torch.dtype, rowwise: bool, columnwise: bool
    ) -> Float8Tensor:
        return Float8Tensor(tensor.shape, dtype, *cast(as_matrix(tensor), rowwise, columnwise), cast)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None, None, None
