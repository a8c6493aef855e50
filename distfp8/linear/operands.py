"""What the linear function does to an operand, whether it is FP8 or in high precision."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.parallel.collectives import all_gather
from distfp8.parallel.layout import Layout
from distfp8.quantization.plan import Cast, Gemm, Slot
from distfp8.scaling.caster import Operand, transpose
from distfp8_kernels import Block, QuantizedMatrix


def start_gather(shard: Operand, layout: Layout, runs: int, async_op: bool = False) -> Callable[[], Operand]:
    """Starts gathering along tokens, and returns the function that waits for it."""
    assert layout.group is not None
    if isinstance(shard, Tensor):
        return all_gather(shard, layout.group, async_op, runs).wait
    data = all_gather(shard.data, layout.group, async_op, runs)
    if shard.block.rows is None:
        # The amax was reduced over the group, so every rank's bytes have these scales.
        return lambda: QuantizedMatrix(data.wait(), shard.scale_inv, shard.block)
    scale_inv = all_gather(shard.scale_inv, layout.group, async_op, runs)
    return lambda: QuantizedMatrix(data.wait(), scale_inv.wait(), shard.block)


def from_gathered(whole: Operand, slot: Slot, columnwise: bool) -> Operand:
    """An operand of a gathered tensor. One that could not be cast before the gather is cast now."""
    if not (isinstance(slot, Cast) and isinstance(whole, Tensor)):
        return transpose(whole) if columnwise else whole
    copy = kernels.cast_blocks(
        whole, slot.dtype, slot.block, rule=slot.rule, rowwise=not columnwise, columnwise=columnwise
    )[columnwise]
    assert copy is not None
    return copy


def unpack(operands: Iterable[Operand | None]) -> tuple[list[Tensor | None], list[Block | None]]:
    """Plain tensors for `save_for_backward`, so that checkpointing and offloading see them."""
    tensors: list[Tensor | None] = []
    blocks: list[Block | None] = []
    for operand in operands:
        if type(operand) is QuantizedMatrix:
            tensors += operand.data, operand.scale_inv
            blocks.append(operand.block)
        else:
            tensors.append(operand)  # type: ignore[arg-type]
            blocks.append(None)
    return tensors, blocks


def pack(tensors: Sequence[Any], blocks: list[Block | None]) -> list[Operand | None]:
    take = iter(tensors).__next__
    return [take() if block is None else QuantizedMatrix(take(), take(), block) for block in blocks]


def multiply(
    gemm: Gemm,
    left: Operand,
    right: Operand,
    compute_dtype: torch.dtype,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """left @ right.T + bias in `dtype`, written or added to `out` if that is given.

    A high-precision GEMM takes its operands in `compute_dtype`.
    """
    if gemm.fp8 and isinstance(left, QuantizedMatrix) and isinstance(right, QuantizedMatrix):
        return kernels.gemm(
            left, right, dtype, bias=bias, fast_accum=gemm.fast_accum, out=out, accumulate=accumulate
        )
    a, b = (m if isinstance(m, Tensor) else m.dequantize(compute_dtype) for m in (left, right))
    if a.shape[1] != b.shape[1]:
        depth = min(a.shape[1], b.shape[1])  # One of them is padded.
        a, b = a[:, :depth], b[:, :depth]
    if accumulate:
        assert out is not None and bias is None
        if out.dtype == a.dtype:
            return out.addmm_(a, b.t())
        if a.is_cuda and out.dtype == torch.float32:
            return torch.addmm(out, a, b.t(), out_dtype=out.dtype, out=out)
        return out.add_(multiply(gemm, a, b, compute_dtype, dtype))
    if dtype == torch.float32 and a.itemsize == 2 and bias is None:
        # An fp32 gradient gets the accumulator's precision, which is what `main_grad` is for.
        if a.is_cuda:
            product = torch.mm(a, b.t(), out_dtype=dtype)
            return product if out is None else out.copy_(product)
        a, b = a.float(), b.float()
    # With `out=`, torch.autocast leaves the types alone.
    product = out if out is not None and out.dtype == a.dtype else a.new_empty((len(a), len(b)))
    if bias is None:
        torch.mm(a, b.t(), out=product)
    else:
        torch.addmm(bias, a, b.t(), out=product)
    return product.to(dtype) if out is None else out if out is product else out.copy_(product)
