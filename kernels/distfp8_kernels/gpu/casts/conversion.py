"""Device functions from an amax to a scale, and from fp32 to FP8."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from distfp8_kernels.devices import Platform
from distfp8_kernels.formats import FP8_MAX, ScaleRule
from distfp8_kernels.gpu.runtime.dtypes import TRITON_DTYPES
from distfp8_kernels.gpu.tiles import FP32_MAX, finite_or_nan

ONE_BITS, EXPONENT_BITS = tl.constexpr(0x3F800000), tl.constexpr(0x7F800000)


class Conversion(NamedTuple):
    """What the compiler knows of a cast. Making a scale takes only the first four."""

    fp8_max: float
    headroom: float
    epsilon: float
    power_of_two: bool
    dtype: Any = None
    via_fp16: bool = False
    # Whether the columnwise copy is rounded stochastically.
    stochastic: bool = False


def conversion(dtype: torch.dtype, rule: ScaleRule, platform: Platform) -> Conversion:
    # Before sm_90, Triton may convert fp32 to FP8 through fp16, which rounds twice.
    via_fp16 = bool(platform.capability) and platform.capability < (9, 0)
    scaling = FP8_MAX[dtype], 2.0**rule.margin, rule.epsilon, rule.power_of_two
    return Conversion(*scaling, TRITON_DTYPES[dtype], via_fp16, rule.stochastic)


@triton.jit
def scale_from_amax(amax: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    amax = tl.maximum(amax, tl.full((), CAST.epsilon, tl.float32))
    if CAST.power_of_two and CAST.headroom == 1.0:
        # The difference of two floats' bits has the exponent of their quotient, at far less than a division.
        limit = tl.full((), CAST.fp8_max, tl.float32).to(tl.int32, bitcast=True)
        bits = tl.minimum(limit - amax.to(tl.int32, bitcast=True), ONE_BITS) + ONE_BITS
        scale = (bits & EXPONENT_BITS).to(tl.float32, bitcast=True)
    else:
        # `/` is approximate on a GPU.
        scale = tl.div_rn(tl.full((), CAST.fp8_max, tl.float32), amax)
        if CAST.headroom != 1.0:
            scale = tl.div_rn(scale, tl.full((), CAST.headroom, tl.float32))
        scale = tl.minimum(scale, FP32_MAX)
        if CAST.power_of_two:
            scale = (scale.to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True)
    return tl.where(amax > 0, scale, 1.0)


@triton.jit
def inverse(scale: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    """Of a result of `scale_from_amax`."""
    if CAST.power_of_two and CAST.headroom == 1.0:
        # 2**-127 is the subnormal with only the first mantissa bit set.
        bits = tl.maximum(-scale.to(tl.int32, bitcast=True) + 2 * ONE_BITS, 0x400000)
        return bits.to(tl.float32, bitcast=True)
    else:
        return tl.div_rn(tl.full((), 1.0, tl.float32), scale)


@triton.jit
def e8m0_scales(amax: tl.tensor, CAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale, and its inverse as a byte."""
    bits = (amax * tl.full((), 1.0 / CAST.fp8_max, tl.float32)).to(tl.int32, bitcast=True)
    # Any mantissa bit rounds up. 2**-127 itself is the subnormal with only the first one set.
    exponent = tl.where(bits > 0x400000, (bits + 0x7FFFFF) >> 23, 0)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), exponent.to(tl.uint8)


@triton.jit
def to_fp8(x: tl.tensor, scale: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    # The conversion saturates by itself.
    scaled = finite_or_nan(x) * scale
    if CAST.via_fp16:
        # Rounding to odd at 6 mantissa bits makes the step through fp16 exact and keeps the final rounding.
        bits = scaled.to(tl.int32, bitcast=True)
        bits = (bits & -0x20000) | tl.where((bits & 0x1FFFF) != 0, 0x20000, 0)
        scaled = bits.to(tl.float32, bitcast=True)
    return scaled.to(CAST.dtype)
