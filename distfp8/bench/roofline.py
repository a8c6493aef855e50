"""The least work that a plan asks of a linear layer: its three GEMMs, and the bytes that its casts move."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.linear.gemm import multiply
from distfp8.quantization.plan import GEMM_TENSORS, Cast, Gemm, Plan, Slot, Uses
from distfp8_kernels import Operand

BF16 = torch.bfloat16


class Shape(NamedTuple):
    tokens: int
    inputs: int
    outputs: int

    @property
    def flops(self) -> int:
        """Of one GEMM."""
        return 2 * self.tokens * self.inputs * self.outputs


def _tensor_bytes(uses: Uses, rows: int, cols: int) -> int:
    """A read in bf16, a second one for a scale that spans all rows, and each copy with its scales."""
    reads, written = 0, 0
    for columnwise, cast in enumerate(uses):
        if isinstance(cast, Cast):
            block = cast.block_over_tensor(bool(columnwise))
            reads = max(reads, 2 if cast.source == "current" and block.rows is None else 1)
            down, across = block.grid(rows, cols)
            written += rows * cols + down * across * (1 if cast.rule.e8m0 else 4)
    return reads * rows * cols * BF16.itemsize + written


def least_bytes(plan: Plan, shape: Shape, main_grad: bool) -> int:
    """What must move besides the GEMMs' operands and results. Adding into `main_grad` also reads that."""
    tokens, inputs, outputs = shape
    sizes = {"activation": (tokens, inputs), "weight": (outputs, inputs), "gradient": (tokens, outputs)}
    casts = sum(_tensor_bytes(plan.uses[name], *size) for name, size in sizes.items())
    return casts + main_grad * inputs * outputs * torch.float32.itemsize


def _operand(tensor: Tensor, slot: Slot, columnwise: bool) -> Operand:
    if not isinstance(slot, Cast):
        return tensor.t() if columnwise else tensor
    if slot.block == kernels.PER_TENSOR:
        copies = kernels.cast(
            tensor, slot.dtype, rule=slot.rule, rowwise=not columnwise, columnwise=columnwise
        )
    else:
        copies = kernels.cast_blocks(
            tensor, slot.dtype, slot.block, rule=slot.rule, rowwise=not columnwise, columnwise=columnwise
        )
    copy = copies[columnwise]
    assert copy is not None
    return copy


def bare_gemms(plan: Plan, x: Tensor, weight: Tensor, dy: Tensor) -> dict[str, Callable[[], object]]:
    """Each of the plan's GEMMs by itself, with its scales and its kind of accumulation.

    Operands are cast at the first call. "fp32 wgrad" has the type of `main_grad`, and adds to nothing.
    """
    tensors = {"activation": x.detach(), "weight": weight.detach(), "gradient": dy}

    @functools.cache
    def operands(name: str) -> tuple[Operand, Operand]:
        gemm, (left, right, _) = getattr(plan, name), GEMM_TENSORS[name]
        return (
            _operand(tensors[left], gemm.left, columnwise=name == "wgrad"),
            _operand(tensors[right], gemm.right, columnwise=name != "fprop"),
        )

    def run(name: str, dtype: torch.dtype) -> Tensor:
        gemm: Gemm = getattr(plan, name)
        return multiply(gemm, *operands(name), BF16, dtype)

    runs: dict[str, Callable[[], object]] = {
        name: functools.partial(run, name, BF16) for name in GEMM_TENSORS
    }
    return runs | {"fp32 wgrad": functools.partial(run, "wgrad", torch.float32)}
