"""The FP8 GEMM: both operands are decoded and multiplied in fp32."""

import torch
from torch import Tensor

from distfp8_kernels.formats import PER_TENSOR
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.reference.casts import per_element

_E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()


def _decoded(data: Tensor) -> Tensor:
    if (
        type(data) is not Tensor
        or data.numel() < 4096
        or data.dtype is not torch.float8_e4m3fn
        or not data.is_cpu
    ):
        return data.float()
    # Four times as fast as torch's conversion of this format.
    return _E4M3_VALUES.index_select(0, data.view(torch.uint8).flatten().int()).view(data.shape)


def gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Tensor | None,
    accumulate: bool = False,
) -> Tensor:
    per_tensor = a.block == b.block == PER_TENSOR
    left, right = _decoded(a.data), _decoded(b.data)
    if not per_tensor:
        left.mul_(per_element(a.scale_inv, left, a.block))
        right.mul_(per_element(b.scale_inv, right, b.block))
    (rows, depth), (cols, other_depth) = left.shape, right.shape
    if depth != other_depth:
        left, right = left[:, :other_depth], right[:, :depth]  # One of them is padded.
    if left.is_cpu and not torch.is_autocast_enabled("cpu"):
        product = torch.nn.functional.linear(left, right)
    else:
        # With `out=`, torch.autocast leaves the product in fp32.
        product = torch.mm(left, right.t(), out=left.new_empty(rows, cols))
    if per_tensor:
        product.mul_(a.scale_inv).mul_(b.scale_inv)
    if bias is not None:
        product.add_(bias)
    if out is None:
        return product if dtype is torch.float32 else product.to(dtype=dtype)
    return out.add_(product) if accumulate else out.copy_(product)
