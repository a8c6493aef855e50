"""`QuantizedMatrix`: what a cast makes and a GEMM takes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from distfp8_kernels.formats import PER_TENSOR, Block, aligned
from distfp8_kernels.groups import Groups, alignment

# All of a `QuantizedMatrix` but its two tensors.
MatrixForm = tuple[Block, Groups | None, int]


@dataclass(slots=True, eq=False)
class QuantizedMatrix:
    """FP8 `data` with the contraction axis last, and one `scale_inv` for each block.

    A transposed copy has its last axis filled up with zeros to `aligned` length. `scale_inv` is fp32 or
    E8M0, and has one element or the shape of the grid of blocks, with any strides.

    With `groups` along `group_axis`, blocks start anew in each group, and a whole axis ends with its group.
    A rowwise copy (axis 0) has no padding. In a columnwise copy (axis 1) each group is filled up with zeros
    to a multiple of `alignment(block)`. Per-tensor scales are a vector. Past the last group lies anything.
    """

    data: Tensor
    scale_inv: Tensor
    block: Block = PER_TENSOR
    groups: Groups | None = None
    group_axis: int = 0

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # Earlier releases stored no groups.
        for name, value in ({"groups": None, "group_axis": 0} | state[1]).items():
            setattr(self, name, value)

    @property
    def form(self) -> MatrixForm:
        """`QuantizedMatrix(data, scale_inv, *form)` rebuilds it."""
        return self.block, self.groups, self.group_axis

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
        """A grouped copy loses its padding, and nobody's rows are 0."""
        if self.groups is not None:
            return self._dequantized_groups(self.groups).to(dtype)
        return (self.data.float() * self.element_scale_inv()).to(dtype)

    def group_scales(self) -> Tensor:
        """The scales of a grouped copy in the shape of their grid."""
        if self.block != PER_TENSOR:
            return self.scale_inv
        return self.scale_inv.view((1, -1) if self.group_axis else (-1, 1))

    def _dequantized_groups(self, groups: Groups) -> Tensor:
        axis, extent, (group, place) = self.group_axis, self.block[self.group_axis], groups.places()
        used, data = group < len(groups), self.data
        if axis:
            step = alignment(self.block)
            column = (groups.starts(step)[group] * step + place) * used
            data = data.view(torch.uint8).index_select(1, column).view(self.dtype)
        block = group if extent is None else groups.starts(extent)[group] + place // extent
        scale_inv = self.group_scales().float().index_select(axis, block * used)
        lines = Block(self.block.rows, 1) if axis else Block(1, self.block.cols)
        values = QuantizedMatrix(data, scale_inv, lines).dequantize()
        return values.masked_fill_(~used.unsqueeze(1 - axis), 0.0)

    def split(self) -> list["QuantizedMatrix"]:
        """The dense copy of each group, as views where that can be. This reads the counts."""
        assert self.groups is not None
        axis, extent, grid = self.group_axis, self.block[self.group_axis], self.group_scales()
        step = alignment(self.block) if axis else 1
        matrices, start, first = [], 0, 0
        for count in self.groups.read_counts():
            length, blocks = aligned(count) if axis else count, 1 if extent is None else -(-count // extent)
            scale_inv = grid.narrow(axis, first, blocks)
            if self.block == PER_TENSOR:
                scale_inv = scale_inv.view(1)
            elif extent is not None and blocks * extent < length:
                # Blocks that are all padding.
                scale_inv = _joined([scale_inv], 1, length // extent)
            matrices.append(QuantizedMatrix(self.data.narrow(axis, start, length), scale_inv, self.block))
            start, first = start + count + -count % step, first + blocks
        return matrices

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

    def flatten(self) -> tuple[list[Tensor], MatrixForm]:
        """Plain tensors for saving, and what `unflatten` needs besides."""
        return [self.data, self.scale_inv], self.form

    @classmethod
    def unflatten(cls, tensors: Iterable[Tensor], form: MatrixForm) -> "QuantizedMatrix":
        data, scale_inv = tensors
        return cls(data, scale_inv, *form)

    def clone(self) -> "QuantizedMatrix":
        return QuantizedMatrix(self.data.clone(), self.scale_inv.clone(), *self.form)

    def copy_(self, source: "QuantizedMatrix") -> None:
        if source.dtype != self.dtype:
            raise ValueError(f"cannot write {source.dtype} into a tensor of {self.dtype}")
        if source.block != self.block:
            raise ValueError(f"cannot write scales of {source.block} into a tensor with {self.block}")
        self.data.copy_(source.data)
        self.scale_inv.copy_(source.scale_inv)


def _joined(parts: Sequence[Tensor], axis: int, length: int) -> Tensor:
    """Concatenated, and filled up with zeros."""
    dtype, shape = parts[0].dtype, list(parts[0].shape)
    shape[axis] = length - sum(part.shape[axis] for part in parts)
    if dtype.itemsize == 1:
        parts = [part.view(torch.uint8) for part in parts]
    return torch.cat([*parts, parts[0].new_zeros(shape)], axis).view(dtype)


def join(matrices: Sequence[QuantizedMatrix], groups: Groups, group_axis: int) -> QuantizedMatrix:
    """The inverse of `QuantizedMatrix.split`. This reads the counts."""
    block, data, scales = matrices[0].block, [], []
    extent, step = block[group_axis], alignment(block) if group_axis else 1
    for matrix, count in zip(matrices, groups.read_counts(), strict=True):
        data.append(_joined([matrix.data.narrow(group_axis, 0, count)], group_axis, count + -count % step))
        grid = matrix.scale_inv.reshape(1, 1) if block == PER_TENSOR else matrix.scale_inv
        scales.append(grid.narrow(group_axis, 0, 1 if extent is None else -(-count // extent)))
    scale_inv = _joined(scales, group_axis, groups.blocks(extent))
    return QuantizedMatrix(
        _joined(data, group_axis, groups.blocks(step) * step),
        scale_inv.view(-1) if block == PER_TENSOR else scale_inv,
        block,
        groups,
        group_axis,
    )


register_pytree_node(QuantizedMatrix, QuantizedMatrix.flatten, QuantizedMatrix.unflatten)

# What a GEMM takes, in high precision or in FP8.
Operand = Tensor | QuantizedMatrix
