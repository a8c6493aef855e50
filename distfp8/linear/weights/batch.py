"""Casts many weights again into the copies that they have, with one amax reduction for each process group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.parallel.collectives import all_reduce_max
from distfp8.parallel.layout import Experts, Layout
from distfp8.quantization.plan import Cast, Reach, Uses
from distfp8.scaling.requests import Copies
from distfp8_kernels import PER_TENSOR, Block, QuantizedMatrix, aligned
from distfp8_kernels.multi_cast import multi_amax, multi_cast
from distfp8_kernels.multi_cast_jobs import CastJob

_Groups = tuple[ProcessGroup, ...]


class Recast(NamedTuple):
    """A weight's rows as its layer takes them, and the copies that the casts of `uses` have made of it."""

    weight: Sequence[Tensor]
    uses: Uses
    copies: Copies
    layout: Layout
    experts: Experts | None = None
    amax_group: ProcessGroup | None = None
    # A delayed scale for each expert.
    scale: Tensor | None = None
    # The values are rounded to this first.
    dtype: torch.dtype | None = None


def fits_batch(weight: Sequence[Tensor], uses: Uses, has_experts: bool) -> bool:
    """A launch takes each part and each expert as a matrix of its own, so no block may lie across two."""
    sides = [side for cast in uses if isinstance(cast, Cast) for side in cast.block if side is not None]
    if any(1 not in part.stride()[-2:] for part in weight):
        return False
    if has_experts:
        return all(cast.block.cols is None or cast.block.cols >= 16 for cast in uses)  # type: ignore[union-attr]
    return not any(len(part) % max(16, *sides, 1) for part in weight[:-1])


class _Amax(NamedTuple):
    """A grid for each expert, at `start` in the message for `groups`."""

    groups: _Groups
    start: int
    shape: tuple[int, int, int]


class WeightBatch:
    """For weights on one device. The ranks of a group list the weights that they share in the same order."""

    def __init__(self, recasts: Sequence[Recast]) -> None:
        self._lengths: dict[_Groups, int] = defaultdict(int)
        places = [self._reserve_both(recast) for recast in recasts]
        device = recasts[0].weight[0].device
        self._amax = torch.zeros(sum(self._lengths.values()), dtype=torch.float32, device=device)
        self._messages = dict(
            zip(self._lengths, self._amax.split(list(self._lengths.values())), strict=False)
        )
        grids = [[place and self._grids(place) for place in pair] for pair in places]
        # For each weight under delayed scaling, what its history is to record.
        self.recorded = [
            None if recast.scale is None else pair[0].view(-1)  # type: ignore[union-attr]
            for recast, pair in zip(recasts, grids, strict=True)
        ]
        jobs = [job for recast, pair in zip(recasts, grids, strict=True) for job in _jobs(recast, *pair)]  # type: ignore[arg-type]
        self._measure = multi_amax([job.measurement for job in jobs if job.has_amax and job.scale is None])
        self._cast = multi_cast(jobs)

    def run(self) -> None:
        if len(self._amax):
            self._amax.zero_()
        self._measure()
        for groups, message in self._messages.items():
            for group in groups:
                all_reduce_max(message, group)
        self._cast()

    def _reserve_both(self, recast: Recast) -> tuple[_Amax | None, _Amax | None]:
        first = self._reserve(recast, False)
        if recast.copies.columnwise is None:
            return first, None
        is_shared = recast.uses.rowwise == recast.uses.columnwise and _cast(recast, False).is_symmetric
        return first, first if is_shared else self._reserve(recast, True)

    def _reserve(self, recast: Recast, columnwise: bool) -> _Amax | None:
        cast, experts = _cast(recast, columnwise), recast.experts or Experts(1)
        if None not in cast.block or cast.source == "static":
            return None
        rows = sum(part.shape[:-1].numel() for part in recast.weight) // experts.local
        grid = cast.block_over_tensor(columnwise).grid(rows, recast.weight[0].shape[-1])
        groups, size = _process_groups(recast, cast, columnwise), experts.local * grid[0] * grid[1]
        # Ranks that hold other experts fill other places.
        rank, ranks = (experts.ep_rank, experts.ep_size) if recast.amax_group in groups else (0, 1)
        start = self._lengths[groups] + rank * size
        self._lengths[groups] += ranks * size
        return _Amax(groups, start, (experts.local, *grid))

    def _grids(self, place: _Amax) -> Tensor:
        count, rows, cols = place.shape
        return self._messages[place.groups].narrow(0, place.start, count * rows * cols).view(place.shape)


