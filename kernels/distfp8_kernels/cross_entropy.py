"""Cross-entropy over some columns of the logits: one read forward, and a read and a write backward.

`start` is the class of the first column. A target that is not among the columns picks nothing.
"""

import torch
from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import backend_for


def _own_targets(logits: Tensor, target: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """A column for each row, and whether it is the target's and not a clamped one."""
    shifted = target[:, None] - start
    column = shifted.clamp(0, logits.shape[1] - 1)
    return column, column == shifted


def row_statistics(logits: Tensor, target: Tensor, start: int, with_sum: bool) -> Tensor:
    """In fp32, for each row: the log of its sum of exponentials, its target's logit or 0, and its sum."""
    if (backend := backend_for(logits)) is not reference:
        return backend.cross_entropy.row_statistics(logits, target, start, with_sum)
    wide, (column, is_own) = logits.float(), _own_targets(logits, target, start)
    statistics = [wide.logsumexp(1), wide.gather(1, column).where(is_own, 0.0)[:, 0]]
    return torch.stack([*statistics, wide.sum(1)] if with_sum else statistics)


def logits_gradient(
    logits: Tensor,
    target: Tensor,
    start: int,
    log_sum: Tensor,
    dloss: Tensor,
    ignored: int,
    on_target: float,
    on_all: float,
) -> Tensor:
    """(softmax - label) * dloss, and 0 in the rows whose target is `ignored`.

    The label has `on_all` for every class, and `on_target` more for the target. `log_sum` spans all classes.
    """
    if (backend := backend_for(logits)) is not reference:
        return backend.cross_entropy.logits_gradient(
            logits, target, start, log_sum, dloss, ignored, on_target, on_all
        )
    column, is_own = _own_targets(logits, target, start)
    error = (
        (logits - log_sum[:, None]).exp_().sub_(on_all).scatter_add_(1, column, is_own.float() * -on_target)
    )
    return (
        error.mul_(dloss[:, None]).masked_fill_(target[:, None] == ignored, 0.0).to(logits.dtype).contiguous()
    )
