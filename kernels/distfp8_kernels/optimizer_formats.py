"""How AdamW's state is stored. Each format is a part of fp32's bits, so decoding is exact.

A *remainder* is the lower half of an fp32 master, as int16. The bf16 weight is the upper half, plus one if
the remainder is negative, which makes it the nearest bf16.

An *FP8 moment* has a byte for each element, with fp32's first three mantissa bits and an exponent that counts
from its block's. That is one more byte, for each `MOMENT_BLOCK` neighbours. The first moment has a sign and
four exponent bits. The second is never negative and has twice the range, so it has five. Code 0 is zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MOMENT_BLOCK = 32
FIRST_EXPONENT_BITS, SECOND_EXPONENT_BITS = 4, 5
# The mantissa bits of fp32 that a format drops.
BF16_DROPS, FP8_DROPS = 16, 20
# Rounding may add to this NaN without a carry into the sign, unlike to the one that a GPU makes.
NAN_BITS = 0x7FC00000
# Odd multipliers: of the step, two of the hash, and one for the random bits of each moment.
STEP_KEY, HASH, MOMENT_KEYS = 0x3C6EF35F, (0x21F0AAAD, 0x735A2D97), (0x2C1B3C6D, 0x297A2D39)


class Moment(NamedTuple):
    """fp32 or bf16 `values`, or bytes with the `exponents` of their blocks."""

    values: Tensor
    exponents: Tensor | None = None


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool


class Update(NamedTuple):
    """One parameter's step. A bf16 `weight` with no `remainder` is rounded stochastically."""

    weight: Tensor
    remainder: Tensor | None
    gradient: Tensor
    first: Moment
    second: Moment
    # One fp32: the steps that it has taken.
    step: Tensor
    settings: Settings
    # An fp16 parameter, whose master is `weight`, except where someone has written other values.
    half: Tensor | None = None


def blocks_of(size: int) -> int:
    return -(-size // MOMENT_BLOCK)


def _magnitudes(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7FFFFFFF).clamp_max_(NAN_BITS)


def _upper_half(x: Tensor, increment: Tensor | int) -> Tensor:
    bits = _magnitudes(x).add_(increment).bitwise_or_(x.view(torch.int32) & -0x80000000)
    return bits.bitwise_right_shift_(BF16_DROPS).to(torch.int16).view(torch.bfloat16)


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """The bf16 weight and the remainder of an fp32 tensor."""
    return _upper_half(master, 0x8000), master.view(torch.int32).to(torch.int16)


def join_master(weight: Tensor, remainder: Tensor) -> Tensor:
    bits = weight.float().view(torch.int32)
    # A weight that someone has set to zero would borrow from its sign, and become NaN.
    return torch.where(weight == 0, remainder.clamp_min(0), remainder).add(bits).view(torch.float32)


def round_to_bf16(x: Tensor, random: Tensor | int) -> Tensor:
    """Up with the probability that makes it unbiased, for `random` between 0 and 2**16."""
    return _upper_half(x, random)


def _in_blocks(flat: Tensor) -> Tensor:
    return torch.constant_pad_nd(flat, (0, -len(flat) % MOMENT_BLOCK)).view(-1, MOMENT_BLOCK)


def encode_moment(x: Tensor, random: Tensor | int, is_positive: Tensor | None) -> Moment:
    """Of a flat fp32 tensor. For a second moment, `is_positive` tells which elements must not become 0."""
    exponent_bits = FIRST_EXPONENT_BITS if is_positive is None else SECOND_EXPONENT_BITS
    rounded = _in_blocks(_magnitudes(x).add_(random << (FP8_DROPS - 16)).bitwise_right_shift_(FP8_DROPS))
    exponents = ((rounded.amax(1, True) >> 3) - (2**exponent_bits - 1)).clamp_min_(0)
    codes = rounded.sub_(exponents << 3).view(-1)[: len(x)].clamp_min_(0).to(torch.uint8)
    if is_positive is None:
        codes |= ((x < 0) & (codes > 0)).to(torch.uint8) << 7
    else:
        codes.clamp_min_(is_positive.to(torch.uint8))
    return Moment(codes, exponents.view(-1).to(torch.uint8))


def decode_moment(moment: Moment, is_first: bool) -> Tensor:
    """Flat, in fp32."""
    values = moment.values.reshape(-1)
    if moment.exponents is None:
        return values.float()
    codes = _in_blocks(values).int()
    sizes = codes & 0x7F if is_first else codes
    bits = (sizes + (moment.exponents.int()[:, None] << 3)).mul_(sizes.clamp_max(1)) << FP8_DROPS
    if is_first:
        bits |= codes >> 7 << 31
    return bits.view(-1)[: len(values)].view(torch.float32)
