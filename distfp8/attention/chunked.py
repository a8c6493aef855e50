"""Attention in which each query sees its own range of keys, on any device and in any dtype.

Queries go to torch's kernel a chunk at a time, under a mask that backward makes again. So memory is linear
in the tokens.
"""

import torch
import torch.utils.checkpoint
from torch import Tensor

from distfp8.attention.dense import masked_attention
from distfp8.attention.dropout import Dropout
from distfp8.attention.sequences import is_readable

QUERIES_A_CHUNK = 512


def attend_in_ranges(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    end: Tensor,
    hidden: Tensor | None,
    scale: float | None,
    dropout: Dropout,
) -> Tensor:
    """One call. Heads are [batch, heads, tokens, channels], and `first` and `end` [batch or 1, queries]."""
    index = torch.arange(key.shape[2], device=key.device)
    visible = (index >= first[:, None, :, None]) & (index < end[:, None, :, None])
    return masked_attention(
        query, key, value, visible if hidden is None else visible & ~hidden, scale, dropout
    )


def _chunk_sizes(tokens: int) -> list[int]:
    """Their number is a power of two, because each number needs a compiled graph of its own."""
    count = 1
    while count * QUERIES_A_CHUNK < tokens:
        count *= 2
    size = tokens // count
    return [size] * (count - 1) + [tokens - (count - 1) * size]


def attend_in_chunks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    end: Tensor,
    scale: float | None,
    dropout: Dropout,
) -> Tensor:
    if query.shape[2] <= QUERIES_A_CHUNK:
        return attend_in_ranges(query, key, value, first, end, None, scale, dropout)
    results, sizes = [], _chunk_sizes(query.shape[2])
    parts = query.split(sizes, 2), first.split(sizes, 1), end.split(sizes, 1)
    for queries, firsts, ends in zip(*parts, strict=True):
        low, high = _keys_in_reach(firsts, ends, key.shape[2])
        arguments = (
            queries,
            key[:, :, low:high],
            value[:, :, low:high],
            firsts - low,
            ends - low,
            None,
            scale,
            dropout,
        )
        if torch.is_grad_enabled():
            results.append(
                torch.utils.checkpoint.checkpoint(attend_in_ranges, *arguments, use_reentrant=False)
            )
        else:
            results.append(attend_in_ranges(*arguments))
    return torch.cat(results, 2)


def _keys_in_reach(first: Tensor, end: Tensor, keys: int) -> tuple[int, int]:
    """All keys, where the host would have to wait for the answer."""
    if not is_readable(first):
        return 0, keys
    sees_some = first < end
    return (int(first[sees_some].min()), int(end[sees_some].max())) if sees_some.any() else (0, 1)
