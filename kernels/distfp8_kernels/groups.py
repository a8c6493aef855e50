"""`Groups`: which rows of a matrix belong to which expert."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from distfp8_kernels.formats import Block

# `Groups.table` counts blocks of 1, 2, 4, ... 256 rows. That covers every block and every tile.
_STEPS = 9


def alignment(block: Block) -> int:
    """Each group of a columnwise copy starts at a multiple of this: 16 bytes, and a whole block."""
    return max(block.cols or 1, 16)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory may wait for the stream.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _check_tensor(counts: Tensor) -> None:
    if counts.is_floating_point() or counts.is_complex() or counts.dtype == torch.bool:
        raise TypeError(f"the counts of rows must be integers, not {counts.dtype}")
    if counts.ndim != 1 or not len(counts):
        raise ValueError(f"there must be one count for each group, not a tensor of {tuple(counts.shape)}")


def _checked(counts: Sequence[int], rows: int) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, counts))
    except TypeError as error:
        raise TypeError(f"the counts of rows must be a sequence of integers: {error}") from None
    if not counts:
        raise ValueError("there must be one count for each group, and at least one group")
    if (least := min(counts)) < 0:
        raise ValueError(f"counts cannot be negative, but group {counts.index(least)} has {least} rows")
    if sum(counts) != rows:
        raise ValueError(f"the counts sum to {sum(counts)}, but there are {rows} rows")
    return counts


def _table(sizes: Tensor) -> Tensor:
    """From 0, the size of each group, and that of the rest."""
    shifts = torch.arange(_STEPS, device=sizes.device)[:, None]
    return (-sizes >> shifts).neg_().cumsum(1, dtype=torch.int32)


class Groups:
    """Consecutive runs of a matrix's `rows`, one for each of the `counts`.

    Counts on the host are checked. Those on a GPU are never read by the host, and are clamped instead: a
    negative one is 0, and the groups end with the matrix. Rows past the last group belong to nobody.
    """

    def __init__(self, counts: Sequence[int] | Tensor, rows: int, device: torch.device | str) -> None:
        if isinstance(counts, Tensor):
            _check_tensor(counts)
            if not counts.is_cpu:
                self._clamp(counts.to(device), rows)
                return
            counts = counts.tolist()
        self.counts: tuple[int, ...] | None = _checked(counts, rows)
        self.rows, self.device, self._count = rows, torch.device(device), len(self.counts)
        # What all groups have, if the host knows that they are equal.
        self.size = self.counts[0] if self.counts.count(self.counts[0]) == self._count else None
        self._table: Tensor | None = None
        self._blocks = {1: rows}

    @classmethod
    def unchecked(cls, counts: Tensor, rows: int) -> "Groups":
        """Treats the counts as those on a GPU are treated, wherever they are."""
        _check_tensor(counts)
        groups = cls.__new__(cls)
        groups._clamp(counts, rows)
        return groups

    @staticmethod
    @functools.cache
    def equal(count: int, size: int, device: torch.device | str) -> "Groups":
        """A weight [E, N, K] is the matrix [E * N, K] in `equal(E, N, device)`."""
        return Groups((size,) * count, count * size, device)

    def _clamp(self, counts: Tensor, rows: int) -> None:
        self.counts, self.size, self._blocks = None, None, {1: rows}
        self.rows, self.device, self._count = rows, counts.device, len(counts)
        # At once, since the caller may reuse its tensor. A last group takes whatever rows are left.
        sizes = torch.constant_pad_nd(counts.long().clamp(0, rows), (0, 1), rows)
        ends = torch.constant_pad_nd(sizes.cumsum(0).clamp_max_(rows), (2, 0))
        self._table = _table(ends.diff())

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Groups({self._count} in {self.rows} rows, counts={self.counts})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.counts is None:
            return Groups.unchecked, (self.starts(1)[:-1].diff(), self.rows)
        return Groups, (self.counts, self.rows, self.device)

    @property
    def table(self) -> Tensor:
        """int32, on the device. Line `n` is `starts(2**n)`."""
        if self._table is not None:
            return self._table
        table = _table(torch.tensor((0, *cast(tuple[int, ...], self.counts), 0), device="cpu"))
        if type(table) is not Tensor:
            # A fake tensor must not outlive its trace.
            return table.to(self.device)
        self._table = to_device(table, self.device)
        return self._table

    def starts(self, step: int) -> Tensor:
        """With blocks of `step` rows that start anew in each group: the first block of each group.

        Two more entries give the first block of nobody's rows, and their end.
        """
        return self.table[step.bit_length() - 1]

    @property
    def ends(self) -> Tensor:
        """The row after each group's last, as int32 on the device."""
        return self.table[0, 1:-1]

    def read_counts(self) -> tuple[int, ...]:
        """The counts as clamped. This waits for the device if they are there."""
        return self.counts or tuple(self.starts(1)[:-1].diff().tolist())

    def blocks(self, step: int | None) -> int:
        """How many blocks of `step` rows the groups have, or at most if the host does not know the counts."""
        if step is None:
            return self._count
        blocks = self._blocks.get(step)
        if blocks is None:
            if self.counts is None:
                blocks = min((self.rows + self._count * (step - 1)) // step, self.rows)
            else:
                blocks = -sum(map(operator.floordiv, self.counts, itertools.repeat(-step)))
            self._blocks[step] = blocks
        return blocks

    def padded_rows(self, block: Block) -> int:
        """The length of a columnwise copy."""
        step = alignment(block)
        return self.blocks(step) * step

    def grid(self, block: Block, cols: int) -> tuple[int, int]:
        """As `Block.grid`, for a matrix with these groups of rows."""
        return self.blocks(block.rows), block.grid(0, cols)[1]

    def matches(self, other: "Groups") -> bool:
        """Whether both give the same layouts, as far as the host knows."""
        return self is other or (self.rows, len(self), self.counts) == (other.rows, len(other), other.counts)

    def places(self) -> tuple[Tensor, Tensor]:
        """Each row's group, which is `len(self)` for nobody's, and its place in that group."""
        row = torch.arange(self.rows, dtype=torch.int32, device=self.device)
        group = torch.searchsorted(self.ends, row, right=True)
        return group, row - self.starts(1)[group]
