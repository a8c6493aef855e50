"""FP8 arithmetic from its definition, in NumPy and float64. It shares nothing with the product."""

import functools

import numpy as np
import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAN_BYTE = 0x7F


@functools.cache
def magnitudes(dtype):
    """The value of every finite, non-negative code, in code order."""
    mantissa_bits, bias, codes = {E4M3: (3, 7, 0x7F), E5M2: (2, 15, 0x7C)}[dtype]
    exponent, mantissa = np.divmod(np.arange(codes), 2**mantissa_bits)
    return ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)


def limit(dtype):
    return magnitudes(dtype)[-1]


def _array(x):
    return x.detach().float().cpu().numpy()


def amax(x):
    values = np.abs(_array(x))
    return np.float32(values[np.isfinite(values)].max(initial=0))


def scale_for(largest, dtype, margin=0):
    if largest == 0:
        return np.float32(1)
    with np.errstate(over="ignore"):
        scale = np.float32(limit(dtype)) / np.float32(largest) / np.float32(2**margin)
    return min(scale, np.finfo(np.float32).max)


def encode(x, scale, dtype):
    """The bytes of `x` cast with `scale`: nearest code, ties to the even one."""
    x, table = _array(x), magnitudes(dtype)
    with np.errstate(all="ignore"):
        scaled = x * np.float32(scale)
    size = np.minimum(np.nan_to_num(np.abs(scaled).astype(np.float64)), table[-1])
    above = np.clip(np.searchsorted(table, size), 1, len(table) - 1)
    gap_above, gap_below = table[above] - size, size - table[above - 1]
    code = np.where((gap_above < gap_below) | ((gap_above == gap_below) & (above % 2 == 0)), above, above - 1)
    code = np.where(np.isfinite(x), code + 0x80 * np.signbit(scaled), NAN_BYTE)
    return torch.from_numpy(np.asarray(code).astype(np.uint8))


def round_trip(x, scale, dtype):
    """`x` after a cast to FP8 and back, in float64."""
    code = encode(x, scale, dtype).numpy()
    table = np.full(128, np.nan)
    table[: len(magnitudes(dtype))] = magnitudes(dtype)
    return torch.from_numpy(np.asarray(np.where(code >= 0x80, -1, 1) * table[code & 0x7F] / float(scale)))


class Current:
    def __init__(self, dtype):
        self.dtype = dtype

    def scale(self, x):
        return scale_for(amax(x), self.dtype)

    def __call__(self, x):
        return round_trip(x, self.scale(x), self.dtype)

    def update(self):
        pass


class Delayed(Current):
    def __init__(self, dtype, length=1024, margin=0, most_recent=False, warm_start=False):
        self.dtype, self.length, self.margin = dtype, 1 if most_recent else length, margin
        self.value = None if warm_start else np.float32(1)
        self.now, self.past = 0, []

    def scale(self, x):
        self.now = max(self.now, amax(x))
        return scale_for(amax(x), self.dtype, self.margin) if self.value is None else self.value

    def update(self):
        if self.now:
            self.past = [*self.past, self.now][-self.length :]
            self.value, self.now = scale_for(max(self.past), self.dtype, self.margin), 0


class Linear:
    """An unsharded FP8 linear layer."""

    def __init__(self, scaling, gradient_dtype=E5M2, **options):
        self.activation, self.weight = scaling(E4M3, **options), scaling(E4M3, **options)
        self.gradient = scaling(gradient_dtype, **options)

    def step(self, x, weight, bias, dy):
        """Forward, backward and both scale updates. Returns output, dgrad and wgrad."""
        x, weight, dy = self.activation(x), self.weight(weight), self.gradient(dy)
        for scaler in (self.activation, self.weight, self.gradient):
            scaler.update()
        y = x @ weight.T + (0 if bias is None else bias.detach().double().cpu())
        return y, dy @ weight, dy.reshape(-1, dy.shape[-1]).T @ x.reshape(-1, x.shape[-1])


def assert_close(actual, expected, tolerance=1e-5):
    """Relative error in norm."""
    assert actual.shape == expected.shape, f"{actual.shape} != {expected.shape}"
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    error = (actual - expected).norm()
    assert error <= tolerance * expected.norm(), f"relative error {error / expected.norm():.3g}"
