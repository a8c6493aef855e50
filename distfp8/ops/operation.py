"""What all ops share, and the base of a user's own."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distfp8.nn.norms import WithoutScales
from distfp8.parallel.differentiable import own_result
from distfp8.quantization.tensor import plain

_BEHAVIOUR = ("__call__", "forward", "_run", "op_forward", "op_backward")


def check_extra_inputs(op: Any, count: int) -> None:
    if count != op.num_extra_inputs:
        raise ValueError(f"{type(op).__name__} takes {op.num_extra_inputs} extra inputs, but got {count}")


def check_floating(op: nn.Module, x: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"the input of {type(op).__name__} must have a floating-point type, not {x.dtype}")


def refuse_second_derivative(name: str) -> None:
    """For a backward pass that reads values which forward computed without a graph."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name}: second derivatives (create_graph) are not supported")


def refuse_fuser_methods(cls: type) -> None:
    if hasattr(cls, "fuser_forward") or hasattr(cls, "fuser_backward"):
        raise TypeError(f"{cls.__name__}: fuser_forward and fuser_backward are never called; define forward")


class Operation(nn.Module):
    """Called as `op(x, *extra_inputs)`. Returns `y`, or `(y, *extra_outputs)`."""

    num_extra_inputs: int = 0
    num_extra_outputs: int = 0
    # The class that says what this op computes, and whether this class still computes just that.
    _definition: ClassVar[type]
    _is_as_defined: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refuse_fuser_methods(cls)
        if cls.__module__.startswith("distfp8.ops.") or _is_abstract(cls._definition):
            cls._definition = cls
        changed = {n for n in _BEHAVIOUR if getattr(cls, n, None) is not getattr(cls._definition, n, None)}
        cls._is_as_defined = not changed
        if changed & {"op_forward", "op_backward"} and cls._run is not BasicOperation._run:
            raise TypeError(
                f"{cls._definition.__name__} does not call op_forward or op_backward: override its forward"
            )

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        check_extra_inputs(self, len(extra_inputs))
        return self._run(input, *extra_inputs)

    def _run(self, *inputs: Any, **_: Any) -> Any:
        raise NotImplementedError


class BasicOperation(Operation, WithoutScales):
    """Subclass it with `op_forward` and `op_backward`, or with a `forward` that autograd can follow."""

    def op_forward(
        self, ctx: Any, input_: Tensor, *, prev_op_grad_output_quantizer: None, next_op_input_quantizer: None
    ) -> Tensor:
        """`ctx` is that of a `torch.autograd.Function`. The quantizers are always None."""
        raise NotImplementedError(f"{type(self).__name__} has neither op_forward nor forward")

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Iterable[Tensor | None]]:
        """The gradient of the input, and those of `parameters()` in their order."""
        raise NotImplementedError(f"{type(self).__name__} has no op_backward")

    def _run(self, *inputs: Any, **_: Any) -> Any:
        if self.num_extra_inputs or self.num_extra_outputs:
            raise TypeError(f"{type(self).__name__}: an op with extra inputs or outputs must define forward")
        return _Custom.apply(self, plain(inputs[0]), *self.parameters())


def _is_abstract(cls: type) -> bool:
    return all(getattr(cls, name, None) is getattr(BasicOperation, name) for name in _BEHAVIOUR)


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: BasicOperation, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx._distfp8_op, ctx._distfp8_parameters = op, len(parameters)
        y = op.op_forward(ctx, x, prev_op_grad_output_quantizer=None, next_op_input_quantizer=None)
        return own_result(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        name = type(ctx._distfp8_op).__name__
        refuse_second_derivative(name)
        result = ctx._distfp8_op.op_backward(ctx, dy)
        if isinstance(result, Tensor) or isinstance(result[1], Tensor):
            raise TypeError(f"{name}.op_backward must return (grad_input, a list of parameter gradients)")
        dx, gradients = result[0], list(result[1])
        if len(gradients) != ctx._distfp8_parameters:
            raise ValueError(
                f"{name}.op_backward returned {len(gradients)} parameter gradients for "
                f"{ctx._distfp8_parameters} parameters"
            )
        return None, dx, *gradients
