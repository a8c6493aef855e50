"""A GEMM and its collective in one chunk for each rank, so that the two overlap."""

from collections.abc import Callable

import torch
from torch import Tensor

from distfp8.linear.call import Call
from distfp8.linear.gemm import multiply
from distfp8.parallel import collectives, overlap
from distfp8.quantization.plan import Cast, Gemm
from distfp8_kernels import Operand, QuantizedMatrix
from distfp8_kernels.partial_exchange import pack_partial, packed_width, sum_partials

_NOT_PIPELINED = "a layer is not pipelined, because a rank's tokens end inside a block that shares a scale"


def _regrouped(operand: Operand, outer: int, inner: int) -> Operand:
    if outer == 1 or inner == 1:
        return operand
    if isinstance(operand, Tensor):
        return collectives.regrouped(operand, outer, inner)
    return operand.map_rows(lambda rows: collectives.regrouped(rows, outer, inner))


def can_gather(call: Call, gemm: Gemm, shard: Operand) -> bool:
    if not (call.communication.pipelined and shard.shape.numel()):
        return False
    if isinstance(gemm.left, Cast) and isinstance(shard, Tensor):
        call.scales.identity.notify(_NOT_PIPELINED)
        return False
    return True


def gather_and_multiply(
    call: Call, gemm: Gemm, shard: Operand, right: Operand, dtype: torch.dtype, bias: Tensor | None
) -> tuple[Tensor, Callable[[], Operand]]:
    """The product for all ranks' tokens, and a function that returns the gathered shard."""
    group, size = call.layout.group, call.layout.size
    assert group is not None
    product = torch.empty((size * shard.shape[0], right.shape[0]), dtype=dtype, device=shard.device)
    outs = product.chunk(size)

    def consume(chunk: Operand, rank: int) -> None:
        multiply(gemm, chunk, right, call.dtype, dtype, bias, outs[rank])

    whole = overlap.gather_operand(shard, consume, group, call.communication.symmetric_memory)
    in_order = product if call.runs == 1 else collectives.regrouped(product, size, call.runs)
    return in_order, lambda: _regrouped(whole, size, call.runs)


def can_sum(call: Call, left: Operand) -> bool:
    if not call.communication.pipelined:
        return False
    extent = (left.block.rows or 1) if isinstance(left, QuantizedMatrix) else 1
    if left.shape[0] % (call.layout.size * call.runs * extent):
        call.scales.identity.notify(_NOT_PIPELINED)
        return False
    return True


def multiply_and_sum(call: Call, gemm: Gemm, left: Operand, right: Operand, in_fp8: bool) -> Tensor:
    """This rank's tokens of the sum of the ranks' products."""
    layout, dtype, rows, cols = call.layout, call.dtype, left.shape[0], right.shape[0]
    assert layout.group is not None
    lefts = _regrouped(left, call.runs, layout.size).chunk(layout.size)
    total = torch.empty((rows // layout.size, cols), dtype=dtype, device=left.device)
    width = packed_width(cols) if in_fp8 else cols
    received = total.new_empty((rows, width), dtype=torch.uint8 if in_fp8 else dtype)

    def produce(rank: int, chunk: Tensor) -> None:
        if in_fp8 and rank != layout.rank:
            pack_partial(multiply(gemm, lefts[rank], right, dtype, dtype), chunk)
        else:
            multiply(gemm, lefts[rank], right, dtype, dtype, out=total if in_fp8 else chunk)

    overlap.produce_and_exchange(produce, received, layout.group, call.communication.symmetric_memory)
    if in_fp8:
        return sum_partials(received, total, layout.rank, layout.size)
    # With `out=`, torch.autocast leaves the type alone.
    return torch.sum(received.view(layout.size, -1, cols), 0, out=total)
