"""Rounds to one of the two FP8 neighbours, each with a probability that makes the mean exact.

The random number is a hash of the element's bits, row and column. No generator has to be saved or replayed,
and ranks that hold the same tensor round it alike.
"""

import torch
from torch import Tensor

from distfp8_kernels.formats import FP8_MAX

# As int32: two primes of xxHash, and the multipliers of MurmurHash3's finalizer.
ROW_FACTOR, COLUMN_FACTOR, FIRST_MIX, SECOND_MIX = -1640531535, 668265263, -2048144789, -1028477387


def _uniform(bits: Tensor) -> Tensor:
    """In [0, 1). The products wrap around, and the masks make the shifts logical."""
    row, col = (torch.arange(size, dtype=torch.int32, device=bits.device) for size in bits.shape)
    word = (bits + row[:, None] * ROW_FACTOR).add_(col * COLUMN_FACTOR)
    word.bitwise_xor_(word >> 16 & 0xFFFF).mul_(FIRST_MIX)
    word.bitwise_xor_(word >> 13 & 0x7FFFF).mul_(SECOND_MIX)
    return (word >> 8 & 0xFFFFFF).float().mul_(2.0**-24)


def round_stochastically(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 values that `dtype` holds exactly, or NaN."""
    bits, limits = scaled.view(torch.int32), torch.finfo(dtype)
    # The distance between the two neighbours.
    spacing = (bits & 0x7F800000).view(torch.float32).clamp_(limits.tiny, limits.max).mul_(limits.eps)
    steps = scaled / spacing
    below = steps.floor()
    below += _uniform(bits) < steps - below
    return below.mul_(spacing).clamp_(-FP8_MAX[dtype], FP8_MAX[dtype])
