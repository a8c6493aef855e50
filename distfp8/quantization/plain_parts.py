"""A `Float8Tensor` as arguments of an operator, which takes only plain tensors and numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8.quantization.tensor import Float8Tensor
from distfp8_kernels import Block, QuantizedMatrix


def to_plain_parts(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Each 2-D `Float8Tensor` becomes its parts, its shape and its blocks. -1 stands for what is absent."""
    parts: list[Tensor] = []
    layouts: list[int] = []
    for tensor in tensors:
        if not isinstance(tensor, Float8Tensor):
            parts.append(tensor)
            layouts.append(-1)
            continue
        parts.append(tensor._matrix().data.new_empty(0, dtype=tensor.dtype))
        layouts += tensor.shape
        for copy in (tensor._rowwise, tensor._columnwise):
            layouts += [-1] if copy is None else [side or 0 for side in copy.block]
            if copy is not None:
                # Inductor refuses E8M0.
                parts += (
                    copy.data,
                    copy.scale_inv.view(torch.uint8) if copy.scale_inv.itemsize == 1 else copy.scale_inv,
                )
    return parts, layouts


def from_plain_parts(parts: Sequence[Tensor], layouts: Sequence[int]) -> list[Tensor]:
    part, numbers = iter(parts).__next__, iter(layouts)

    def copy() -> QuantizedMatrix | None:
        if (rows := next(numbers)) == -1:
            return None
        data, scale_inv = part(), part()
        scale_inv = scale_inv.view(torch.float8_e8m0fnu) if scale_inv.itemsize == 1 else scale_inv
        return QuantizedMatrix(data, scale_inv, Block(rows or None, next(numbers) or None))

    return [
        part() if rows == -1 else Float8Tensor((rows, next(numbers)), part().dtype, copy(), copy())
        for rows in numbers
    ]