def _cast(recast: Recast, columnwise: bool) -> Cast:
    cast = recast.uses[columnwise]
    assert isinstance(cast, Cast)
    return cast


def _process_groups(recast: Recast, cast: Cast, columnwise: bool) -> _Groups:
    """Those over which the layer itself would reduce this amax."""
    if cast.source == "delayed":
        return ()
    layout = recast.layout
    wide = recast.amax_group if cast.block == PER_TENSOR and cast.reach == Reach.GROUP else None
    spans_tp = cast.reach >= Reach.TP and cast.reduces(columnwise, layout.split_axes.get("weight"))
    narrow = layout.group if spans_tp and not layout.lies_within(wide) else None
    return tuple(group for group in (narrow, wide) if group is not None)


def _jobs(recast: Recast, row_amax: Tensor | None, column_amax: Tensor | None) -> Iterator[CastJob]:
    matrices = [matrix for part in recast.weight for matrix in (part.unbind() if part.dim() == 3 else [part])]
    rowwise, columnwise = (_by_expert(copy) for copy in recast.copies)
    first, second = _cast(recast, False), _cast(recast, True)
    scales = [_given_scales(recast, cast, len(rowwise)) for cast in (first, second)]
    expert = top = 0
    for x in matrices:
        rows = slice(top, top + len(x))
        row_job = CastJob(
            x, first.rule, _rows_of(rowwise[expert], rows), scale=scales[0][expert], dtype=recast.dtype
        )
        if row_amax is not None:
            row_job = row_job._replace(row_amax=row_amax[expert, _blocks(rows, first.block.rows)])
        if columnwise:
            copy = _columns_of(columnwise[expert], rows)
            amax = None if column_amax is None else column_amax[expert, _blocks(rows, second.block.cols)]
            if first == second:
                row_job = row_job._replace(columnwise=copy, column_amax=amax)
            else:
                yield CastJob(x, second.rule, None, copy, None, amax, scales[1][expert], recast.dtype)
        yield row_job
        expert, top = (expert, rows.stop) if recast.experts is None else (expert + 1, 0)


def _given_scales(recast: Recast, cast: Cast, count: int) -> Sequence[Tensor | None]:
    if cast.source == "static":
        return [recast.weight[0].new_full((1,), cast.static_scale, dtype=torch.float32)] * count
    if cast.source == "delayed":
        assert recast.scale is not None
        return recast.scale.split(1)
    return [None] * count


def _by_expert(copy: object) -> list[QuantizedMatrix]:
    """Through `.data`, so that a cast that changes no weight fails no backward pass."""
    if not isinstance(copy, QuantizedMatrix):
        return []
    alias = QuantizedMatrix(copy.data.data, copy.scale_inv.data, *copy.form)
    return [alias] if copy.groups is None else alias.split()


def _blocks(lines: slice, extent: int | None) -> slice:
    return slice(None) if extent is None else slice(lines.start // extent, -(-lines.stop // extent))


def _rows_of(copy: QuantizedMatrix, rows: slice) -> QuantizedMatrix:
    return QuantizedMatrix(copy.data[rows], copy.scale_inv[_blocks(rows, copy.block.rows)], copy.block)


def _columns_of(copy: QuantizedMatrix, rows: slice) -> QuantizedMatrix:
    block: Block = copy.block
    padded = slice(rows.start, aligned(rows.stop))
    scale_inv = copy.scale_inv if block == PER_TENSOR else copy.scale_inv[:, _blocks(padded, block.cols)]
    return QuantizedMatrix(copy.data[:, padded], scale_inv, block)
