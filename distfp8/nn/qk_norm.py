"""Norms over each head of the queries and the keys."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.linear.fusion import fused
from distfp8.linear.steps import NormStep
from distfp8.nn.norms import LayerNorm, RMSNorm, checked_eps
from distfp8.parallel.differentiable import sum_gradient


class _OverHeads:
    def forward(self: Any, inp: Tensor, heads_split_over: ProcessGroup | None = None) -> Tensor:
        # Each rank sees only its own heads, with or without sequence parallelism.
        settings, weight, bias = self._step()
        bias = None if bias is None else sum_gradient(bias, heads_split_over)
        return fused(inp, NormStep(settings, sum_gradient(weight, heads_split_over), bias))


class HeadLayerNorm(_OverHeads, LayerNorm):
    pass


class HeadRMSNorm(_OverHeads, RMSNorm):
    pass


class HeadL2Norm(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = checked_eps(eps)

    def forward(self, inp: Tensor, heads_split_over: ProcessGroup | None = None) -> Tensor:
        wide = inp.to(torch.promote_types(inp.dtype, torch.float32))
        return (wide * (wide.square().sum(-1, keepdim=True) + self.eps).rsqrt()).to(inp.dtype)


def make_qk_norm(kind: str, channels: int, eps: float, dtype: Any, device: Any) -> nn.Module:
    if kind == "L2Normalization":
        return HeadL2Norm(eps)
    if kind not in ("RMSNorm", "LayerNorm"):
        raise ValueError(
            f"qk_norm_type must be None, 'RMSNorm', 'LayerNorm' or 'L2Normalization', not {kind!r}"
        )
    norm = HeadRMSNorm if kind == "RMSNorm" else HeadLayerNorm
    return norm(channels, eps, dtype=dtype, device=device)
