"""The forward and the backward pass of cross-entropy over a vocabulary that is split evenly over ranks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.checks.input_shapes import compare_shape
from distfp8.parallel.collectives import all_gather
from distfp8_kernels.cross_entropy import logits_gradient, row_statistics

_RANKS = "parallel_cross_entropy: the ranks of dist_process_group"


def _place(logits: Tensor, group: ProcessGroup | None) -> tuple[int, int]:
    """This rank's first class, and the number of all classes."""
    width = logits.shape[1]
    return (0, width) if group is None else (group.rank() * width, group.size() * width)


def _of_all_ranks(statistics: Tensor, target: Tensor, width: int, group: ProcessGroup) -> list[Tensor]:
    """One collective. Targets and widths go along, since a difference in them would pass unnoticed."""
    common = torch.stack((target.float(), torch.full_like(statistics[0], width)))
    parts = all_gather(torch.cat((statistics, common))[None], group).wait()
    _compat.assert_async(
        (parts[:, -2:] == common).all(), f"{_RANKS} differ in target, or in their share of classes"
    )
    return [parts[:, 0].logsumexp(0), *parts[:, 1:-2].sum(0)]


def forward(
    logits: Tensor, target: Tensor, smoothing: float, ignored: int, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """The loss of each row, and the log of its sum of exponentials. Nothing waits for the device."""
    start, classes = _place(logits, group)
    statistics = row_statistics(logits, target, start, smoothing > 0)
    if group is None:
        log_sum, picked, *total = statistics
    else:
        compare_shape(logits.shape, "loss", _RANKS, group, logits.device)
        log_sum, picked, *total = _of_all_ranks(statistics, target, logits.shape[1], group)
    is_ignored = target == ignored
    _compat.assert_async(
        (is_ignored | (target.clamp(0, classes - 1) == target)).all(),
        f"parallel_cross_entropy: a target is neither from 0 to {classes - 1} nor ignore_idx ({ignored})",
    )
    if smoothing:
        picked = picked * (1 - smoothing) + total[0] * (smoothing / classes)
    return (log_sum - picked).masked_fill_(is_ignored, 0.0), log_sum


def backward(
    logits: Tensor,
    target: Tensor,
    log_sum: Tensor,
    dloss: Tensor,
    smoothing: float,
    ignored: int,
    group: ProcessGroup | None,
) -> Tensor:
    """It computes the softmax again, which in fp32 would be twice the size of the largest activation."""
    start, classes = _place(logits, group)
    return logits_gradient(logits, target, start, log_sum, dloss, ignored, 1 - smoothing, smoothing / classes)
