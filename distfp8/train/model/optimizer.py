"""AdamW and its learning-rate schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.train.config.schema import OptimConfig


class AdamW(torch.optim.AdamW):
    """Hands the kernel FSDP2's local shards. Given DTensors, torch 2.11 leaks host memory in every step."""

    def _init_group(self, group: dict[str, Any], *operands: list[Tensor]) -> Any:  # type: ignore[override]
        has_complex = super()._init_group(group, *operands)
        for tensors in operands:
            tensors[:] = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
        return has_complex


def build_optimizer(model: nn.Module, optim: OptimConfig) -> torch.optim.AdamW:
    """Matrices decay; norm weights do not."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr=optim.lr, betas=(optim.beta1, optim.beta2), eps=optim.eps, fused=True)


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """A linear rise to `lr` at the last warm-up step, then a half cosine that ends at the last step."""
    done = step + 1
    if done <= optim.warmup_steps:
        return optim.lr * done / optim.warmup_steps
    height = (1 + math.cos(math.pi * (done - optim.warmup_steps) / (steps - optim.warmup_steps))) / 2
    return optim.lr * (optim.final_lr_ratio + (1 - optim.final_lr_ratio) * height)
