"""AdamW for many parameters at once, on state that may be stored in fewer bits than it is computed in."""

from collections.abc import Sequence

from torch import Tensor

from distfp8_kernels.backend import backend_for
from distfp8_kernels.optimizer_formats import Update


def adamw(updates: Sequence[Update], grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
    """One step, in place, for contiguous tensors on one device.

    Gradients are divided by `grad_scale`, and nothing changes if `found_inf` is not 0. Both are one fp32.
    """
    backend_for(updates[0].weight).adamw.step(updates, grad_scale, found_inf)
