"""The FP8 GEMM: cuBLAS where torch offers it for the operands' scales, and otherwise our own."""

import torch
from torch import Tensor

from distfp8_kernels.formats import Fp8Matrix
from distfp8_kernels.gpu import cublas
from distfp8_kernels.gpu.matmul import matmul


def gemm(
    a: Fp8Matrix,
    b: Fp8Matrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Tensor | None,
    accumulate: bool = False,
) -> Tensor:
    empty = not (a.data.numel() and b.data.numel())
    if accumulate:
        assert out is not None
        if empty:
            return out if bias is None else out.add_(bias)
        return matmul(a, b, bias, out, accumulate=True)
    route = None if empty else cublas.route(a, b, dtype)
    if route is not None:
        return cublas.gemm(route, a, b, dtype, bias, fast_accum, out)
    if out is None:
        out = a.data.new_empty((a.data.shape[0], b.data.shape[0]), dtype=dtype)
    if empty:
        return out.zero_() if bias is None else out.copy_(bias)
    return matmul(a, b, bias, out)
