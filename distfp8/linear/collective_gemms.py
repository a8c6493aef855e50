"""A GEMM together with the all-gather before it, or with the sum over the ranks after it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from distfp8.linear import operands
from distfp8.linear.call import Call
from distfp8.linear.state import LinearState
from distfp8.parallel import collectives, overlap
from distfp8.quantization.plan import Cast, Gemm
from distfp8.scaling.caster import Operand
from distfp8_kernels import QuantizedMatrix
from distfp8_kernels.partial_exchange import pack_partial, packed_width, sum_partials

_NOT_PIPELINED = "a layer is not pipelined, because a rank's tokens end inside a block that shares a scale"


def _values(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.data


def _regrouped(operand: Operand, outer: int, inner: int) -> Operand:
    if outer == 1 or inner == 1:
        return operand
    if isinstance(operand, Tensor):
        return collectives.regrouped(operand, outer, inner)
    data, scale_inv, block = operand.data, operand.scale_inv, operand.block
    if block.rows is not None:
        scale_inv = collectives.regrouped(scale_inv, outer, inner)
    return QuantizedMatrix(collectives.regrouped(data, outer, inner), scale_inv, block)


def _chunks(operand: Operand, count: int) -> list[Operand]:
    if isinstance(operand, Tensor):
        return list(operand.chunk(count))
    data, scale_inv, block = operand.data, operand.scale_inv, operand.block
    scales = [scale_inv] * count if block.rows is None else scale_inv.chunk(count)
    return [QuantizedMatrix(*pair, block) for pair in zip(data.chunk(count), scales, strict=True)]


def gather_and_multiply(
    state: LinearState,
    call: Call,
    gemm: Gemm,
    shard: Operand,
    right: Operand,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    other: Operand | None = None,
) -> tuple[Tensor, Callable[[], Operand]]:
    """The product for all ranks' tokens, and a function that returns the gathered shard.

    If an `other` shard is given, it is gathered behind the GEMM, and the function returns that one.
    """
    layout, pipelined = state.identity.layout, state.communication.pipelined and _values(shard).numel() > 0
    if pipelined and isinstance(gemm.left, Cast) and isinstance(shard, Tensor):
        state.identity.notify(_NOT_PIPELINED)
        pipelined = False
    first = None if pipelined else operands.start_gather(shard, layout, call.runs)()
    later = None if other is None else operands.start_gather(other, layout, call.runs, async_op=True)
    if first is None:
        product, gathered = _pipelined_gather(state, call, gemm, shard, right, dtype, bias)
        return product, later or gathered
    left = operands.from_gathered(first, gemm.left, columnwise=False)
    return operands.multiply(gemm, left, right, call.dtype, dtype, bias), later or (lambda: first)


def _pipelined_gather(
    state: LinearState,
    call: Call,
    gemm: Gemm,
    shard: Operand,
    right: Operand,
    dtype: torch.dtype,
    bias: Tensor | None,
) -> tuple[Tensor, Callable[[], Operand]]:
    group = state.identity.layout.group
    assert group is not None
    size, data = group.size(), _values(shard)
    product = data.new_empty((size * len(data), len(_values(right))), dtype=dtype)
    outs, scales = product.chunk(size), None
    if isinstance(shard, QuantizedMatrix) and shard.block.rows is not None:
        scales = collectives.all_gather(shard.scale_inv, group).wait()

    def like_shard(values: Tensor, scale_inv: Tensor | None) -> Operand:
        if isinstance(shard, Tensor):
            return values
        return QuantizedMatrix(values, shard.scale_inv if scale_inv is None else scale_inv, shard.block)

    def consume(values: Tensor, rank: int) -> None:
        left = like_shard(values, None if scales is None else scales.chunk(size)[rank])
        operands.multiply(gemm, left, right, call.dtype, dtype, bias, outs[rank])

    whole = overlap.gather_and_consume(data, consume, group, state.communication.symmetric_memory)
    in_order = product if call.runs == 1 else collectives.regrouped(product, size, call.runs)
    return in_order, functools.partial(_regrouped, like_shard(whole, scales), size, call.runs)


def multiply_and_sum(
    state: LinearState, call: Call, gemm: Gemm, left: Operand, right: Operand, is_hidden: bool
) -> Callable[[], Tensor]:
    """Starts the sum of the ranks' products, and returns the function that waits for it.

    `is_hidden` says that another GEMM comes first, so that pipelining would gain nothing.
    """
    layout, options, dtype = state.identity.layout, state.communication, call.dtype
    group = layout.group
    assert group is not None
    scatters = layout.sequence_parallel and len(_values(left)) > 0
    in_fp8 = scatters and options.fp8_reduce_scatter and gemm.fp8
    if scatters and options.pipelined and not is_hidden:
        extent = (left.block.rows or 1) if isinstance(left, QuantizedMatrix) else 1
        if len(_values(left)) % (layout.size * call.runs * extent) == 0:
            total = _pipelined_sum(state, call, gemm, _regrouped(left, call.runs, layout.size), right, in_fp8)
            return lambda: total
        state.identity.notify(_NOT_PIPELINED)
    product = operands.multiply(gemm, left, right, dtype, dtype)
    if in_fp8:
        return collectives.reduce_scatter_in_fp8(product, group, is_hidden, call.runs)
    if layout.sequence_parallel:
        return collectives.reduce_scatter(product, group, is_hidden, call.runs).wait
    return collectives.all_reduce(product, group, is_hidden).wait


def _pipelined_sum(
    state: LinearState, call: Call, gemm: Gemm, left: Operand, right: Operand, in_fp8: bool
) -> Tensor:
    layout, dtype, like = state.identity.layout, call.dtype, _values(left)
    assert layout.group is not None
    lefts, cols = _chunks(left, layout.size), len(_values(right))
    total = like.new_empty((len(like) // layout.size, cols), dtype=dtype)
    width = packed_width(cols) if in_fp8 else cols
    received = like.new_empty((len(like), width), dtype=torch.uint8 if in_fp8 else dtype)

    def produce(rank: int, chunk: Tensor) -> None:
        if in_fp8 and rank != layout.rank:
            pack_partial(operands.multiply(gemm, lefts[rank], right, dtype, dtype), chunk)
        else:
            operands.multiply(gemm, lefts[rank], right, dtype, dtype, out=total if in_fp8 else chunk)

    overlap.produce_and_exchange(produce, received, layout.group, state.communication.symmetric_memory)
    if in_fp8:
        return sum_partials(received, total, layout.rank, layout.size)
    # With `out=`, torch.autocast leaves the type alone.
    return torch.sum(received.view(layout.size, -1, cols), 0, out=total)
