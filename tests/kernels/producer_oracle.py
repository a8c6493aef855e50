"""Norms and activations from their definitions, in NumPy and float64. It shares nothing with the product."""

import numpy as np
import torch


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


FUNCTIONS = {
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "qgelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: x * (x.real > 0),
    "srelu": lambda x: x * x * (x.real > 0),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
}


def _slope(function, x):
    """A complex step differentiates to full precision, with no formula to get wrong."""
    return FUNCTIONS[function](x + 1e-30j).imag / 1e-30


def activated(x, function, gated):
    if not gated:
        return FUNCTIONS[function](x)
    a, b = np.hsplit(x, 2)
    return FUNCTIONS[function](a) * b


def activation_gradient(dy, x, function, gated):
    if not gated:
        return dy * _slope(function, x)
    a, b = np.hsplit(x, 2)
    return np.hstack([dy * b * _slope(function, a), dy * FUNCTIONS[function](a)])


class Norm:
    def __init__(self, norm):
        x, self.rms = array(norm.x), norm.rms
        self.mean = np.zeros(len(x)) if norm.rms else x.mean(1)
        self.rstd = 1 / np.sqrt(((x - self.mean[:, None]) ** 2).mean(1) + norm.eps)
        self.unit = (x - self.mean[:, None]) * self.rstd[:, None]
        self.gain = array(norm.weight) + norm.zero_centered
        self.result = self.unit * self.gain + (0 if norm.bias is None else array(norm.bias))

    def gradients(self, dy):
        scaled = dy * self.gain
        dx = scaled - self.unit * (scaled * self.unit).mean(1, keepdims=True)
        dx -= 0 if self.rms else scaled.mean(1, keepdims=True)
        return dx * self.rstd[:, None], (dy * self.unit).sum(0), dy.sum(0)


def assert_rounded(actual, expected, size=None):
    """Each element is off by one rounding to its dtype, and by a few in fp32 of terms as large as `size`."""
    assert actual.shape == expected.shape
    size = np.abs(expected).max(initial=0) if size is None else size
    allowed = torch.finfo(actual.dtype).eps / 2 * np.abs(expected) + 8 * 2.0**-23 * size
    excess = np.abs(array(actual) - expected) - allowed
    assert (excess <= 0).all(), f"off by {excess.max():.3g} more than rounding"
