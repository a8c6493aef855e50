"""The FP8 GEMM: cuBLAS, with whatever padding and layout it asks for."""

from typing import Any

import torch
from torch import Tensor

from distfp8_kernels.formats import PER_TENSOR, Fp8Matrix, aligned


def _is_addressable(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() * tensor.itemsize % 16 == 0


def _fitted(data: Tensor, rows: int, cols: int) -> Tensor:
    """`data` as a row-major, 16-byte aligned [rows, cols] matrix, copied only if it is not one."""
    if data.shape == (rows, cols) and data.stride(0) == cols and _is_addressable(data):
        return data
    padded = data.new_zeros((rows, cols), dtype=torch.uint8)
    padded[: data.shape[0], : data.shape[1]] = data.view(torch.uint8)
    return padded.view(data.dtype)


def _scaled_mm(a: Tensor, *args: Any, **options: Any) -> Tensor:
    # torch.nn.functional.scaled_mm runs the same GEMM, but has no `out` and costs more on the host.
    if a.is_cuda:
        return torch._scaled_mm(a, *args, **options)
    # Under the interpreter: the CPU version is an fp32 matmul, which torch.autocast would narrow.
    with torch.autocast("cpu", enabled=False):
        return torch._scaled_mm(a, *args, **options)


def gemm(
    a: Fp8Matrix, b: Fp8Matrix, dtype: torch.dtype, bias: Tensor | None, fast_accum: bool, out: Tensor | None
) -> Tensor:
    if not a.block == b.block == PER_TENSOR:
        raise NotImplementedError(f"no GPU GEMM for scales of {a.block} and {b.block}")
    rows, depth, cols = a.data.shape[0], aligned(a.data.shape[1]), b.data.shape[0]
    if rows and depth and cols:
        options: dict[str, Any] = {"out_dtype": dtype, "use_fast_accum": fast_accum}
        whole = cols == aligned(cols)
        # The epilogue takes only a 16-bit bias of the result's own type.
        if whole and bias is not None and bias.dtype == dtype != torch.float32 and _is_addressable(bias):
            options["bias"], bias = bias, None
        if whole and out is not None and _is_addressable(out):
            options["out"], out = out, None
        left, right = _fitted(a.data, rows, depth), _fitted(b.data, aligned(cols), depth)
        product = _scaled_mm(left, right.t(), a.scale_inv, b.scale_inv, **options)
        if not whole:
            product = product[:, :cols].contiguous()
    else:
        product = a.data.new_zeros((rows, cols), dtype=dtype)
    if bias is not None:
        product.add_(bias)
    return product if out is None else out.copy_(product)
