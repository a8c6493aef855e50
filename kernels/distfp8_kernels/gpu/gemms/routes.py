"""The FP8 GEMM: cuBLAS where torch offers it for the operands' scales, and otherwise our own."""

import torch
from torch import Tensor

from distfp8_kernels.gpu.gemms import cublas
from distfp8_kernels.gpu.gemms.matmul import job, matmul
from distfp8_kernels.gpu.runtime.tuning import tunings
from distfp8_kernels.matrix import QuantizedMatrix


def gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Tensor | None,
    accumulate: bool = False,
) -> Tensor:
    if not accumulate:
        product = cublas.gemm(a, b, dtype, bias, fast_accum, out)
        if product is not None:
            return product
    if out is None:
        out = a.data.new_empty(a.data.shape[0], b.data.shape[0], dtype=dtype)
    if not (a.data.numel() and b.data.numel()):
        if accumulate:
            return out if bias is None else out.add_(bias)
        return out.zero_() if bias is None else out.copy_(bias)
    # Where cuBLAS has MXFP8, ours would decode both operands first, which costs more than the add.
    if accumulate and (a.is_mx() or a.data.shape[1] > tunings(out.device)[f"{job(a, b)} accumulates up to"]):
        product = cublas.gemm(a, b, torch.float32, bias, fast_accum, None)
        if product is not None:
            return out.add_(product)
    return matmul(a, b, bias, out, accumulate)
