"""Dropout whose mask follows from a seed on the device: nothing is saved, and a CUDA graph can replay it.

Element i takes word i % 4 of Philox4x32-10 at counter i // 4, on every back end.
"""

import torch
from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import float64_backend

_WORD = 2**32 - 1
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def philox(seed: Tensor, counters: Tensor) -> Tensor:
    """Four 32-bit words for each 64-bit counter, as int64."""
    low_key, high_key = seed & _WORD, seed >> 32 & _WORD
    a, b, c, d = counters & _WORD, counters >> 32, torch.zeros_like(counters), torch.zeros_like(counters)
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32 ^ b ^ low_key) & _WORD, second, (first >> 32 ^ d ^ high_key) & _WORD, first
        low_key, high_key = low_key + _KEY_STEPS[0], high_key + _KEY_STEPS[1]
    return torch.stack((a, b, c, d), -1) & _WORD


def _reference(
    x: Tensor, residual: Tensor | None, seed: Tensor, start: int, threshold: int, factor: float
) -> Tensor:
    counters = torch.arange(start, start + (x.numel() + 3) // 4, device=x.device)
    kept = philox(seed, counters).flatten()[: x.numel()].view(x.shape) >> 1 >= threshold
    y = (x.to(torch.promote_types(x.dtype, torch.float32)) * kept * factor).to(x.dtype)
    return y if residual is None else residual + y


def dropout(x: Tensor, probability: float, seed: Tensor, part: int, residual: Tensor | None = None) -> Tensor:
    """residual + dropout(x), for a `probability` below 1. `seed` is one int64.

    `x` is number `part` of equal tensors that share the seed. Without `residual` it is its own gradient.
    """
    if residual is not None and (residual.shape != x.shape or residual.device != x.device):
        raise ValueError(
            f"the residual must be {tuple(x.shape)} on {x.device}, not {tuple(residual.shape)} on "
            f"{residual.device}"
        )
    backend = float64_backend(x)
    function = _reference if backend is reference else backend.dropout.dropout
    start = part * ((x.numel() + 3) // 4)
    return function(x, residual, seed, start, int(probability * 2**31), 1 / (1 - probability))
