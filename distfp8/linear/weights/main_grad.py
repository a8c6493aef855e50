"""Weight gradients that go straight into `weight.main_grad`."""

import torch
from torch import Tensor

# On the parameter and not on the layer, because layers may share it.
_OVERWRITE_NEXT = "_distfp8_overwrite_next"


def checked(weight: Tensor, layer: str) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if (
        not isinstance(main_grad, Tensor)
        or main_grad.shape != weight.shape
        or main_grad.device != weight.device
    ):
        raise RuntimeError(
            f"{layer}: fuse_wgrad_accumulation needs weight.main_grad, a tensor of shape "
            f"{tuple(weight.shape)} on {weight.device}"
        )
    return main_grad


def start_step(weight: Tensor) -> None:
    setattr(weight, _OVERWRITE_NEXT, True)


def take_overwrite(weight: Tensor) -> bool:
    """Whether the gradient that arrives now replaces `main_grad`."""
    return weight.__dict__.pop(_OVERWRITE_NEXT, False) or getattr(weight, "overwrite_main_grad", False)


def autograd_result(weight: Tensor) -> Tensor | None:
    """None, or for Megatron's DDP a placeholder that makes its gradient hook fire."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    if getattr(weight, "zero_out_wgrad", False):
        return torch.zeros_like(weight)
    # Megatron drops it unread, and autograd adopts a fresh tensor without a copy.
    return torch.empty_like(weight)
