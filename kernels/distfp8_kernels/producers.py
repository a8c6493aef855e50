"""Matrices that exist only as a rule. A cast of one computes it on the way, and writes FP8 directly.

Each is computed in fp32 and rounded to `dtype`, so casting it gives the bytes of casting `materialize` of it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distfp8_kernels.formats import BLOCK_1X32, HIGH_PRECISION_DTYPES
from distfp8_kernels.matrix import QuantizedMatrix

# "gelu" is the tanh form, "qgelu" x * sigmoid(1.702 x), and "srelu" the square of "relu".
FUNCTIONS = ("gelu", "qgelu", "relu", "srelu", "silu", "sigmoid")


def _check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in HIGH_PRECISION_DTYPES and dtype != torch.float64:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {dtype}")


def _check_place(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device:
        raise ValueError(
            f"{name} must be {tuple(shape)} on {device}, not {tuple(tensor.shape)} on {tensor.device}"
        )


def check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """A misfit raises, before a kernel reads past it."""
    _check_dtype(name, tensor.dtype)
    _check_place(name, tensor, shape, device)


def _check_function(function: str) -> None:
    if function not in FUNCTIONS:
        raise ValueError(f"the activation must be one of {FUNCTIONS}, not {function!r}")


@dataclass(eq=False)
class Producer:
    """Has those attributes of a 2-D tensor that need no values."""

    shape: torch.Size = field(init=False)
    dtype: torch.dtype = field(init=False)
    device: torch.device = field(init=False)
    # Whether it or any of its operands is float64.
    has_float64: bool = field(init=False)
    # Set once it is materialized. Later casts read that.
    value: Tensor | None = field(init=False, default=None)
    # Set it if the values will be needed too. A block cast then writes them on the way.
    keeps_value: bool = field(init=False, default=False)

    def _describe(self, rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size((rows, cols)), dtype, device
        self.has_float64 = dtype == torch.float64

    def _take(self, name: str, tensor: Tensor | None, *shape: int) -> None:
        if tensor is not None:
            check_operand(name, tensor, shape, self.device)
            self.has_float64 |= tensor.dtype == torch.float64

    def numel(self) -> int:
        return self.shape.numel()

    def new_empty(self, *size: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=self.device)


@dataclass(eq=False)
class Normalized(Producer):
    """LayerNorm of the rows of `x`, or with `rms` RMSNorm. With `zero_centered` the gain is 1 + `weight`.

    The first use sets the fp32 `rstd` and, unless `rms`, `mean`: one value a row. Give all or none.
    With two `terms` in its dtype, `x` is only a contiguous buffer, which that first use fills with their sum.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    eps: float
    rms: bool
    zero_centered: bool
    result_dtype: torch.dtype
    mean: Tensor | None = None
    rstd: Tensor | None = None
    terms: tuple[Tensor, ...] = ()

    def __post_init__(self) -> None:
        self._describe(self.x.shape[0], self.x.shape[1], self.result_dtype, self.x.device)
        rows, cols = self.shape
        self._take("a norm's input", self.x, rows, cols)
        self._take("a norm's weight", self.weight, cols)
        self._take("a norm's bias", self.bias, cols)
        self._take("a norm's mean", self.mean, rows)
        self._take("a norm's rstd", self.rstd, rows)
        _check_dtype("a norm's result", self.dtype)
        if not self.rms and (self.mean is None) != (self.rstd is None):
            raise ValueError("a LayerNorm takes both of mean and rstd, or neither")
        for term in self.terms:
            self._take("a term of a norm's input", term, rows, cols)
            if term.dtype != self.x.dtype or self.rstd is not None:
                raise ValueError("the terms of a norm's input must have its dtype, and no statistics yet")

    def take_terms(self) -> list[Tensor]:
        """For the one use that adds them up."""
        terms, self.terms = self.terms, ()
        return [term.contiguous() for term in terms]


@dataclass(eq=False)
class Activated(Producer):
    """function(x), or if `gated` function(a) * b for the left and the right half of `x`.

    Each row is multiplied by its entry of `probs`, the router's probability, before it is rounded.
    """

    x: Tensor
    function: str
    gated: bool
    probs: Tensor | None = None

    def __post_init__(self) -> None:
        self._describe(self.x.shape[0], self.x.shape[1] // (1 + self.gated), self.x.dtype, self.x.device)
        _check_function(self.function)
        if self.gated and self.x.shape[1] % 2:
            raise ValueError(f"a gated activation needs an even number of columns, not {self.x.shape[1]}")
        self._take("an activation's input", self.x, self.x.shape[0], self.x.shape[1])
        self._take("an activation's probabilities", self.probs, self.x.shape[0])


@dataclass(eq=False)
class ActivationGradient(Producer):
    """The gradient of an `Activated`'s `x`, in the dtype of `dy`. An FP8 `x` has 1x32 blocks in E8M0.

    With `sums_columns`, the first use sets `partial_sums`: fp32 rows that add up to the bias gradient.
    With `probs` it sets `probs_sums`: columns that add up to their gradient.
    """

    dy: Tensor
    x: Tensor | QuantizedMatrix
    function: str
    gated: bool
    sums_columns: bool = False
    partial_sums: Tensor | None = None
    probs: Tensor | None = None
    probs_sums: Tensor | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self._describe(self.dy.shape[0], self.dy.shape[1] * (1 + self.gated), self.dy.dtype, self.dy.device)
        _check_function(self.function)
        self._take("an activation's gradient", self.dy, self.dy.shape[0], self.dy.shape[1])
        self._take("an activation's probabilities", self.probs, self.dy.shape[0])
        if not isinstance(self.x, QuantizedMatrix):
            self._take("an activation's input", self.x, *self.shape)
        elif self.x.block == BLOCK_1X32 and self.x.is_mx():
            _check_place("an activation's input", self.x.data, self.shape, self.device)
        else:
            raise ValueError("an activation's FP8 input must have 1x32 blocks with E8M0 scales")


# What a cast takes.
Source = Tensor | Producer
