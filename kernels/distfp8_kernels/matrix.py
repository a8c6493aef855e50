"""`QuantizedMatrix`: what a cast makes and a GEMM takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from distfp8_kernels.formats import PER_TENSOR, Block


@dataclass(slots=True, eq=False)
class QuantizedMatrix:
    """FP8 `data` with the contraction axis last, and one `scale_inv` for each block.

    A transposed copy has its last axis filled up with zeros to `aligned` length. `scale_inv` is fp32 or
    E8M0, and has one element or the shape of the grid of blocks, with any strides.
    """

    data: Tensor
    scale_inv: Tensor
    block: Block = PER_TENSOR

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    def is_mx(self) -> bool:
        return self.block.cols == 32 and self.scale_inv.dtype == torch.float8_e8m0fnu

    def element_scale_inv(self) -> Tensor:
        """`scale_inv` in a shape that broadcasts against `data`."""
        scale_inv = self.scale_inv.float()
        for axis, extent in enumerate(self.block):
            if extent is not None and extent > 1:
                scale_inv = scale_inv.repeat_interleave(extent, axis).narrow(axis, 0, self.data.shape[axis])
        return scale_inv

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.data.float() * self.element_scale_inv()).to(dtype)

    def untransposed(self, rows: int) -> "QuantizedMatrix":
        """A view of this transposed copy the original way round, without its padding."""
        return QuantizedMatrix(self.data[:, :rows].t(), self.scale_inv.t(), self.block.transposed())

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """Moves whole blocks of rows with their scales. Scales that cover all rows stay as they are."""
        data = function(self.data)
        scale_inv = self.scale_inv if self.block.rows is None else function(self.scale_inv)
        return QuantizedMatrix(data, scale_inv, self.block)

    def chunk(self, count: int) -> list["QuantizedMatrix"]:
        """Equal runs of rows, each of whole blocks."""
        scales = [self.scale_inv] * count if self.block.rows is None else self.scale_inv.chunk(count)
        return [
            QuantizedMatrix(*pair, self.block) for pair in zip(self.data.chunk(count), scales, strict=True)
        ]

    def flatten(self) -> tuple[list[Tensor], Block]:
        """Plain tensors for saving, and what `unflatten` needs besides."""
        return [self.data, self.scale_inv], self.block

    @classmethod
    def unflatten(cls, tensors: Iterable[Tensor], block: Block) -> "QuantizedMatrix":
        data, scale_inv = tensors
        return cls(data, scale_inv, block)

    def clone(self) -> "QuantizedMatrix":
        return QuantizedMatrix(self.data.clone(), self.scale_inv.clone(), self.block)

    def copy_(self, source: "QuantizedMatrix") -> None:
        if source.dtype != self.dtype:
            raise ValueError(f"cannot write {source.dtype} into a tensor of {self.dtype}")
        if source.block != self.block:
            raise ValueError(f"cannot write scales of {source.block} into a tensor with {self.block}")
        self.data.copy_(source.data)
        self.scale_inv.copy_(source.scale_inv)


register_pytree_node(QuantizedMatrix, QuantizedMatrix.flatten, QuantizedMatrix.unflatten)

# What a GEMM takes, in high precision or in FP8.
Operand = Tensor | QuantizedMatrix
