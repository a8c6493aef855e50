"""Packed sequences and windows on a GPU, by torch's FlashAttention for sequences of different lengths.

That kernel takes sequences with no gaps between them, and lays each diagonal through the last query and key.
It writes nothing to tokens behind the last sequence, in its result or in its gradients.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8 import _compat
from distfp8.attention.dropout import Dropout, draw_seed, seeded
from distfp8.attention.masks import Window, decided
from distfp8.attention.sequences import Segments, locate
from distfp8.parallel.differentiable import own_result


def has_kernel(query: Tensor) -> bool:
    return query.is_cuda and query.dtype in (torch.bfloat16, torch.float16)


def _capability(query: Tensor) -> tuple[int, int]:
    """Fake tensors on a machine with no GPU count as Hopper's."""
    if not (query.is_cuda and torch.cuda.is_available()):
        return 9, 0
    gpu = torch.cuda.get_device_properties(query.device)
    return gpu.major, gpu.minor


def _is_within_limits(query: Tensor, probability: float) -> bool:
    """Those that `scaled_dot_product_attention` checks before it chooses this kernel."""
    (major, minor), channels = _capability(query), query.shape[-1]
    has_little_shared_memory = major == 12 or (major == 8 and minor > 0)
    needs_much_shared_memory = channels > 192 and (channels <= 224 or probability > 0)
    return (
        major >= 8
        and channels <= 256
        and probability < 1
        and not (has_little_shared_memory and needs_much_shared_memory)
    )


def takes(query: Tensor, dropout: Dropout) -> bool:
    if not (has_kernel(query) and _is_within_limits(query, dropout.probability)):
        return False
    if torch.compiler.is_exporting():
        return False
    # A graph can neither seed a generator, nor ask which kernels are allowed.
    if torch.compiler.is_compiling():
        return not dropout.probability or dropout.rank is None
    return torch.backends.cuda.flash_sdp_enabled()


class _ZeroGradient(torch.autograd.Function):
    """Backward clears the rows that the kernel has left unwritten."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, is_unwritten: Tensor) -> Tensor:
        ctx.save_for_backward(is_unwritten)
        return own_result(heads.view_as(heads))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.masked_fill(ctx.saved_tensors[0], 0), None


def _cumulative(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _without_gaps(
    heads: list[Tensor], starts: Tensor, cumulative: Tensor, rows: int, has_gaps: bool
) -> list[Tensor]:
    """The runs from `starts`, one after another, in a buffer of `rows`."""
    index, number = locate(cumulative, rows)
    is_behind = number == len(starts)
    if has_gaps:
        number = number.clamp(max=len(starts) - 1)
        source = torch.where(is_behind, index % len(heads[0]), starts[number] + index - cumulative[number])
        heads = [each.index_select(0, source) for each in heads]
    return [_ZeroGradient.apply(each, is_behind[:, None, None]) for each in heads]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    window: Window,
    longest: tuple[int, int],
    scale: float | None,
    dropout: Dropout,
    has_gaps: bool,
    is_full: bool,
    uses_of_a_key: int,
) -> Tensor:
    """Heads are [tokens, heads, channels]. If `is_full`, every token is real and in one segment.

    Unless the window is open, a segment's last query and key must lie on its diagonal. Under context
    parallelism each key has two uses, and keys behind the diagonal are cut off.
    """
    query_start, query_count, key_start, key_count, diagonal = segments
    if uses_of_a_key > 1:
        key_count = key_count if window.is_open else (diagonal + query_count).clamp(min=0).minimum(key_count)
    query_ends, key_ends, (tokens, _, channels) = (
        _cumulative(query_count),
        _cumulative(key_count),
        query.shape,
    )
    if not is_full:
        (query,) = _without_gaps([query], query_start, query_ends, tokens, has_gaps)
        key, value = _without_gaps([key, value], key_start, key_ends, uses_of_a_key * len(key), has_gaps)
    heads = [F.pad(each, (0, -channels % 8)) if channels % 8 else each for each in (query, key, value)]
    heads = [each if each.stride(-1) == 1 else each.contiguous() for each in heads]
    draws = dropout.probability and dropout.rank is not None
    with seeded(query.device, draw_seed(dropout.rank or 0)) if draws else contextlib.nullcontext():
        context = _compat.flash_attention(
            *heads,
            query_ends,
            key_ends,
            # At 1 the kernel may ignore `query_ends` and take one query a sequence. At 0 it cannot launch.
            max(longest[0], 2),
            max(longest[1], 2),
            dropout.probability,
            decided(window.is_causal),
            False,
            scale=channels**-0.5 if scale is None else scale,
            window_size_left=window.before,
            window_size_right=window.after,
        )[0][..., :channels]
    if is_full:
        return context
    index, number = locate(query_start, tokens)
    place = index - query_start[number]
    is_real = place < query_count[number]
    if has_gaps:
        context = context.index_select(0, torch.where(is_real, query_ends[number] + place, index))
    return context.masked_fill(~is_real[:, None, None], 0)
