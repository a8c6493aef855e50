"""The FP8 formats, the blocks that share a scale, and the rules that make one."""

from typing import NamedTuple

import torch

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
    2**-127, and stored in one byte. With `stochastic`, a cast rounds its columnwise copy stochastically.
    """

    margin: float = 0.0
    epsilon: float = 0.0
    power_of_two: bool = False
    e8m0: bool = False
    stochastic: bool = False


PLAIN_RULE, MX_RULE = ScaleRule(), ScaleRule(e8m0=True)
