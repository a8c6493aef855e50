"""AdamW and its learning-rate schedule."""

import math

from torch import nn

from distfp8.optim import AdamW
from distfp8.train.config.schema import OptimConfig


def build_optimizer(model: nn.Module, optim: OptimConfig) -> AdamW:
    """Matrices decay; norm weights do not."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return AdamW(
        groups,
        optim.lr,
        (optim.beta1, optim.beta2),
        optim.eps,
        master_weights=optim.master_weights,
        moments=optim.moments,
        fp8_weights=optim.fp8_weights,
    )


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """A linear rise to `lr` at the last warm-up step, then a half cosine that ends at the last step."""
    done = step + 1
    if done <= optim.warmup_steps:
        return optim.lr * done / optim.warmup_steps
    height = (1 + math.cos(math.pi * (done - optim.warmup_steps) / (steps - optim.warmup_steps))) / 2
    return optim.lr * (optim.final_lr_ratio + (1 - optim.final_lr_ratio) * height)
