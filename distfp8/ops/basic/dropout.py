"""`ops.Dropout`."""

from typing import Any

import torch
from torch import Tensor

from distfp8.memory.offload import is_cpu_offload_enabled, mark_activation_offload
from distfp8.ops.operation import BasicOperation, check_floating
from distfp8.quantization.tensor import plain


class _Drop(torch.autograd.Function):
    """torch's own kernels, with a mask that can be marked before it is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        y, mask = torch.native_dropout(x, p, True)
        if is_cpu_offload_enabled():
            mark_activation_offload(mask)
        ctx.save_for_backward(mask)
        ctx.scale = 0.0 if p == 1 else 1 / (1 - p)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.native_dropout_backward(dy, ctx.saved_tensors[0], ctx.scale), None


class Dropout(BasicOperation):
    """In training, zeroes each element with probability `p` and divides the others by 1 - `p`."""

    def __init__(self, p: float) -> None:
        super().__init__()
        if isinstance(p, bool) or not isinstance(p, int | float) or not 0 <= p <= 1:
            raise ValueError(f"p must be a probability, not {p!r}")
        self.dropout_probability = float(p)

    def _run(self, x: Tensor) -> Tensor:
        check_floating(self, x)
        if not (self.training and self.dropout_probability and x.numel()):
            return x
        return _Drop.apply(plain(x), self.dropout_probability)

    def extra_repr(self) -> str:
        return f"p={self.dropout_probability}"
