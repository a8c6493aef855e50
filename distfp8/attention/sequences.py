"""Where sequences lie among the tokens, whole or split for context parallelism. Nothing waits for a GPU.

Under context parallelism (CP) each sequence is cut into two chunks for each rank. Rank r holds chunk r, and
then the one that is r from the end, so that all ranks have as much causal work.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8._compat import assert_async
from distfp8.attention.masks import Window


def is_readable(tensor: Tensor) -> bool:
    """Whether the host has its values."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu


def require(holds: Tensor, problem: str) -> None:
    if not is_readable(holds):
        assert_async(holds.all(), problem)
    elif not holds.all():
        raise ValueError(problem)


class Sequences(NamedTuple):
    """Sequence i has the tokens from `offsets[i]` to `offsets[i + 1]`. The first `lengths[i]` are real."""

    offsets: Tensor
    lengths: Tensor
    # An upper limit.
    longest: int
    # Whether a sequence may have padding behind it.
    has_gaps: bool


def _check_cumulative(name: str, cu_seqlens: object, like: Tensor | None, device: torch.device) -> Tensor:
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype != torch.int32:
        found = cu_seqlens.dtype if isinstance(cu_seqlens, Tensor) else type(cu_seqlens).__name__
        raise TypeError(f"{name} must be a tensor of torch.int32, not {found}")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2 or (like is not None and cu_seqlens.shape != like.shape):
        wanted = "[sequences + 1]" if like is None else list(like.shape)
        raise ValueError(f"{name} must have the shape {wanted}, not {list(cu_seqlens.shape)}")
    if cu_seqlens.device != device:
        raise ValueError(f"{name} is on {cu_seqlens.device}, but the tokens on {device}")
    require((cu_seqlens[0] == 0) & (cu_seqlens.diff() >= 0), f"{name} must start at 0 and never fall")
    return cu_seqlens


def batched(
    batch: int, length: int, device: torch.device, name: str = "", cu_seqlens: Tensor | None = None
) -> Sequences:
    """`batch` rows of `length` tokens, one after another. `cu_seqlens` sums their real lengths."""
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
    if cu_seqlens is None:
        return Sequences(offsets, offsets.diff(), length, False)
    lengths = _check_cumulative(name, cu_seqlens, offsets, device).diff()
    require(lengths <= length, f"{name} has a sequence that is longer than the input's")
    return Sequences(offsets, lengths, length, True)


def without_padding(mask: Tensor, batch: int, queries: int, keys: int) -> tuple[Sequences, Sequences]:
    """Rows that end at the last query and key that `mask` does not hide. The counts are of all CP ranks."""
    if mask.shape[2] not in (1, queries):
        raise ValueError("a mask with one rank's queries cannot tell where they end: pass cu_seqlens instead")

    def rows(is_real: Tensor, length: int) -> Sequences:
        counts = is_real * torch.arange(1, length + 1, dtype=torch.int32, device=mask.device)
        lengths = counts.amax(1).expand(batch)
        return batched(batch, length, mask.device)._replace(lengths=lengths, has_gaps=True)

    visible = ~mask.all(1)
    return rows(visible.any(2), queries), rows(visible.any(1), keys)


def packed(
    tokens: int,
    device: torch.device,
    name: str,
    cu_seqlens: Tensor | None,
    padded: Tensor | None,
    longest: int | Tensor | None,
    ranks: int,
) -> Sequences:
    """`tokens` counts those of all `ranks` of CP."""
    if cu_seqlens is None:
        raise ValueError(f"packed sequences (thd) need {name}")
    offsets = _check_cumulative(name, cu_seqlens, None, device)
    lengths = offsets.diff()
    if padded is not None:
        offsets = _check_cumulative(f"{name}_padded", padded, cu_seqlens, device)
        require(lengths <= offsets.diff(), f"a sequence of {name} is longer than its place in {name}_padded")
    require(offsets[-1] <= tokens, f"{name} counts more tokens than there are")
    if isinstance(longest, Tensor) and is_readable(longest):
        longest = int(longest)
    if longest is not None:
        require(
            lengths <= longest,
            f"a sequence of {name} is longer than {name.replace('cu_seqlens', 'max_seqlen')}",
        )
    if ranks > 1:
        problem = f"context parallelism needs each sequence of {name} padded to a multiple of {2 * ranks}"
        require(offsets % (2 * ranks) == 0, problem)
    limit = tokens if longest is None or isinstance(longest, Tensor) else int(longest)
    return Sequences(offsets, lengths, limit, padded is not None)


def locate(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's number, and that of the last run that starts at or before it. `starts` begins with 0."""
    index = torch.arange(tokens, dtype=starts.dtype, device=starts.device)
    # Not `right=True`: on a GPU, torch 2.11's inductor searches a view wrongly, and optimizes a copy away.
    return index, torch.searchsorted(starts - 1, index) - 1


def positions(sequences: Sequences, tokens: int, ranks: int) -> tuple[Tensor, Tensor]:
    """For the `tokens` of each rank: [ranks, tokens] places in their sequence, and where that starts."""
    offsets = sequences.offsets
    index, number = locate(offsets // ranks, tokens)
    start = offsets[number]
    place, rank = index - start // ranks, torch.arange(ranks, device=offsets.device)[:, None]
    if ranks == 1:
        return place[None], start
    chunk = torch.cat((offsets.diff() // (2 * ranks), offsets.new_zeros(1)))[number]
    chunks_before = torch.where(place < chunk, rank, 2 * ranks - 2 - rank)
    # Tokens behind the last sequence follow each other rank by rank.
    behind = (number == len(offsets) - 1) * rank * (tokens - offsets[-1] // ranks)
    return place + chunks_before * chunk + behind, start


class Segments(NamedTuple):
    """Runs of neighbouring queries, each with the keys of its sequence. Every field has a value a run."""

    query_start: Tensor
    query_count: Tensor
    key_start: Tensor
    key_count: Tensor
    # The key that lies on the diagonal of the run's first query.
    diagonal: Tensor


def segments_of(queries: Sequences, keys: Sequences, window: Window, rank: int, ranks: int) -> Segments:
    """For the queries of `rank`, and the keys of all `ranks`."""
    shift = keys.lengths - queries.lengths if window.bottom_right else torch.zeros_like(keys.lengths)
    if ranks == 1:
        return Segments(queries.offsets[:-1], queries.lengths, keys.offsets[:-1], keys.lengths, shift)
    chunk, halves = queries.offsets.diff() // (2 * ranks), []
    for half, number in enumerate((rank, 2 * ranks - 1 - rank)):
        start, first = queries.offsets[:-1] // ranks + half * chunk, number * chunk
        count = (queries.lengths - first).clamp(min=0).minimum(chunk)
        halves.append((start, count, keys.offsets[:-1], keys.lengths, first + shift))
    return Segments(*[torch.stack(pair, 1).flatten() for pair in zip(*halves, strict=True)])


def visible_keys(segments: Segments, window: Window, tokens: int) -> tuple[Tensor, Tensor]:
    """For each query, the first key that it sees and the one after the last. Padding sees none."""
    index, number = locate(segments.query_start, tokens)
    query_start, query_count, key_start, key_count, diagonal = (field[number] for field in segments)
    diagonal = diagonal + index - query_start
    first = torch.zeros_like(diagonal) if window.before < 0 else (diagonal - window.before).clamp(min=0)
    end = key_count if window.after < 0 else (diagonal + window.after + 1).minimum(key_count)
    return key_start + first, key_start + torch.where(
        index - query_start < query_count, end.maximum(first), first
    )
