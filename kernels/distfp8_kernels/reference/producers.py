"""What the producers compute, in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.producers import Activated, ActivationGradient, Normalized, Producer

aten = torch.ops.aten
_QUICK = 1.702

# name: (f(x), dy * f'(x))
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "gelu": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda dy, x: aten.gelu_backward(dy, x, approximate="tanh"),
    ),
    "qgelu": (lambda x: x * torch.sigmoid(_QUICK * x), lambda dy, x: aten.silu_backward(dy, _QUICK * x)),
    "relu": (torch.relu, lambda dy, x: aten.threshold_backward(dy, x, 0)),
    "srelu": (lambda x: x.relu().square(), lambda dy, x: aten.threshold_backward(2 * x * dy, x, 0)),
    "silu": (F.silu, aten.silu_backward),
    "sigmoid": (torch.sigmoid, lambda dy, x: aten.sigmoid_backward(dy, x.sigmoid())),
}


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _standardized(norm: Normalized) -> Tensor:
    if terms := norm.take_terms():
        torch.add(*terms, out=norm.x)
    x = _wide(norm.x)
    if not norm.rms:
        norm.mean = x.mean(1) if norm.mean is None else norm.mean
        x = x - norm.mean[:, None]
    if norm.rstd is None:
        norm.rstd = (x.square().mean(1) + norm.eps).rsqrt()
    return x * norm.rstd[:, None]


def _gain(norm: Normalized) -> Tensor:
    return _wide(norm.weight) + 1 if norm.zero_centered else _wide(norm.weight)


def _activated(source: Activated) -> Tensor:
    function, x, half = _FUNCTIONS[source.function][0], _wide(source.x), source.shape[1]
    y = function(x[:, :half]) * x[:, half:] if source.gated else function(x)
    return y if source.probs is None else y * source.probs[:, None]


def _activation_gradient(source: ActivationGradient) -> Tensor:
    (function, derivative), dy = _FUNCTIONS[source.function], _wide(source.dy)
    x = source.x.dequantize(dy.dtype) if isinstance(source.x, QuantizedMatrix) else _wide(source.x)
    a, b = x[:, : dy.shape[1]], x[:, dy.shape[1] :]
    if source.probs is not None:
        source.probs_sums = (dy * function(a) * b if source.gated else dy * function(a)).sum(1, keepdim=True)
    dx = torch.cat([derivative(dy * b, a), dy * function(a)], dim=1) if source.gated else derivative(dy, x)
    dx = (dx if source.probs is None else dx * source.probs[:, None]).to(source.dtype)
    if source.sums_columns and source.partial_sums is None:
        source.partial_sums = _wide(dx).sum(0, keepdim=True)
    return dx


def materialize(source: Producer) -> Tensor:
    if isinstance(source, Normalized):
        result = _standardized(source) * _gain(source)
        result = result if source.bias is None else result + source.bias
    elif isinstance(source, Activated):
        result = _activated(source)
    else:
        assert isinstance(source, ActivationGradient)
        result = _activation_gradient(source)
    return result.to(source.dtype).contiguous()


def add_up(parts: Tensor, dtype: torch.dtype) -> Tensor:
    return parts.sum(0).to(dtype)


def norm_backward(
    dy: Tensor, norm: Normalized, for_parameters: bool, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dy, unit = _wide(dy), _standardized(norm)
    assert norm.rstd is not None
    scaled = dy * _gain(norm)
    dx = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if not norm.rms:
        dx -= scaled.mean(1, keepdim=True)
    dx = (dx * norm.rstd[:, None]).to(norm.x.dtype)
    if residual is not None:
        dx += residual
    if not for_parameters:
        return dx, None, None
    return (
        dx,
        (dy * unit).sum(0).to(norm.weight.dtype),
        None if norm.bias is None else dy.sum(0).to(norm.bias.dtype),
    )
