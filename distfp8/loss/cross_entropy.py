"""`distfp8.parallel_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from distfp8.loss import passes
from distfp8.memory.selective_checkpoint import unseen
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.parallel.layout import checked_group
from distfp8.quantization.tensor import plain
from distfp8_kernels import HIGH_PRECISION_DTYPES

_NAME = "parallel_cross_entropy"


class _CrossEntropy(torch.autograd.Function):
    """Forward gathers a few numbers a token. Backward needs no collective."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, *options: Any) -> Tensor:
        loss, log_sum = passes.forward(logits, target, *options)
        ctx.save_for_backward(logits, target, log_sum)
        ctx.options = options
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, log_sum = ctx.saved_tensors
        return passes.backward(logits, target, log_sum, dloss, *ctx.options), None, None, None, None


def _check(inp: Tensor, target: Tensor, label_smoothing: float) -> None:
    if is_dtensor(inp) or is_dtensor(target):
        raise TypeError(f"{_NAME} takes this rank's tensors: call to_local() on a DTensor")
    if inp.dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(f"{_NAME}: inp must be float32, bfloat16 or float16, not {inp.dtype}")
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{_NAME}: target must hold class indices in int64 or int32, not {target.dtype}")
    if inp.dim() == 0 or inp.shape[-1] == 0:
        raise ValueError(f"{_NAME}: inp needs a last dimension of classes, unlike {tuple(inp.shape)}")
    # A flat target is safe. Any other shape of the same size is more likely a transposed one.
    if target.shape != inp.shape[:-1] and target.shape != (inp.numel() // inp.shape[-1],):
        raise ValueError(
            f"{_NAME}: logits of shape {tuple(inp.shape)} need a target of shape {tuple(inp.shape[:-1])}, "
            f"not {tuple(target.shape)}"
        )
    if target.device != inp.device:
        raise ValueError(f"{_NAME}: inp is on {inp.device}, and target on {target.device}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{_NAME}: label_smoothing must be from 0 to 1, not {label_smoothing}")


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: ProcessGroup | None = None,
    ignore_idx: int = -100,
) -> Tensor:
    """The fp32 loss of each token, or with `reduce_loss` the mean over those that are not ignored.

    `inp` is `[..., classes]`. With a group, each rank has an equal share of the classes, in the order of the
    ranks, and the same `target`. All get the same loss.
    """
    group = checked_group(dist_process_group, "dist_process_group")
    _check(inp, target, label_smoothing)
    logits, target = plain(inp).reshape(-1, inp.shape[-1]), target.reshape(-1).long()
    if torch.compiler.is_dynamo_compiling():
        from distfp8.loss.compiled import cross_entropy

        name = None if group is None else group.group_name
        loss = cross_entropy(logits, target, float(label_smoothing), ignore_idx, name)[0]
    else:
        loss = unseen(_CrossEntropy.apply, logits, target, float(label_smoothing), ignore_idx, group)
    if reduce_loss:
        return loss.sum() / (target != ignore_idx).sum().clamp_min(1)
    return loss.view(inp.shape[:-1])
