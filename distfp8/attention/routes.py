"""Chooses among torch's attention kernels. Heads are [tokens, batch, heads, channels], with any strides."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8.attention import chunked, varlen
from distfp8.attention.dense import attention, masked_attention
from distfp8.attention.dropout import Dropout
from distfp8.attention.masks import Window, decided
from distfp8.attention.sequences import Sequences, batched, require, segments_of, visible_keys


class Problem(NamedTuple):
    """All that attention needs besides the heads."""

    window: Window
    # True hides a key.
    mask: Tensor | None
    # Of the queries and of the keys. None if each row of the batch is one whole sequence.
    sequences: tuple[Sequences, Sequences] | None
    # Whether each sequence has as many queries as keys.
    is_square: bool
    scale: float | None
    dropout: Dropout
    # Under context parallelism by all-gather, the queries are this rank's and the keys those of all.
    rank: int = 0
    ranks: int = 1


def attend(query: Tensor, key: Tensor, value: Tensor, problem: Problem) -> Tensor:
    channels, width = query.shape[-1], value.shape[-1]
    if not (query.numel() and key.numel()):
        zero = query[:0].sum() + key[:0].sum() + value[:0].sum()
        return zero.to(query.dtype).expand(*query.shape[:-1], width).contiguous()
    if channels == width:
        return _attend(query, key, value, problem)
    # Kernels with linear memory need equal sizes, and zeros change nothing.
    widest, scale = max(channels, width), channels**-0.5 if problem.scale is None else problem.scale
    heads = [
        each if each.shape[-1] == widest else F.pad(each, (0, widest - each.shape[-1]))
        for each in (query, key, value)
    ]
    return _attend(heads[0], heads[1], heads[2], problem._replace(scale=scale))[..., :width]


def _attend(query: Tensor, key: Tensor, value: Tensor, problem: Problem) -> Tensor:
    window, mask, sequences, _, scale, dropout, _, ranks = problem
    # Views. The fused kernels take these strides, and give their results the same.
    heads = query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3), value.permute(1, 2, 0, 3)
    is_causal = (
        window.is_causal
        and ranks == 1
        and mask is None
        and (not window.bottom_right or len(query) == len(key))
    )
    # With dropout, the CPU's only kernel keeps all its probabilities.
    keeps_square = dropout.probability and query.is_cpu and len(query) > chunked.QUERIES_A_CHUNK
    if sequences is None and window.is_open and mask is not None:
        context = masked_attention(*heads, ~mask, scale, dropout)
    elif sequences is None and (window.is_open or is_causal) and not keeps_square:
        context = attention(*heads, None, decided(is_causal), scale, dropout)
    elif mask is None and _suits_varlen(query, key, problem):
        return _attend_varlen(query, key, value, problem)
    elif mask is None:
        context = chunked.attend_in_chunks(*heads, *_ranges(query, key, problem), scale, dropout)
    else:
        context = chunked.attend_in_ranges(*heads, *_ranges(query, key, problem), mask, scale, dropout)
    return context.permute(2, 0, 1, 3)


def _whole_rows(query: Tensor, key: Tensor, batch: int, ranks: int) -> tuple[Sequences, Sequences]:
    return batched(batch, ranks * len(query), query.device), batched(batch, len(key), key.device)


def _ranges(query: Tensor, key: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    """For each row of the batch, or one for all, the range of keys that each query sees."""
    rows = 1 if problem.sequences is None else query.shape[1]
    sequences = problem.sequences or _whole_rows(query, key, 1, problem.ranks)
    segments = segments_of(*sequences, problem.window, problem.rank, problem.ranks)
    first, end = visible_keys(segments, problem.window, rows * len(query))
    row_starts = torch.arange(rows, device=key.device)[:, None] * len(key)
    return first.view(rows, -1) - row_starts, end.view(rows, -1) - row_starts


def _suits_varlen(query: Tensor, key: Tensor, problem: Problem) -> bool:
    window = problem.window
    if window.after == 0:
        has_its_diagonal = window.bottom_right or problem.is_square
    else:
        has_its_diagonal = problem.is_square and problem.ranks == 1
    return varlen.takes(query, problem.dropout) and (window.is_open or has_its_diagonal)


def _attend_varlen(query: Tensor, key: Tensor, value: Tensor, problem: Problem) -> Tensor:
    window, (tokens, batch, *_), is_split = problem.window, query.shape, problem.ranks > 1
    queries, keys = problem.sequences or _whole_rows(query, key, batch, problem.ranks)
    if (
        problem.sequences is not None
        and queries is not keys
        and not (window.is_open or (window.bottom_right and window.after == 0))
    ):
        require(
            queries.lengths == keys.lengths,
            "cu_seqlens_q and cu_seqlens_kv differ, so attention_type must be 'cross'",
        )
    heads = [each.transpose(0, 1).flatten(0, 1) for each in (query, key, value)]
    context = varlen.attend(
        heads[0],
        heads[1],
        heads[2],
        segments_of(queries, keys, window, problem.rank, problem.ranks),
        window,
        (min(queries.longest, tokens), keys.longest),
        problem.scale,
        problem.dropout,
        has_gaps=is_split or queries.has_gaps or keys.has_gaps,
        is_full=problem.sequences is None and not is_split,
        uses_of_a_key=2 if is_split else 1,
    )
    return context.unflatten(0, (batch, tokens)).transpose(0, 1)
