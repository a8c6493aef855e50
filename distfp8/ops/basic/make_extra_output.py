"""`ops.MakeExtraOutput`."""

from typing import Any

import torch
from torch import Tensor

from distfp8.ops.operation import BasicOperation


def _can_hold_sum(d_extra: Tensor, dy: Tensor) -> bool:
    """Not if it is broadcast, as the gradient of a sum is, or if `dy` is the same memory."""
    steps = zip(d_extra.shape, d_extra.stride(), strict=True)
    is_broadcast = any(size > 1 and not step for size, step in steps)
    return not is_broadcast and d_extra.untyped_storage() is not dy.untyped_storage()


class _Fork(torch.autograd.Function):
    """Forward returns its input twice. Backward sums the two gradients in the memory of the second."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return x.view_as(x), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_extra: Tensor | None) -> Tensor | None:
        if dy is None or d_extra is None:
            return d_extra if dy is None else dy
        return d_extra.add_(dy) if _can_hold_sum(d_extra, dy) else d_extra + dy


class MakeExtraOutput(BasicOperation):
    """Returns (x, x). With `in_place`, backward overwrites the extra output's gradient with the sum."""

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def _run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # In a graph, the compiler chooses the memory.
        return _Fork.apply(x) if self.in_place and not torch.compiler.is_compiling() else (x, x)

    def extra_repr(self) -> str:
        return "in_place=True" * self.in_place
