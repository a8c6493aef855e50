"""Block scaling from its definition, a block at a time. It shares nothing with the product.

A block is (rows, cols), where None is a whole axis.
"""

import math

import numpy as np
import torch

import oracle


def amax(x, block):
    """The largest finite magnitude of each block, as a float32 array."""
    size = np.abs(x.detach().float().cpu().numpy())
    size = np.where(np.isfinite(size), size, 0)
    for axis, extent in enumerate(block):
        if extent is None:
            size = size.max(axis, initial=0, keepdims=True)
        elif size.shape[axis]:
            size = np.maximum.reduceat(size, range(0, size.shape[axis], extent), axis)
    return size


def _scale(largest, dtype, margin, epsilon, power_of_two):
    scale = oracle.scale_for(max(largest, np.float32(epsilon)), dtype, margin)
    return 2.0 ** (math.frexp(scale)[1] - 1) if power_of_two else scale


def _mx_scale(largest, dtype):
    ratio = float(largest * (np.float32(1) / np.float32(oracle.limit(dtype))))
    fraction, exponent = math.frexp(max(ratio, 2.0**-127))
    return 2.0 ** -(exponent - (fraction == 0.5))


def scales(largest, dtype, margin=0, epsilon=0.0, power_of_two=False, e8m0=False, stochastic=False):
    """The float32 scale for each amax in `largest`."""
    assert not stochastic, "this oracle rounds to nearest"
    values, where = np.unique(largest, return_inverse=True)
    found = [_mx_scale(v, dtype) if e8m0 else _scale(v, dtype, margin, epsilon, power_of_two) for v in values]
    return np.array(found, np.float32)[where].reshape(largest.shape)


def per_element(grid, block, shape):
    row, col = (
        np.arange(length) // (extent or max(length, 1)) for length, extent in zip(shape, block, strict=True)
    )
    return grid[np.ix_(row, col)]


def encode(x, block, dtype, largest=None, **rule):
    """The FP8 bytes of `x`, and the float32 `scale_inv` of each block. `largest` replaces the amax."""
    scale = scales(amax(x, block) if largest is None else largest, dtype, **rule)
    return oracle.encode(x, per_element(scale, block, x.shape), dtype), torch.from_numpy(
        np.float32(1) / scale
    )


def decode(code, scale_inv, block, dtype):
    """The float64 values of FP8 bytes."""
    code, table = code.numpy(), np.full(128, np.nan)
    table[: len(oracle.magnitudes(dtype))] = oracle.magnitudes(dtype)
    values = np.where(code >= 0x80, -1, 1) * table[code & 0x7F]
    return torch.from_numpy(values * per_element(scale_inv.double().numpy(), block, code.shape))


def round_trip(x, block, dtype, **rule):
    """`x` after a block cast to FP8 and back, in float64."""
    return decode(*encode(x, block, dtype, **rule), block, dtype)
