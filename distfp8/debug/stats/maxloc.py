"""A value and a rank in one int64, so that a single MAX all-reduce finds both.

The rank replaces the 20 lowest bits of the float64. fp32 values stay exact, and NaN beats all others.
"""

import math

import torch
from torch import Tensor

ABSENT = torch.iinfo(torch.int64).min
_RANK_MASK = 2**20 - 1


def pack(values: Tensor, rank: int) -> Tensor:
    size = torch.where(values.isnan(), math.nan, values.abs()).view(torch.int64)
    size = (size + 2**19) & ~_RANK_MASK
    # Of equal values, the lowest rank's wins.
    return torch.where(values < 0, -size, size) | (_RANK_MASK - rank)


def unpack_values(packed: Tensor) -> Tensor:
    signed = packed & ~_RANK_MASK
    size = signed.abs().view(torch.float64)
    return torch.where(signed < 0, -size, size)


def unpack_ranks(packed: Tensor) -> Tensor:
    return _RANK_MASK - (packed & _RANK_MASK)
