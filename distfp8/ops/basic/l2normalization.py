"""`ops.L2Normalization`."""

import warnings
from typing import Any

import torch
from torch import Tensor

from distfp8.memory.offload import is_cpu_offload_enabled, mark_activation_offload
from distfp8.nn.norms import checked_eps
from distfp8.ops.operation import BasicOperation, check_floating, refuse_second_derivative
from distfp8.parallel.differentiable import own_result
from distfp8.quantization.tensor import plain


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and the reciprocal norm."""
    wide = _wide(x)
    r = (wide.square().sum(-1, keepdim=True) + eps).rsqrt()
    return (wide * r).to(x.dtype), r


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        y, r = _normalize(x, eps)
        if is_cpu_offload_enabled():
            mark_activation_offload(x, r)
        ctx.save_for_backward(x, r)
        return own_result(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative("L2Normalization")
        x, r = ctx.saved_tensors
        unit, dy = _wide(x) * r, _wide(dy)
        return (r * (dy - unit * (unit * dy).sum(-1, keepdim=True))).to(x.dtype), None


class L2Normalization(BasicOperation):
    """x / sqrt(sum(x²) + eps) over the last dimension, in fp32."""

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.eps = checked_eps(eps)
        if seq_length is not None or micro_batch_size is not None:
            warnings.warn(
                "seq_length and micro_batch_size have no effect: L2Normalization has nothing to warm up",
                stacklevel=2,
            )

    def _run(self, x: Tensor) -> Tensor:
        check_floating(self, x)
        x = plain(x)
        if torch.is_grad_enabled() and x.requires_grad:
            return _Normalize.apply(x, self.eps)
        return _normalize(x, self.eps)[0]

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
