"""The private names of torch and Python that the kernels use. Triton's are in `gpu/runtime`."""

import os
from typing import Any

import torch
from torch import Tensor

# `os.environ`'s own table, by encoded name. Its `get` raises and catches an exception for a variable that is
# not set, which takes microseconds.
ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]


def scaled_mm(a: Tensor, *args: Any, **options: Any) -> Tensor:
    """torch.nn.functional.scaled_mm runs the same GEMM, but has no `out` and costs more on the host."""
    if a.is_cuda:
        return torch._scaled_mm(a, *args, **options)
    # Under the interpreter: the CPU version is an fp32 matmul, which torch.autocast would narrow.
    with torch.autocast("cpu", enabled=False):
        return torch._scaled_mm(a, *args, **options)


def scaled_mm_v2(*args: Any, out: Tensor | None) -> Tensor:
    """The only spelling that takes padded scales. It has no fast accumulation."""
    return torch._scaled_mm_v2(*args) if out is None else torch._scaled_mm_v2(*args, out=out)


def scaled_grouped_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, ends: Tensor, fast_accum: bool
) -> Tensor:
    """With row scales, in bf16. Unlike the public spelling, fake tensors can check this one."""
    return torch._scaled_grouped_mm(
        a, b, a_scales, b_scales, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )


def foreach_zero_(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)
