"""A Llama layer in plain PyTorch, which the benchmarks compare with, and ours of the same shape."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import distfp8

EPS = 1e-5


class Shape(NamedTuple):
    hidden: int
    ffn: int
    heads: int
    kv_heads: int

    @property
    def channels(self) -> int:
        return self.hidden // self.heads


LLAMA_3_8B = Shape(4096, 14336, 32, 8)


class PlainMLP(nn.Module):
    def __init__(self, shape: Shape, norm: type[nn.RMSNorm] = nn.RMSNorm) -> None:
        super().__init__()
        self.norm = norm(shape.hidden, EPS)
        self.gate, self.up = (nn.Linear(shape.hidden, shape.ffn, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.ffn, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PlainLayer(nn.Module):
    """Takes `[batch, sequence, hidden]`, and the cosines and sines of RoPE's angles."""

    def __init__(self, shape: Shape, norm: type[nn.RMSNorm] = nn.RMSNorm) -> None:
        super().__init__()
        self.channels, self.norm, self.mlp = shape.channels, norm(shape.hidden, EPS), PlainMLP(shape, norm)
        widths = (shape.hidden, *[shape.channels * shape.kv_heads] * 2)
        self.q, self.k, self.v = (nn.Linear(shape.hidden, width, bias=False) for width in widths)
        self.proj = nn.Linear(shape.hidden, shape.hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, self.channels)) for layer in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat((-t.chunk(2, -1)[1], t.chunk(2, -1)[0]), -1) * sin for t in (q, k))
        heads = (t.transpose(1, 2) for t in (q, k, v))
        context = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.proj(context.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def our_layer(shape: Shape, **options: Any) -> distfp8.TransformerLayer:
    llama: dict[str, Any] = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
    return distfp8.TransformerLayer(*shape, EPS, 0.0, 0.0, **llama, **options)


def rope(shape: Shape, length: int, device: str = "cpu") -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The angles for our layer, and their bf16 cosines and sines for the plain one."""
    angles = distfp8.RotaryPositionEmbedding(shape.channels)(length).to(device)
    return angles, (angles[:, 0].cos().bfloat16(), angles[:, 0].sin().bfloat16())
