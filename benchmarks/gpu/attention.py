"""Each route of DotProductAttention, forward and backward, beside torch's causal attention on one row."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import distfp8
from distfp8.bench.passes import Pass
from harness.timing import Row, peak_megabytes, race

BASELINE = "scaled_dot_product_attention, causal"


def _contenders(tokens: int, heads: int, channels: int, device: str) -> dict[str, Pass]:
    def inputs(key_size: int, value_size: int, groups: int) -> list[torch.Tensor]:
        shapes = (heads, key_size), (groups, key_size), (groups, value_size)
        return [
            torch.randn(tokens, *shape, dtype=torch.bfloat16, device=device, requires_grad=True)
            for shape in shapes
        ]

    def theirs() -> object:
        rows = [each.transpose(0, 1)[None] for each in grouped]
        return torch.autograd.grad(
            F.scaled_dot_product_attention(*rows, is_causal=True, enable_gqa=True).sum(), grouped
        )

    def ours(leaves: list[torch.Tensor], **options: object) -> Pass:
        sizes, is_packed = (leaves[1].shape[2], leaves[2].shape[2]), "cu_seqlens_q" in options
        module = distfp8.DotProductAttention(
            heads, sizes, leaves[1].shape[1], qkv_format="thd" if is_packed else "sbhd"
        )
        return lambda: torch.autograd.grad(
            module(*(each if is_packed else each[:, None] for each in leaves), **options).sum(), leaves
        )

    grouped, eighth = inputs(channels, channels, heads // 4), tokens // 8
    eighths = torch.arange(9, dtype=torch.int32, device=device)
    packed = {"cu_seqlens_q": eighths * eighth, "max_seqlen_q": eighth}
    padded = packed | {"cu_seqlens_q": eighths * (eighth - 1), "cu_seqlens_q_padded": eighths * eighth}
    return {
        BASELINE: theirs,
        "causal": ours(grouped),
        "a window of an eighth": ours(grouped, window_size=(eighth, 0)),
        "8 packed sequences": ours(grouped, **packed),
        "8 packed sequences, padded": ours(grouped, **padded),
        "causal, keys 1.5 times as wide as values": ours(inputs(3 * channels // 2, channels, heads)),
        "causal, with a mask": ours(
            grouped, attention_mask=torch.zeros(1, 1, 1, tokens, dtype=torch.bool, device=device)
        ),
    }


def measure(device: str, toy: bool) -> Iterator[Row]:
    tokens, heads, channels = (16, 4, 8) if toy else (16384, 32, 128)
    passes = _contenders(tokens, heads, channels, device)
    seconds = race(passes, device, *((1, 1) if toy else (2, 3)))
    for name, run in passes.items():
        yield {
            "attention": name,
            "tokens": tokens,
            "ms": seconds[name] * 1e3,
            "speed-up": seconds[BASELINE] / seconds[name],
            "peak MiB": math.nan if math.isnan(seconds[name]) else peak_megabytes(run, device),
        }
