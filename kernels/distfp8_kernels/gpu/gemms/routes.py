"""The FP8 GEMM: cuBLAS where torch offers it for the operands' scales, and otherwise our own."""

import warnings

import torch
from torch import Tensor

from distfp8_kernels.gpu.gemms import cublas
from distfp8_kernels.gpu.gemms.matmul import job, matmul
from distfp8_kernels.gpu.runtime.tuning import tunings
from distfp8_kernels.matrix import QuantizedMatrix

_NO_KERNEL = "cuBLAS has no FP8 kernel for one of these shapes, so distfp8's own GEMM takes it"


def _by_cublas(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Tensor | None,
) -> Tensor | None:
    """None if cuBLAS cannot do it."""
    route = cublas.route(a, b, dtype)
    if route is None:
        return None
    try:
        return cublas.gemm(route, a, b, dtype, bias, fast_accum, out)
    except RuntimeError as error:
        # Its kernels have gaps that no document lists, such as few rows with a long sum under row scales.
        if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
            raise
    warnings.warn(_NO_KERNEL, stacklevel=1)
    return None


def _accumulate(
    a: QuantizedMatrix, b: QuantizedMatrix, bias: Tensor | None, fast_accum: bool, out: Tensor
) -> Tensor:
    # Where cuBLAS has MXFP8, ours would decode both operands first, which costs more than the add.
    if a.is_mx() or a.data.shape[1] > tunings(out.device)[f"{job(a, b)} accumulates up to"]:
        product = _by_cublas(a, b, torch.float32, bias, fast_accum, None)
        if product is not None:
            return out.add_(product)
    return matmul(a, b, bias, out, accumulate=True)


def gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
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
    product = None if empty else _by_cublas(a, b, dtype, bias, fast_accum, out)
    if product is not None:
        return product
    if out is None:
        out = a.data.new_empty((a.data.shape[0], b.data.shape[0]), dtype=dtype)
    if empty:
        return out.zero_() if bias is None else out.copy_(bias)
    return matmul(a, b, bias, out)
