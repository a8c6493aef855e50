"""Attention from its definition: one sequence at a time, on one rank, in fp64."""

import itertools
import math
from typing import NamedTuple

import torch


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def one_sequence(query, key, value, mask_type, window, scale=None):
    """Each is [tokens, heads, channels]."""
    before, after = window or (-1, -1)
    after = 0 if "causal" in mask_type else after
    shift = 0 if mask_type in ("causal", "padding_causal") else len(key) - len(query)
    distance = torch.arange(len(key)) - torch.arange(len(query))[:, None] - shift
    visible = ((distance >= -before) | (before < 0)) & ((distance <= after) | (after < 0))
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    weights = (
        torch.einsum("qhc,khc->hqk", query, key) * (scale or 1 / math.sqrt(query.shape[2]))
    ).exp() * visible
    return torch.einsum("hqk,khc->qhc", weights / weights.sum(-1, keepdim=True).clamp(min=1e-300), value)


class Batch(NamedTuple):
    """Sequences with `lengths` real tokens in places of `slots`, and `behind` more tokens after them."""

    lengths: tuple
    slots: tuple
    behind: int = 0

    @property
    def tokens(self):
        return sum(self.slots) + self.behind

    def real(self):
        starts = cumulative(self.slots).tolist()
        return [slice(start, start + length) for start, length in zip(starts, self.lengths, strict=False)]

    def tokens_of(self, rank, ranks):
        """Transformer Engine's order."""
        *sequences, behind = torch.arange(self.tokens).split([*self.slots, self.behind])
        if ranks == 1:
            return torch.arange(self.tokens)
        chunks = [
            each.view(2 * ranks, len(each) // (2 * ranks))[[rank, -1 - rank]].flatten() for each in sequences
        ]
        return torch.cat([*chunks, behind.view(ranks, self.behind // ranks)[rank]])


def attention(query, key, value, queries, keys, mask_type, window, scale=None):
    """Padding gives zeros."""
    context = (query.sum() + key.sum() + value.sum()) * query.new_zeros(*query.shape[:2], value.shape[2])
    for own, other in zip(queries.real(), keys.real(), strict=True):
        context[own] = one_sequence(query[own], key[other], value[other], mask_type, window, scale)
    return context


class _Unwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, heads, end):
        ctx.end = end
        return heads.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.index_fill(0, torch.arange(ctx.end, len(gradient)), math.nan), None


def flash_attention(
    query,
    key,
    value,
    ends_q,
    ends_k,
    max_q,
    max_k,
    dropout,
    causal,
    debug,
    *,
    scale,
    window_size_left,
    window_size_right,
):
    """What torch's GPU kernel takes and gives, with NaN wherever that leaves memory unwritten."""
    assert query.dim() == 3 and key.shape == value.shape and query.shape[2] == key.shape[2] <= 256
    assert query.shape[2] % 8 == 0 and query.shape[1] % key.shape[1] == 0 and not (dropout or debug)
    # At 1, grouped queries are read as one a sequence. At 0, backward has an empty grid.
    assert max_q > 1 and max_k > 0
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    for ends, longest, heads in ((ends_q, max_q, query), (ends_k, max_k, key)):
        assert ends.dtype == torch.int32 and ends.is_contiguous() and ends.shape == ends_q.shape
        assert ends[0] == 0 <= ends.diff().min() and ends.diff().max() <= longest and ends[-1] <= len(heads)
    batches = [Batch(*[tuple(ends.diff().tolist())] * 2) for ends in (ends_q, ends_k)]
    heads = [
        _Unwritten.apply(each.double(), batches[index > 0].tokens)
        for index, each in enumerate((query, key, value))
    ]
    window = window_size_left, 0 if causal else window_size_right
    context = attention(*heads, *batches, "no_mask", window, scale)
    return [context.index_fill(0, torch.arange(batches[0].tokens, len(query)), math.nan).to(query.dtype)]
