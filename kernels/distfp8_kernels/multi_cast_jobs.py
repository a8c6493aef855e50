"""One matrix of `multi_amax` or `multi_cast`, and where its results go."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8_kernels.formats import HIGH_PRECISION_DTYPES, PER_TENSOR, Block, ScaleRule, aligned
from distfp8_kernels.matrix import QuantizedMatrix


class AmaxJob(NamedTuple):
    """Each amax is a contiguous fp32 grid over `x` that starts at 0: of `block`, and of its transpose."""

    x: Tensor
    block: Block
    row_amax: Tensor | None
    column_amax: Tensor | None = None
    # The values count as they would be in this type.
    dtype: torch.dtype | None = None

    def check(self) -> None:
        if self.x.dim() != 2 or self.x.dtype not in HIGH_PRECISION_DTYPES:
            raise TypeError(
                f"a cast takes a matrix of fp32, bf16 or fp16, not {self.x.shape} of {self.x.dtype}"
            )
        if not self.x.numel():
            return
        if 1 not in (*self.x.stride(), self.x.shape[1]):
            raise ValueError("the rows or the columns of the matrix must be contiguous")
        for amax, block in ((self.row_amax, self.block), (self.column_amax, self.block.transposed())):
            form = block.grid(*self.x.shape), torch.float32, self.x.device
            if amax is not None and (
                (amax.shape, amax.dtype, amax.device) != form or not amax.is_contiguous()
            ):
                raise ValueError(
                    f"the amax of {block} must be a contiguous float32 tensor of shape {form[0]}"
                )


class CastJob(NamedTuple):
    """`x` goes into `rowwise`, and its transpose into `columnwise`. They have the same format and blocks.

    Blocks of a fixed size need no amax. With a `scale`, the amax is not read but raised to that of `x`.
    """

    x: Tensor
    rule: ScaleRule
    rowwise: QuantizedMatrix | None
    columnwise: QuantizedMatrix | None = None
    row_amax: Tensor | None = None
    column_amax: Tensor | None = None
    scale: Tensor | None = None
    dtype: torch.dtype | None = None

    @property
    def first_copy(self) -> QuantizedMatrix:
        copy = self.rowwise or self.columnwise
        if copy is None:
            raise ValueError("a cast needs a rowwise or a columnwise copy")
        return copy

    @property
    def block(self) -> Block:
        return self.first_copy.block

    @property
    def has_amax(self) -> bool:
        return self.row_amax is not None or self.column_amax is not None

    @property
    def measurement(self) -> AmaxJob:
        """What finds the amax that it reads. Square blocks have one grid for both copies."""
        is_shared = self.rowwise is not None and self.block.rows == self.block.cols
        return AmaxJob(self.x, self.block, self.row_amax, None if is_shared else self.column_amax, self.dtype)

    def check(self) -> None:
        AmaxJob(self.x, self.block, self.row_amax, self.column_amax).check()
        (rows, cols), block = self.x.shape, self.block
        if not rows * cols:
            return
        if self.scale is not None and (block != PER_TENSOR or self.scale.numel() != 1):
            raise ValueError("a given scale is one value for the whole matrix")
        if self.columnwise and (self.columnwise.data.data_ptr() | self.columnwise.data.stride(0)) % 16:
            raise ValueError("the rows of a columnwise copy must start at multiples of 16 bytes")
        for copy, shape, amax in (
            (self.rowwise, (rows, cols), self.row_amax),
            (self.columnwise, (cols, aligned(rows)), self.column_amax),
        ):
            if copy is None:
                continue
            if copy.shape != shape or (copy.data.stride(1) != 1 and shape[1] > 1):
                raise ValueError(f"the copy must be {shape} with contiguous rows, not {tuple(copy.shape)}")
            if (copy.dtype, copy.block, copy.device) != (self.first_copy.dtype, block, self.x.device):
                raise ValueError("both copies must have the same format and blocks, on the matrix's device")
            if copy.scale_inv.shape != ((1,) if block == PER_TENSOR else block.grid(*shape)):
                raise ValueError(f"scales of {tuple(copy.scale_inv.shape)} do not fit {block} in {shape}")
            if amax is None and self.scale is None and (None in block or self.has_amax):
                raise ValueError(f"this cast in {block} needs the amax of each copy")
