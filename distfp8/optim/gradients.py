"""Where a parameter's gradient is."""

from typing import Any

from torch import Tensor

from distfp8.parallel.distributed_tensors import is_dtensor, plain_local

_BOTH = (
    "a parameter of shape {} has both a grad and a main_grad, and either may include the other. Add grad to "
    "main_grad and set it to None, or make them one tensor."
)


def main_grad_of(parameter: Tensor) -> Tensor | None:
    return vars(parameter).get("main_grad") if parameter.requires_grad else None


def local_gradient(parameter: Any) -> Tensor | None:
    """This rank's part of `main_grad` or `grad`. Collective for a DTensor that holds partial sums."""
    gradient, main_grad = parameter.grad, main_grad_of(parameter)
    if gradient is not None and is_dtensor(gradient) and gradient.placements != parameter.placements:
        gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
    if gradient is not None and gradient.is_sparse:
        raise RuntimeError("sparse gradients are not supported: build the embedding with sparse=False")
    if main_grad is None:
        return None if gradient is None else plain_local(gradient)
    if gradient is not None and plain_local(gradient).data_ptr() != plain_local(main_grad).data_ptr():
        raise RuntimeError(_BOTH.format(tuple(parameter.shape)))
    return plain_local(main_grad)
