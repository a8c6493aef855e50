"""The FP8 GEMM: cuBLAS, with whatever padding and layout it asks for."""

import torch
from torch import Tensor

from distfp8_kernels.formats import PER_TENSOR, Fp8Matrix, aligned


def _fitted(data: Tensor, rows: int, cols: int) -> Tensor:
    """`data` as a row-major, 16-byte aligned [rows, cols] matrix, copied only if it is not one."""
    if data.shape == (rows, cols) and data.stride() == (cols, 1) and data.storage_offset() % 16 == 0:
        return data
    padded = data.new_zeros((rows, cols), dtype=torch.uint8)
    padded[: data.shape[0], : data.shape[1]] = data.view(torch.uint8)
    return padded.view(data.dtype)


def _takes_result(out: Tensor) -> bool:
    return out.is_contiguous() and out.storage_offset() * out.itemsize % 16 == 0


def gemm(
    a: Fp8Matrix, b: Fp8Matrix, dtype: torch.dtype, bias: Tensor | None, fast_accum: bool, out: Tensor | None
) -> Tensor:
    if not a.block == b.block == PER_TENSOR:
        raise NotImplementedError(f"no GPU GEMM for scales of {a.block} and {b.block}")
    rows, depth, cols = a.data.shape[0], aligned(a.data.shape[1]), b.data.shape[0]
    if rows and depth and cols:
        whole = cols == aligned(cols)
        # The epilogue takes only a 16-bit bias of the result's own type.
        epilogue = bias is not None and whole and bias.dtype == dtype != torch.float32 and _takes_result(bias)
        direct = out is not None and whole and _takes_result(out)
        # `torch.nn.functional.scaled_mm` runs the same GEMM, but has no `out` and costs more on the host.
        # `out` also keeps torch.autocast away.
        product = out if direct else a.data.new_empty((rows, aligned(cols)), dtype=dtype)
        assert product is not None
        torch._scaled_mm(
            _fitted(a.data, rows, depth),
            _fitted(b.data, aligned(cols), depth).t(),
            a.scale_inv,
            b.scale_inv,
            bias=bias if epilogue else None,
            out_dtype=dtype,
            use_fast_accum=fast_accum,
            out=product,
        )
        if not whole:
            product = product[:, :cols].contiguous()
    else:
        product, epilogue = a.data.new_zeros((rows, cols), dtype=dtype), False
    if bias is not None and not epilogue:
        product.add_(bias)
    return product if out is None or out is product else out.copy_(product)
