"""Matrices that exist only as a rule. A cast of one computes it on the way, and writes FP8 directly.

Each is computed in fp32 and rounded to `dtype`, so casting it gives the bytes of casting `materialize` of it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distfp8_kernels.formats import Fp8Matrix

# "gelu" is the tanh form, "qgelu" x * sigmoid(1.702 x), and "srelu" the square of "relu".
FUNCTIONS = ("gelu", "qgelu", "relu", "srelu", "silu", "sigmoid")


@dataclass(eq=False)
class Producer:
    """Has those attributes of a 2-D tensor that need no values."""

    shape: torch.Size = field(init=False)
    dtype: torch.dtype = field(init=False)
    device: torch.device = field(init=False)
    # Set once it is materialized. Later casts read that.
    value: Tensor | None = field(init=False, default=None)

    def _describe(self, rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size((rows, cols)), dtype, device

    def numel(self) -> int:
        return self.shape.numel()

    def new_empty(self, size: Any, *, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)


@dataclass(eq=False)
class Normalized(Producer):
    """LayerNorm of the rows of `x`, or with `rms` RMSNorm. With `zero_centered` the gain is 1 + `weight`.

    The first use sets the fp32 `rstd` and, unless `rms`, `mean`: one value a row. If given, they are used.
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

    def __post_init__(self) -> None:
        self._describe(len(self.x), self.x.shape[1], self.result_dtype, self.x.device)


@dataclass(eq=False)
class Activated(Producer):
    """function(x), or if `gated` function(a) * b for the left and the right half of `x`."""

    x: Tensor
    function: str
    gated: bool

    def __post_init__(self) -> None:
        self._describe(len(self.x), self.x.shape[1] // (1 + self.gated), self.x.dtype, self.x.device)


@dataclass(eq=False)
class ActivationGradient(Producer):
    """The gradient of an `Activated`'s `x`, in the dtype of `dy`. An FP8 `x` has 1x32 blocks in E8M0.

    With `sums_columns`, the first use sets `partial_sums`: fp32 rows that add up to the bias gradient.
    """

    dy: Tensor
    x: Tensor | Fp8Matrix
    function: str
    gated: bool
    sums_columns: bool = False
    partial_sums: Tensor | None = None

    def __post_init__(self) -> None:
        self._describe(len(self.dy), self.dy.shape[1] * (1 + self.gated), self.dy.dtype, self.dy.device)


# What a cast takes.
Source = Tensor | Producer
