"""The FP8 formats, and the scaled matrix that casts make and GEMMs take."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
FP32_MAX = torch.finfo(torch.float32).max
HIGH_PRECISION_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# `amax` leaves this many partial maxima and the cast finishes the reduction. Unlike an atomic
# maximum, that needs no launch to zero the result first.
AMAX_PARTS = 512


def aligned(length: int) -> int:
    """Rounds up to the multiple of 16 that FP8 tensor cores need."""
    return (length + 15) // 16 * 16


class Block(NamedTuple):
    """The elements that share one scale. None stands for a whole axis."""

    rows: int | None = None
    cols: int | None = None

    def transposed(self) -> "Block":
        return Block(self.cols, self.rows)


PER_TENSOR = Block()


class ScaleRule(NamedTuple):
    """scale = fp8_max / max(amax, epsilon) / 2**margin, optionally rounded down to a power of two."""

    margin: float = 0.0
    epsilon: float = 0.0
    power_of_two: bool = False


PLAIN_RULE = ScaleRule()


class Fp8Matrix(NamedTuple):
    """A GEMM operand: FP8 `data` with the contraction axis last, and one `scale_inv` for each block.

    A transposed copy has its last axis filled up with zeros to `aligned` length.
    """

    data: Tensor
    scale_inv: Tensor
    block: Block = PER_TENSOR

    def element_scale_inv(self) -> Tensor:
        """`scale_inv` in a shape that broadcasts against `data`."""
        scale_inv = self.scale_inv
        for axis, extent in enumerate(self.block):
            if extent is not None:
                scale_inv = scale_inv.repeat_interleave(extent, axis).narrow(axis, 0, self.data.shape[axis])
        return scale_inv

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.data.float() * self.element_scale_inv()).to(dtype)

    def untransposed(self, rows: int) -> "Fp8Matrix":
        """A view of this transposed copy the original way round, without its padding."""
        return Fp8Matrix(self.data[:, :rows].t(), self.scale_inv.t(), self.block.transposed())
