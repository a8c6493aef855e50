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

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        """How many blocks cover a matrix. The last along each axis may be cut short."""
        return (
            1 if self.rows is None else -(-rows // self.rows),
            1 if self.cols is None else -(-cols // self.cols),
        )


PER_TENSOR, PER_ROW = Block(), Block(1, None)
BLOCK_1X128, BLOCK_128X128, BLOCK_1X32, BLOCK_32X32 = (
    Block(1, 128),
    Block(128, 128),
    Block(1, 32),
    Block(32, 32),
)


class ScaleRule(NamedTuple):
    """scale = fp8_max / max(amax, epsilon) / 2**margin, optionally rounded down to a power of two.

    With `e8m0` it is MXFP8's rule instead: scale_inv = 2**ceil(log2(amax * (1 / fp8_max))), at least
    2**-127, and stored in one byte.
    """

    margin: float = 0.0
    epsilon: float = 0.0
    power_of_two: bool = False
    e8m0: bool = False


PLAIN_RULE, MX_RULE = ScaleRule(), ScaleRule(e8m0=True)


class Fp8Matrix(NamedTuple):
    """A GEMM operand: FP8 `data` with the contraction axis last, and one `scale_inv` for each block.

    A transposed copy has its last axis filled up with zeros to `aligned` length. `scale_inv` is fp32 or
    E8M0, and has one element or the shape of the grid of blocks, with any strides.
    """

    data: Tensor
    scale_inv: Tensor
    block: Block = PER_TENSOR

    def is_mx(self) -> bool:
        return self.block.cols == 32 and self.scale_inv.dtype == torch.float8_e8m0fnu

    def element_scale_inv(self) -> Tensor:
        """`scale_inv` in a shape that broadcasts against `data`."""
        scale_inv = self.scale_inv.float()
        for axis, extent in enumerate(self.block):
            if extent is not None and extent > 1:
                scale_inv = scale_inv.repeat_interleave(extent, axis).narrow(axis, 0, self.data.shape[axis])
        return scale_inv

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.data.float() * self.element_scale_inv()).to(dtype)

    def untransposed(self, rows: int) -> "Fp8Matrix":
        """A view of this transposed copy the original way round, without its padding."""
        return Fp8Matrix(self.data[:, :rows].t(), self.scale_inv.t(), self.block.transposed())
