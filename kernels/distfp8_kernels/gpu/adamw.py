"""AdamW in two launches for all parameters with the same formats: one counts the step, and one takes it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.optimizer_formats import (
    FIRST_KEY,
    SECOND_KEY,
    decode_moment,
    encode_moment,
    join_master,
    random_words,
    round_to_bf16,
)
from distfp8_kernels.gpu.runtime.dtypes import TRITON_DTYPES
from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch
from distfp8_kernels.gpu.tensor_table import address, find_row, pointer_at, upload
from distfp8_kernels.optimizer_formats import MOMENT_BLOCK, Settings, Update

# A row of the table. After the addresses come the bits of the settings, in fp64.
SIZE, WEIGHT, REMAINDER, HALF, GRADIENT, FIRST, FIRST_EXPONENTS, SECOND, SECOND_EXPONENTS, STEP = map(
    tl.constexpr, range(1, 11)
)
LR, BETA1, BETA2, EPS, DECAY, SIGN, WIDTH = map(tl.constexpr, range(11, 18))
# What `_count_kernel` works out for each row, in fp32.
FACTORS = tl.constexpr(16)
# Each thread has 8 neighbours. With 16, bytes and bf16 get different layouts, and meet in shared memory.
BLOCK, TILE_BLOCKS, WARPS = tl.constexpr(MOMENT_BLOCK), tl.constexpr(32), 4
TILE = tl.constexpr(BLOCK.value * TILE_BLOCKS.value)
# Several tiles pay for a program's search of the table.
CHUNK, ROWS = tl.constexpr(16 * TILE.value), tl.constexpr(128)


class Formats(NamedTuple):
    weight: Any
    gradient: Any
    moments: Any
    has_remainder: bool
    has_half: bool
    aligned: bool


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    result = tl.full(base.shape, 1.0, tl.float64)
    for _ in range(31):
        result = tl.where((exponent & 1) == 1, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result


@triton.jit
def _setting(row_ptr: tl.tensor, FIELD: tl.constexpr, inside: tl.tensor) -> tl.tensor:
    return tl.load(row_ptr + FIELD, mask=inside, other=0).to(tl.float64, bitcast=True)


@triton.jit(do_not_specialize=["count"])
def _count_kernel(
    table_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor,
    found_inf_ptr: tl.tensor,
    count: tl.tensor,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside, row_ptr = row < count, table_ptr + row * WIDTH
    if found_inf_ptr is not None:
        inside &= tl.load(found_inf_ptr) == 0
    step_ptr = tl.load(row_ptr + STEP, mask=inside, other=0).to(tl.pointer_type(tl.float32))
    step = tl.load(step_ptr, mask=inside, other=0.0) + 1
    tl.store(step_ptr, step, mask=inside)
    beta1, beta2 = _setting(row_ptr, BETA1, inside), _setting(row_ptr, BETA2, inside)
    unscale = _setting(row_ptr, SIGN, inside)
    if grad_scale_ptr is not None:
        unscale /= tl.load(grad_scale_ptr).to(tl.float64)
    factors = (
        step,
        unscale,
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        1 / tl.sqrt(1 - _power(beta2, step.to(tl.int32))),
        _setting(row_ptr, EPS, inside),
        _setting(row_ptr, DECAY, inside),
        _setting(row_ptr, LR, inside) / (1 - _power(beta1, step.to(tl.int32))),
    )
    for place in tl.static_range(len(factors)):
        tl.store(factors_ptr + row * FACTORS + place, factors[place].to(tl.float32), mask=inside)


@triton.jit
def _load(pointer: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`size` is None in a whole tile. A mask that ends anywhere would make each access one element wide."""
    if size is None:
        return tl.load(pointer + index)
    else:
        return tl.load(pointer + index, mask=index < size, other=0)


@triton.jit
def _store(pointer: tl.tensor, index: tl.tensor, size: tl.tensor, values: tl.tensor) -> None:
    if size is None:
        tl.store(pointer + index, values)
    else:
        tl.store(pointer + index, values, mask=index < size)


@triton.jit
def _load_moment(moment: tl.tuple, places: tl.tuple, IS_FIRST: tl.constexpr) -> tl.tensor:
    index, size, block, blocks = places
    values = _load(moment[0], index, size)
    if values.dtype == tl.uint8:
        return decode_moment(values, _load(moment[1], block, blocks)[:, None], IS_FIRST)
    else:
        return values.to(tl.float32)


@triton.jit
def _store_moment(
    moment: tl.tuple,
    places: tl.tuple,
    x: tl.tensor,
    words: tl.tensor,
    is_positive: tl.tensor,
    IS_FIRST: tl.constexpr,
) -> None:
    index, size, block, blocks = places
    random = ((words * (FIRST_KEY if IS_FIRST else SECOND_KEY)) >> 16).to(tl.int32)
    if moment[0].dtype.element_ty == tl.uint8:
        codes, exponents = encode_moment(x, random, is_positive, IS_FIRST)
        _store(moment[0], index, size, codes)
        _store(moment[1], block, blocks, exponents)
    elif moment[0].dtype.element_ty == tl.bfloat16:
        _store(moment[0], index, size, round_to_bf16(x, random))
    else:
        _store(moment[0], index, size, x)


