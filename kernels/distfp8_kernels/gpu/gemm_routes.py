"""The FP8 GEMM: cuBLAS where torch offers it for the operands' scales, and otherwise our own."""

import torch
from torch import Tensor

from distfp8_kernels.formats import Fp8Matrix
from distfp8_kernels.gpu import cublas
from distfp8_kernels.gpu.matmul import job, matmul
from distfp8_kernels.gpu.tuning import tunings


def _accumulate(a: Fp8Matrix, b: Fp8Matrix, bias: Tensor | None, fast_accum: bool, out: Tensor) -> Tensor:
    # Where cuBLAS has MXFP8, ours would decode both operands first, which costs more than the add.
    if a.is_mx() or a.data.shape[1] > tunings(out.device)[f"{job(a, b)} accumulates up to"]:
        route = cublas.route(a, b, torch.float32)
        if route is not None:
            return out.add_(cublas.gemm(route, a, b, torch.float32, bias, fast_accum, None))
    return matmul(a, b, bias, out, accumulate=True)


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
        return _accumulate(a, b, bias, fast_accum, out)
    route = None if empty else cublas.route(a, b, dtype)
    if route is not None:
        return cublas.gemm(route, a, b, dtype, bias, fast_accum, out)
    if out is None:
        out = a.data.new_empty((a.data.shape[0], b.data.shape[0]), dtype=dtype)
    if empty:
        return out.zero_() if bias is None else out.copy_(bias)
    return matmul(a, b, bias, out)
