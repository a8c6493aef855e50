"""Device functions that round a tile as `reference/stochastic_rounding.py` does."""

import triton
import triton.language as tl

from distfp8_kernels.gpu.casts.conversion import EXPONENT_BITS, ONE_BITS
from distfp8_kernels.gpu.tiles import COMPILED, finite_or_nan
from distfp8_kernels.reference import stochastic_rounding as reference

ROW_FACTOR, COLUMN_FACTOR = tl.constexpr(reference.ROW_FACTOR), tl.constexpr(reference.COLUMN_FACTOR)
FIRST_MIX, SECOND_MIX = tl.constexpr(reference.FIRST_MIX), tl.constexpr(reference.SECOND_MIX)


@triton.jit
def _floor(x: tl.tensor) -> tl.tensor:
    if COMPILED:
        # tl.floor would flush subnormals.
        return tl.inline_asm_elementwise("cvt.rmi.f32.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.floor(x)


@triton.jit
def _uniform(bits: tl.tensor, top: tl.tensor, left: tl.tensor) -> tl.tensor:
    row = tl.cast(top, tl.int32) + tl.arange(0, bits.shape[0])
    col = tl.cast(left, tl.int32) + tl.arange(0, bits.shape[1])
    word = bits + (row * ROW_FACTOR)[:, None] + (col * COLUMN_FACTOR)[None, :]
    word = (word ^ (word >> 16 & 0xFFFF)) * FIRST_MIX
    word = (word ^ (word >> 13 & 0x7FFFF)) * SECOND_MIX
    return (word >> 8 & 0xFFFFFF).to(tl.float32) * 2.0**-24


@triton.jit
def to_fp8_stochastically(
    x: tl.tensor, scale: tl.tensor, top: tl.tensor, left: tl.tensor, CAST: tl.constexpr
) -> tl.tensor:
    """Of the tile at (`top`, `left`)."""
    IS_E4M3: tl.constexpr = CAST.fp8_max == 448.0
    SMALLEST_NORMAL: tl.constexpr = (127 - (6 if IS_E4M3 else 14)) << 23
    MANTISSA: tl.constexpr = (3 if IS_E4M3 else 2) << 23
    scaled = finite_or_nan(x) * scale
    bits = scaled.to(tl.int32, bitcast=True)
    # The bits of the distance between the two neighbours, which is a power of two.
    spacing = tl.maximum(bits & EXPONENT_BITS, SMALLEST_NORMAL) - MANTISSA
    steps = scaled * (-spacing + 2 * ONE_BITS).to(tl.float32, bitcast=True)
    below = _floor(steps)
    chosen = below + tl.where(_uniform(bits, top, left) < steps - below, 1.0, 0.0)
    # The conversion saturates by itself, and has nothing left to round.
    return (chosen * spacing.to(tl.float32, bitcast=True)).to(CAST.dtype)
