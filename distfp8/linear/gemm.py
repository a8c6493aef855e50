"""One GEMM of a plan, in FP8 or in high precision."""

from typing import Any

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.quantization.plan import Gemm
from distfp8_kernels import Groups, Operand, QuantizedMatrix


def multiply(
    gemm: Gemm,
    left: Operand,
    right: Operand,
    compute_dtype: torch.dtype,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    out: Any = None,
    accumulate: bool = False,
    groups: Groups | None = None,
    kind: str = "fprop",
) -> Tensor:
    """left @ right.T + bias in `dtype`, written or added to `out` if that is given.

    A high-precision GEMM takes its operands in `compute_dtype`. With `groups` of tokens, it is the product
    `kind` of each expert, and `out` may be a list with a tensor for each.
    """
    if gemm.fp8 and isinstance(left, QuantizedMatrix) and isinstance(right, QuantizedMatrix):
        return kernels.gemm(
            left, right, dtype, bias=bias, fast_accum=gemm.fast_accum, out=out, accumulate=accumulate
        )
    a, b = (m if isinstance(m, Tensor) else m.dequantize(compute_dtype) for m in (left, right))
    if groups is not None:
        return kernels.grouped_mm(a, b, groups, kind, dtype, bias=bias, out=out, accumulate=accumulate)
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
