"""Device functions for the formats of `optimizer_formats.py`. A tile has a row for each block of a moment."""

import triton
import triton.language as tl

from distfp8_kernels import optimizer_formats as formats

NAN_BITS, FP8_DROPS = tl.constexpr(formats.NAN_BITS), tl.constexpr(formats.FP8_DROPS)
STEP_KEY = tl.constexpr(formats.STEP_KEY)
HASH_A, HASH_B = map(tl.constexpr, formats.HASH)
FIRST_KEY, SECOND_KEY = map(tl.constexpr, formats.MOMENT_KEYS)
FIRST_TOP = tl.constexpr(2**formats.FIRST_EXPONENT_BITS - 1)
SECOND_TOP = tl.constexpr(2**formats.SECOND_EXPONENT_BITS - 1)


@triton.jit
def random_words(index: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Philox would take more instructions than the memory leaves time for."""
    words = index.to(tl.uint32) + step.to(tl.uint32) * STEP_KEY
    words = (words ^ (words >> 16)) * HASH_A
    return (words ^ (words >> 15)) * HASH_B


@triton.jit
def _magnitudes(x: tl.tensor) -> tl.tensor:
    return tl.minimum(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, NAN_BITS)


@triton.jit
def round_to_bf16(x: tl.tensor, increment: tl.tensor) -> tl.tensor:
    bits = (_magnitudes(x) + increment) | (x.to(tl.int32, bitcast=True) & -0x80000000)
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def join_master(weight: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    rest = tl.where(weight == 0, tl.maximum(remainder.to(tl.int32), 0), remainder.to(tl.int32))
    return (weight.to(tl.int32, bitcast=True) + rest).to(tl.float32, bitcast=True)


@triton.jit
def decode_moment(codes: tl.tensor, exponents: tl.tensor, IS_FIRST: tl.constexpr) -> tl.tensor:
    codes = codes.to(tl.int32)
    sizes = codes & (0x7F if IS_FIRST else 0xFF)
    bits = tl.where(sizes > 0, (sizes + (exponents.to(tl.int32) << 3)) << FP8_DROPS, 0)
    if IS_FIRST:
        bits |= codes >> 7 << 31
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def encode_moment(
    x: tl.tensor, random: tl.tensor, is_positive: tl.tensor, IS_FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rounded = (_magnitudes(x) + (random << (FP8_DROPS - 16))) >> FP8_DROPS
    largest = tl.max(rounded, axis=1) >> 3
    exponents = tl.maximum(largest - (FIRST_TOP if IS_FIRST else SECOND_TOP), 0)
    codes = rounded - (exponents << 3)[:, None]
    if IS_FIRST:
        codes = tl.where(codes > 0, codes | tl.where(x < 0, 0x80, 0), 0)
    else:
        codes = tl.maximum(codes, is_positive.to(tl.int32))
    return codes.to(tl.uint8), exponents.to(tl.uint8)
