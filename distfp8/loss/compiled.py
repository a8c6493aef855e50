"""Cross-entropy in a compiled graph: operators that run the passes of eager mode."""

from typing import Any

import torch
from torch import Tensor

from distfp8._compat import group_named
from distfp8.compile.backward import register_backward
from distfp8.compile.effects import TAGS
from distfp8.loss import passes


@torch.library.custom_op("distfp8::cross_entropy", mutates_args=(), tags=TAGS)
def cross_entropy(
    logits: Tensor, target: Tensor, smoothing: float, ignored: int, group: str | None
) -> tuple[Tensor, Tensor]:
    loss, log_sum = passes.forward(logits, target, smoothing, ignored, group_named(group))
    return loss, log_sum.clone()


@torch.library.custom_op("distfp8::cross_entropy_backward", mutates_args=(), tags=TAGS)
def _backward(
    dloss: Tensor,
    log_sum: Tensor,
    logits: Tensor,
    target: Tensor,
    smoothing: float,
    ignored: int,
    group: str | None,
) -> Tensor:
    return passes.backward(logits, target, log_sum, dloss, smoothing, ignored, group_named(group))


@cross_entropy.register_fake
def _(logits: Tensor, target: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(target, dtype=torch.float32), torch.empty_like(target, dtype=torch.float32)


_backward.register_fake(lambda dloss, log_sum, logits, *_: logits.new_empty(logits.shape))
register_backward(cross_entropy, _backward, lambda inputs, output: (output[1], *inputs))
