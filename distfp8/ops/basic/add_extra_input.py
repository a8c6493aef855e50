"""`ops.AddExtraInput`."""

from typing import Any

import torch
from torch import Tensor

from distfp8.ops.operation import BasicOperation


def check_addend(x: Tensor, extra: Tensor) -> None:
    if not isinstance(extra, Tensor):
        raise TypeError(f"the extra input of AddExtraInput must be a tensor, not {type(extra).__name__}")
    if extra.shape != x.shape:
        raise ValueError(f"AddExtraInput cannot add shape {tuple(extra.shape)} to shape {tuple(x.shape)}")


class AddInto(torch.autograd.Function):
    """Forward writes the sum over `target`, whose history stays. Backward hands the gradient to both."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, other: Tensor) -> Tensor:
        # This shares the version counter, so a backward pass that needs the old values still objects.
        return target.detach().add_(other)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return dy, dy


class AddExtraInput(BasicOperation):
    """x + extra. With `in_place` the sum overwrites `extra`, which may be a leaf that requires grad."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def _run(self, x: Tensor, extra: Tensor) -> Tensor:
        check_addend(x, extra)
        if not self.in_place:
            return x + extra
        if not torch.compiler.is_compiling():
            return AddInto.apply(extra, x)
        # A traced autograd function may not change its inputs.
        y = (x + extra).to(extra.dtype)
        with torch.no_grad():
            extra.copy_(y)
        return y

    def extra_repr(self) -> str:
        return "in_place=True" * self.in_place
