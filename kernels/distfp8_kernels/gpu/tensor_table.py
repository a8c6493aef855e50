"""How one launch works on many tensors: a table with a row of int64 for each, which holds their addresses.

A row starts with the number of its first program.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.groups import to_device


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def upload(rows: Sequence[Sequence[int]], programs: Sequence[int], device: torch.device) -> Tensor:
    starts = itertools.accumulate(programs, initial=0)
    table = np.array([(start, *row) for start, row in zip(starts, rows, strict=False)], np.int64)
    return to_device(torch.from_numpy(table), device)


@triton.jit
def find_row(table_ptr: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row, and its number among that row's programs."""
    program, low, high = tl.program_id(0), tl.zeros((), tl.int32), count - 1
    while low < high:
        middle = (low + high + 1) >> 1
        reached = tl.load(table_ptr + middle * WIDTH) <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low, program - tl.load(table_ptr + low * WIDTH).to(tl.int32)


@triton.jit
def pointer_at(field_ptr: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(field_ptr).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def length_at(field_ptr: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    length = tl.load(field_ptr)
    if ALIGNED:
        length = tl.multiple_of(length, 16)
    return length
