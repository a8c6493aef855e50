"""What the linear function does to an operand, whether it is FP8 or in high precision."""

from collections.abc import Callable

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.parallel.collectives import all_gather
from distfp8.parallel.layout import Layout
from distfp8.quantization.caster import Copies, Operand, transpose
from distfp8.quantization.plan import Gemm
from distfp8_kernels import Block, Fp8Matrix


def start_gather(shard: Operand, layout: Layout, async_op: bool = False) -> Callable[[], Operand]:
    """Starts gathering along tokens, and returns the function that waits for it."""
    assert layout.group is not None
    if isinstance(shard, Tensor):
        return all_gather(shard, layout.group, async_op).wait
    # The amax was reduced over the group, so every rank's bytes have this scale.
    data = all_gather(shard.data, layout.group, async_op)
    return lambda: shard._replace(data=data.wait())


def gather_copies(shards: Copies, layout: Layout) -> Copies:
    """Both operands of the whole tensor, with one gather if they are the same bytes."""
    rowwise = None if shards.rowwise is None else start_gather(shards.rowwise, layout)()
    if shards.columnwise is None:
        return Copies(rowwise, None)
    if rowwise is not None and shards.columnwise is shards.rowwise:
        return Copies(rowwise, transpose(rowwise))
    return Copies(rowwise, transpose(start_gather(shards.columnwise, layout)()))


def unpack(operand: Operand | None) -> tuple[Tensor | None, Tensor | None, Block | None]:
    """Plain tensors for `save_for_backward`, so that checkpointing and offloading see them."""
    return operand if isinstance(operand, Fp8Matrix) else (operand, None, None)


def pack(data: Tensor | None, scale_inv: Tensor | None, block: Block | None) -> Operand | None:
    return data if data is None or scale_inv is None or block is None else Fp8Matrix(data, scale_inv, block)


def multiply(
    gemm: Gemm,
    left: Operand,
    right: Operand,
    compute_dtype: torch.dtype,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """left @ right.T + bias in `dtype`. A high-precision GEMM takes its operands in `compute_dtype`."""
    if gemm.fp8 and isinstance(left, Fp8Matrix) and isinstance(right, Fp8Matrix):
        return kernels.gemm(left, right, dtype, bias=bias, fast_accum=gemm.fast_accum, out=out)
    a, b = (m if isinstance(m, Tensor) else m.dequantize(compute_dtype) for m in (left, right))
    if a.shape[1] != b.shape[1]:
        depth = min(a.shape[1], b.shape[1])  # One of them is padded.
        a, b = a[:, :depth], b[:, :depth]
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
