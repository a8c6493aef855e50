"""Gives an operator its gradient, which another operator computes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def register_backward(
    operator: Any, backward: Callable[..., Any], saved: Callable[[Any, Any], Sequence[Any]]
) -> None:
    """`backward(gradient, *saved(inputs, output))` returns the gradients of the leading inputs.

    `gradient` is that of the first output. Later inputs and outputs have none.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = saved(inputs, output)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        ctx.options = [None if isinstance(value, Tensor) else value for value in values]
        ctx.input_count = len(inputs)

    def differentiate(ctx: Any, gradient: Any, *_: Any) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
        result = backward(gradient, *(option if tensor is None else tensor for tensor, option in pairs))
        gradients = [result] if isinstance(result, Tensor) else result
        return *gradients, *[None] * (ctx.input_count - len(gradients))

    operator.register_autograd(differentiate, setup_context=setup_context)