@triton.jit
def _update_tile(
    row_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    FORMATS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """The elements from `start` on, of which `size` are left."""
    ALIGNED: tl.constexpr = FORMATS.aligned
    block = tl.arange(0, BLOCKS)
    index = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    places = index, size, block, blocks
    first_at = (
        pointer_at(row_ptr + FIRST, FORMATS.moments, ALIGNED) + start,
        pointer_at(row_ptr + FIRST_EXPONENTS, tl.uint8, False) + start // BLOCK,
    )
    second_at = (
        pointer_at(row_ptr + SECOND, FORMATS.moments, ALIGNED) + start,
        pointer_at(row_ptr + SECOND_EXPONENTS, tl.uint8, False) + start // BLOCK,
    )
    weight_ptr = pointer_at(row_ptr + WEIGHT, FORMATS.weight, ALIGNED) + start
    remainder_ptr = pointer_at(row_ptr + REMAINDER, tl.int16, ALIGNED) + start
    half_ptr = pointer_at(row_ptr + HALF, tl.float16, ALIGNED) + start
    gradient_ptr = pointer_at(row_ptr + GRADIENT, FORMATS.gradient, ALIGNED) + start

    gradient = _load(gradient_ptr, index, size).to(tl.float32) * tl.load(factors_ptr + 1)
    first, second = _load_moment(first_at, places, True), _load_moment(second_at, places, False)
    master = _load(weight_ptr, index, size).to(tl.float32)
    if FORMATS.has_remainder:
        master = join_master(master, _load(remainder_ptr, index, size))
    if FORMATS.has_half:
        half = _load(half_ptr, index, size)
        master = tl.where(master.to(tl.float16) == half, master, half.to(tl.float32))
    first = first * tl.load(factors_ptr + 2) + gradient * tl.load(factors_ptr + 3)
    second = second * tl.load(factors_ptr + 4) + gradient * tl.load(factors_ptr + 5) * gradient
    divisor = tl.sqrt_rn(second) * tl.load(factors_ptr + 6) + tl.load(factors_ptr + 7)
    master = master * tl.load(factors_ptr + 8) - tl.div_rn(first * tl.load(factors_ptr + 9), divisor)

    words = random_words(start.to(tl.int32) + index, tl.load(factors_ptr).to(tl.int32))
    _store_moment(first_at, places, first, words, None, True)
    _store_moment(second_at, places, second, words, (second != 0) | (first != 0), False)
    if FORMATS.has_half:
        _store(half_ptr, index, size, master.to(tl.float16))
    if FORMATS.has_remainder:
        _store(remainder_ptr, index, size, master.to(tl.int32, bitcast=True).to(tl.int16))
        _store(weight_ptr, index, size, round_to_bf16(master, 0x8000))
    elif tl.bfloat16 == FORMATS.weight:
        _store(weight_ptr, index, size, round_to_bf16(master, (words >> 16).to(tl.int32)))
    else:
        _store(weight_ptr, index, size, master)


@triton.jit(do_not_specialize=["count"])
def _adamw_kernel(
    table_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    found_inf_ptr: tl.tensor,
    count: tl.tensor,
    FORMATS: tl.constexpr,
) -> None:
    row, chunk = find_row(table_ptr, count, WIDTH)
    row_ptr, factors_ptr = table_ptr + row * WIDTH, factors_ptr + row * FACTORS
    start = chunk.to(tl.int64) * CHUNK
    end = tl.minimum(tl.load(row_ptr + SIZE), start + CHUNK)
    if found_inf_ptr is not None:
        end = tl.where(tl.load(found_inf_ptr) == 0, end, start)
    while start + TILE <= end:
        _update_tile(row_ptr, factors_ptr, tl.multiple_of(start, TILE), None, None, FORMATS, TILE_BLOCKS)
        start += TILE
    # Smaller, because single elements take more registers.
    while start < end:
        size = (end - start).to(tl.int32)
        _update_tile(row_ptr, factors_ptr, start, size, tl.cdiv(size, BLOCK), FORMATS, TILE_BLOCKS // 4)
        start += TILE // 4


def _bits(settings: Settings) -> list[int]:
    lr, beta1, beta2, eps, weight_decay, maximize = settings
    values = lr, beta1, beta2, eps, 1 - lr * weight_decay, -1.0 if maximize else 1.0
    return np.array(values, np.float64).view(np.int64).tolist()


def step(updates: Sequence[Update], grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
    tables: dict[tuple[Any, ...], list[list[int]]] = {}
    bits = {settings: _bits(settings) for settings in {update.settings for update in updates}}
    for weight, remainder, gradient, first, second, count, settings, half in updates:
        row = [weight.numel(), *map(address, (weight, remainder, half, gradient, *first, *second))]
        dtypes = weight.dtype, gradient.dtype, first.values.dtype
        kind = *dtypes, remainder is not None, half is not None, not math.gcd(*row[1:]) % 16
        tables.setdefault(kind, []).append([*row, count.data_ptr(), *bits[settings]])
    for kind, rows in tables.items():
        programs = [ceil_div(row[0], CHUNK.value) for row in rows]
        table = upload(rows, programs, updates[0].weight.device)
        factors = table.new_empty((len(rows), FACTORS.value), dtype=torch.float32)
        arguments = table, factors, grad_scale, found_inf, len(rows)
        launch(_count_kernel, ceil_div(len(rows), ROWS.value), arguments, constants(enable_fp_fusion=False))
        dtypes = tuple(TRITON_DTYPES.get(dtype, tl.uint8) for dtype in kind[:3])
        fixed = constants(FORMATS=Formats(*dtypes, *kind[3:]), num_warps=WARPS, enable_fp_fusion=False)  # type: ignore[call-arg]
        launch(_adamw_kernel, max(sum(programs), 1), (table, factors, found_inf, len(rows)), fixed)
