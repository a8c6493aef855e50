"""Rotary positions in one launch. A program moves one group of heads for a few tokens."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.packing import Packing

# Elements in a tile of whole heads: a thread has 8 of each half, and finds their sines once for all heads.
TILE, WARPS = 2048, 4
PI = tl.constexpr(math.pi)
# Taylor's series, highest power first. Up to a quarter turn, what they leave out is below 1e-8.
SINE = tl.constexpr(tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(7))))
COSINE = tl.constexpr(tuple((-1) ** n / math.factorial(2 * n) for n in reversed(range(7))))


class Turn(NamedTuple):
    """A head's channels: two halves that turn, and the rest. Widths are powers of two."""

    half: int
    half_width: int
    rest: int
    rest_width: int


@triton.jit
def _cos_sin(angles_ptr: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """libdevice's would each bring a branch and a stack frame for large angles."""
    half_turns = tl.load(angles_ptr, mask=inside, other=0.0).to(tl.float64) * tl.full((), 1 / PI, tl.float64)
    whole = tl.floor(half_turns + 0.5)
    x = (half_turns - whole).to(tl.float32) * PI
    sign = tl.where((whole.to(tl.int64) & 1) == 0, 1.0, -1.0)
    cos, sin = tl.zeros_like(x), tl.zeros_like(x)
    for term in tl.static_range(7):
        cos, sin = tl.fma(cos, x * x, COSINE[term]), tl.fma(sin, x * x, SINE[term])
    return cos * sign, sin * x * sign


@triton.jit
def _factors(
    angles_ptr: tl.tensor, position: tl.tensor, present: tl.tensor, TURN: tl.constexpr, BACK: tl.constexpr
) -> tl.tuple:
    """The left half's weights for itself and for the right half, then the right half's."""
    if TURN.half == 0:
        return 1.0, 0.0, 1.0, 0.0
    else:
        channel = tl.arange(0, TURN.half_width)[None, :]
        left_ptr, inside = angles_ptr + position * (2 * TURN.half) + channel, present & (channel < TURN.half)
        left_cos, left_sin = _cos_sin(left_ptr, inside)
        right_cos, right_sin = _cos_sin(left_ptr + TURN.half, inside)
        if BACK:
            return left_cos, right_sin, right_cos, -left_sin
        else:
            return left_cos, -left_sin, right_cos, right_sin


@triton.jit
def _move(
    packed_ptr: tl.tensor,
    head_ptr: tl.tensor,
    present: tl.tensor,
    factors: tl.tuple,
    TURN: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    if BACK:
        from_ptr, to_ptr = head_ptr, packed_ptr
    else:
        from_ptr, to_ptr = packed_ptr, head_ptr
    if TURN.half > 0:
        channel = tl.arange(0, TURN.half_width)[None, :]
        inside = present & (channel < TURN.half)
        left = tl.load(from_ptr + channel, mask=inside).to(tl.float32)
        right = tl.load(from_ptr + TURN.half + channel, mask=inside).to(tl.float32)
        tl.store(to_ptr + channel, tl.fma(right, factors[1], left * factors[0]), mask=inside)
        tl.store(to_ptr + TURN.half + channel, tl.fma(left, factors[3], right * factors[2]), mask=inside)
    if TURN.rest > 0:
        still = 2 * TURN.half + tl.arange(0, TURN.rest_width)[None, :]
        kept = present & (still < 2 * TURN.half + TURN.rest)
        tl.store(to_ptr + still, tl.load(from_ptr + still, mask=kept), mask=kept)


@triton.jit
def _head(part: tl.tuple, outer: tl.tensor, inner: tl.tensor, head: tl.tensor) -> tl.tensor:
    return part[0] + outer * part[1] + inner * part[2] + head * part[3]


@triton.jit(do_not_specialize=["tokens", "inner_size"])
def _rotary_kernel(
    packed_ptr: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    query_angles_ptr: tl.tensor,
    key_angles_ptr: tl.tensor,
    tokens: tl.tensor,
    inner_size: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BATCH_FIRST: tl.constexpr,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    SAME_ANGLES: tl.constexpr,
    TOKENS: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """`queries`, `keys` and `values` are each a pointer and its first three strides."""
    group = (tl.program_id(0) % GROUPS).to(tl.int64)
    token = (tl.program_id(0) // GROUPS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    present, outer, inner = token < tokens, token // inner_size, token % inner_size
    position = inner if BATCH_FIRST else outer
    CHANNELS: tl.constexpr = VALUE.rest
    row_ptr = packed_ptr + token * (GROUPS * (PER_GROUP + 2) * CHANNELS)
    if INTERLEAVED:
        first = group * (PER_GROUP + 2)
        key, value = first + PER_GROUP, first + PER_GROUP + 1
    else:
        first, key, value = group * PER_GROUP, GROUPS * PER_GROUP + group, GROUPS * (PER_GROUP + 1) + group

    factors = _factors(query_angles_ptr, position, present, QUERY, BACK)
    for query in range(PER_GROUP):
        head_ptr = _head(queries, outer, inner, group * PER_GROUP + query)
        _move(row_ptr + (first + query) * CHANNELS, head_ptr, present, factors, QUERY, BACK)
    key_factors = factors if SAME_ANGLES else _factors(key_angles_ptr, position, present, KEY, BACK)
    _move(row_ptr + key * CHANNELS, _head(keys, outer, inner, group), present, key_factors, KEY, BACK)
    _move(row_ptr + value * CHANNELS, _head(values, outer, inner, group), present, factors, VALUE, BACK)


@functools.cache
def _turn(turning: int, channels: int) -> Turn:
    half, rest = turning // 2, channels - turning
    return Turn(half, triton.next_power_of_2(half), rest, triton.next_power_of_2(rest))


def _run(
    packed: Tensor,
    parts: Sequence[Tensor],
    packing: Packing,
    query_angles: Tensor | None,
    key_angles: Tensor | None,
    back: bool,
) -> None:
    if packed.dtype == torch.float64:
        raise TypeError("On a GPU, attention heads take float32, bfloat16 or float16, not float64")
    tokens, groups, channels = packed.shape[0] * packed.shape[1], parts[1].shape[2], packing.channels
    if not tokens:
        return
    whole, same = _turn(0, channels), query_angles is key_angles
    height = max(TILE // whole.rest_width, 1)
    launch(
        _rotary_kernel,
        ceil_div(tokens, height) * groups,
        (
            packed,
            *[(part, *part.stride()[:3]) for part in parts],
            None if query_angles is None else query_angles.contiguous(),
            None if key_angles is None or same else key_angles.contiguous(),
            tokens,
            packed.shape[1],
        ),
        constants(
            GROUPS=groups,
            PER_GROUP=packing.queries_per_group,
            INTERLEAVED=packing.interleaved,
            BATCH_FIRST=packing.batch_first,
            QUERY=whole if query_angles is None else _turn(query_angles.shape[3], channels),
            KEY=whole if key_angles is None else _turn(key_angles.shape[3], channels),
            VALUE=whole,
            SAME_ANGLES=same,
            TOKENS=height,
            BACK=back,
            num_warps=WARPS,
        ),
    )


def unpack(
    packed: Tensor, packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> list[Tensor]:
    outer, inner, features = packed.shape
    parts = [packed.new_empty(outer, inner, heads, packing.channels) for heads in packing.heads(features)]
    _run(packed.contiguous(), parts, packing, query_angles, key_angles, back=False)
    return parts


def pack_gradients(
    gradients: Sequence[Tensor], packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> Tensor:
    parts = [part if part.stride(3) == 1 else part.contiguous() for part in gradients]
    outer, inner, groups, channels = parts[1].shape
    packed = parts[0].new_empty((outer, inner, groups * (packing.queries_per_group + 2) * channels))
    _run(packed, parts, packing, query_angles, key_angles, back=True)
    return packed
