"""Dropout and the residual's sum in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfp8_kernels.gpu.runtime.launcher import ceil_div, constants, launch

TILE, WARPS = tl.constexpr(2048), 4


@triton.jit(do_not_specialize=["start", "threshold"])
def _dropout_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    size: tl.tensor,
    start: tl.int64,
    threshold: tl.tensor,
    factor: tl.tensor,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE
    index = first + tl.arange(0, TILE)
    inside = index < size
    x = tl.load(x_ptr + index, mask=inside)
    a, b, c, d = tl.randint4x(tl.load(seed_ptr), start + first // 4 + tl.arange(0, TILE // 4))
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d)).to(tl.uint32, bitcast=True)
    # A product, so that an overflow is not dropped from sight.
    y = (x.to(tl.float32) * tl.where((words >> 1).to(tl.int32) >= threshold, factor, 0.0)).to(x.dtype)
    if residual_ptr is not None:
        y = y.to(tl.float32) + tl.load(residual_ptr + index, mask=inside).to(tl.float32)
    tl.store(out_ptr + index, y, mask=inside)


def dropout(
    x: Tensor, residual: Tensor | None, seed: Tensor, start: int, threshold: int, factor: float
) -> Tensor:
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if dtype == torch.float64:
        raise TypeError("On a GPU, dropout takes float32, bfloat16 or float16, not float64")
    out, residual = x.new_empty(x.shape, dtype=dtype), None if residual is None else residual.contiguous()
    if size := x.numel():
        arguments = x.contiguous(), residual, out, seed, size, start, threshold, factor
        launch(
            _dropout_kernel,
            ceil_div(size, TILE.value),
            arguments,
            constants(num_warps=WARPS, enable_fp_fusion=False),
        )
    return out
