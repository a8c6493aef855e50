"""Weight gradients that go straight into `weight.main_grad`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# On the parameter and not on the layer, because layers may share it.
_OVERWRITE_NEXT = "_distfp8_overwrite_next"


def checked(parts: Sequence[Tensor], layer: str) -> list[Tensor]:
    """The `main_grad` of each of a weight's Parameters."""
    found: list[Any] = [getattr(part, "main_grad", None) for part in parts]
    if len(parts) > 1 and not all(part.requires_grad for part in parts):
        # One GEMM computes all experts' gradients. Those of the frozen ones go to memory that nobody reads.
        pairs = list(zip(parts, found, strict=True))
        like = next((each for part, each in pairs if part.requires_grad and isinstance(each, Tensor)), None)
        unread = torch.empty_like(parts[0] if like is None else like)
        found = [each if part.requires_grad else unread for part, each in pairs]
    for part, main_grad in zip(parts, found, strict=True):
        if (
            not isinstance(main_grad, Tensor)
            or main_grad.shape != part.shape
            or main_grad.device != part.device
        ):
            raise RuntimeError(
                f"{layer}: fuse_wgrad_accumulation needs weight.main_grad, a tensor of shape "
                f"{tuple(part.shape)} on {part.device}"
            )
    return found


def of_experts(main_grads: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    """As a grouped GEMM takes them: one matrix if they are one in memory, else one for each expert."""
    first = main_grads[0]
    if first.dim() == 2:
        return main_grads
    return first.flatten(0, 1) if first.is_contiguous() else first.unbind()


def start_step(weight: Tensor) -> None:
    setattr(weight, _OVERWRITE_NEXT, True)


def take_overwrite(weight: Tensor) -> bool:
    """Whether the gradient that arrives now replaces `main_grad`."""
    return weight.__dict__.pop(_OVERWRITE_NEXT, False) or getattr(weight, "overwrite_main_grad", False)


def empty_gradient(parts: Sequence[Tensor]) -> Tensor:
    """Uninitialized, in the shape that `wgrad` returns."""
    first = parts[0]
    return (
        torch.empty_like(first)
        if len(parts) == 1
        else first.new_empty(len(parts) * len(first), first.shape[1])
    )


def autograd_result(parts: Sequence[Tensor]) -> Tensor | None:
    """None, or for Megatron's DDP a placeholder that makes its gradient hook fire."""
    hooked = [part for part in parts if hasattr(part, "grad_added_to_main_grad")]
    if not hooked:
        return None
    for part in hooked:
        part.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    # Megatron drops it unread, and autograd adopts a fresh tensor without a copy.
    placeholder = empty_gradient(parts)
    return placeholder.zero_() if getattr(hooked[0], "zero_out_wgrad", False) else placeholder
