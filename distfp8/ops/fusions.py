"""`FusedOperation`, and the fusions that are built in."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from distfp8.compile.compiler_state import is_traced
from distfp8.linear.fusion import fused
from distfp8.linear.steps import LinearStep
from distfp8.memory import selective_checkpoint
from distfp8.ops.basic.activation import ActivationOperation
from distfp8.ops.basic.add_extra_input import AddExtraInput, AddInto, check_addend
from distfp8.ops.basic.basic_linear import BasicLinear
from distfp8.ops.basic.bias import Bias
from distfp8.ops.basic.norm import NormOperation
from distfp8.ops.basic.quantize import Quantize
from distfp8.ops.operation import refuse_fuser_methods


class FusedOperation:
    """Runs in place of `basic_ops`. It owns nothing and is no module: each call makes its own."""

    def __init__(self, basic_ops: Iterable[Any]) -> None:
        self.basic_ops = tuple(unfused(basic_ops))
        self.num_extra_inputs = sum([op.num_extra_inputs for op in self.basic_ops])
        self.num_extra_outputs = sum([op.num_extra_outputs for op in self.basic_ops])

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refuse_fuser_methods(cls)

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        """Takes the extra inputs of all `basic_ops`, and returns `y` or `(y, *extra_outputs)`."""
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def __call__(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        return self.forward(input, *extra_inputs)

    def __repr__(self) -> str:
        return " + ".join(type(op).__name__ for op in self.basic_ops)


def unfused(steps: Iterable[Any]) -> list[Any]:
    return [op for step in steps for op in (step.basic_ops if isinstance(step, FusedOperation) else (step,))]


def _linear_step(linear: BasicLinear | None, bias: Bias | None) -> LinearStep | None:
    return None if linear is None else linear._linear_step(None if bias is None else bias.bias)


class LinearChain(FusedOperation):
    """One call of `fused`. `slots` is norm, linear, bias, activation, linear, bias, each of them or None."""

    def __init__(self, slots: list[Any], quantize: Quantize | None = None) -> None:
        super().__init__([op for op in (quantize, *slots) if op is not None])
        self.slots, self.quantize = slots, quantize

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Tensor:
        norm, first, first_bias, activation, second, second_bias = self.slots
        x, fp8_input = (input, None) if self.quantize is None else self.quantize._run_traced(input)
        return fused(
            x,
            None if norm is None else norm._step(),
            _linear_step(first, first_bias),
            None if activation is None else activation._activation(),
            _linear_step(second, second_bias),
            fp8_input=fp8_input,
        )


def _fits(op: Any, slots: list[Any]) -> bool:
    """Whether `op` can fill the next slot of a chain."""
    position = len(slots)
    if position == 0:
        return isinstance(op, NormOperation) and len(op.normalized_shape) == 1
    if position == 3:
        return isinstance(op, ActivationOperation) and op.glu_interleave_size is None
    if position in (1, 4):
        return isinstance(op, BasicLinear) and (position == 1 or slots[3] is not None)
    # A bias of the wrong size runs alone, and says so.
    return isinstance(op, Bias) and slots[-1] is not None and op.local_size == slots[-1].local_out_features


def fuse_linear_chains(ops: list[Any]) -> list[Any]:
    steps: list[Any] = []
    start = 0
    while start < len(ops):
        slots: list[Any] = []
        end = start
        for _ in range(6):
            fits = end < len(ops) and _fits(ops[end], slots)
            slots.append(ops[end] if fits else None)
            end += fits
        before = steps[-1] if steps and slots[0] is None and slots[1] is not None else None
        if isinstance(before, Quantize) and before._casts_forward and is_traced():
            # A graph holds no `Float8Tensor` for it, so its bytes reach the GEMM another way.
            steps[-1], start = LinearChain(slots, before), end
        elif end - start > 1 and (slots[1] is not None or slots[4] is not None):
            steps.append(LinearChain(slots))
            start = end
        else:
            steps.append(ops[start])
            start += 1
    return steps


class ResidualAdd(FusedOperation):
    """Adds into a GEMM's output, which nobody else has seen."""

    def __init__(self, linear: Any, add: AddExtraInput) -> None:
        super().__init__([linear, add])
        self.linear = linear

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Tensor:
        y, residual = self.linear(input), extra_inputs[0]
        check_addend(y, residual)
        # The compiler reuses the memory by itself, and a wider sum does not fit.
        if torch.compiler.is_compiling() or torch.promote_types(y.dtype, residual.dtype) != y.dtype:
            return y + residual
        # A selective checkpoint may have saved it.
        return y + residual if selective_checkpoint.is_active() else AddInto.apply(y, residual)


def _ends_in_gemm(step: Any) -> bool:
    last = step.basic_ops[-1] if isinstance(step, LinearChain) else None
    return isinstance(step, BasicLinear) or isinstance(last, BasicLinear | Bias)


def fuse_residual_adds(ops: list[Any]) -> list[Any]:
    steps: list[Any] = []
    for op in ops:
        # An add in place makes no new tensor as it is.
        if isinstance(op, AddExtraInput) and not op.in_place and steps and _ends_in_gemm(steps[-1]):
            steps[-1] = ResidualAdd(steps[-1], op)
        else:
            steps.append(op)
    return steps
