"""Casts many shards again into the payloads that they have, after one amax reduction for them all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.linear.fsdp.measurement import Copy, Measurement, reduce_amax
from distfp8.linear.fsdp.payload import Payload, Shard
from distfp8.parallel.layout import Layout
from distfp8.quantization.plan import Cast
from distfp8_kernels import FP8_MAX, PER_TENSOR, QuantizedMatrix, reference
from distfp8_kernels.multi_cast import multi_amax, multi_cast
from distfp8_kernels.multi_cast_jobs import AmaxJob, CastJob


class ShardCasts(NamedTuple):
    """A shard, the type that FSDP2 would gather it in, and what has been made of it."""

    shard: Shard
    dtype: torch.dtype
    layout: Layout
    measurement: Measurement
    payloads: list[Payload]
    # The delayed scale, if it has one.
    scale: Tensor | None = None


class _Section:
    """The part of the message for one kind of cast. Delayed scales travel behind the amax."""

    def __init__(self, cast: Cast, users: list[tuple[ShardCasts, Copy]]) -> None:
        self.cast, self.users = cast, users
        self.grids = [cast.block_over_tensor(copy.columnwise).grid(*each.shard.shape) for each, copy in users]
        self.count = sum(rows * cols for rows, cols in self.grids)
        self.length = self.count * (2 if cast.source == "delayed" else 1)

    def place(self, message: Tensor, shared: dict[Measurement, dict[Copy, Tensor]]) -> None:
        """Points the measurements into the message, and notes each copy's `scale_inv` in `shared`."""
        self.amax, self.scale = message[: self.count], message[self.count :]
        if self.cast.source != "delayed":
            self.scale = torch.empty_like(self.amax)
        dtype = torch.float8_e8m0fnu if self.cast.rule.e8m0 else torch.float32
        self.scale_inv = torch.empty_like(self.amax, dtype=dtype)
        sizes = [rows * cols for rows, cols in self.grids]
        parts = (flat.split(sizes) for flat in (self.amax, self.scale, self.scale_inv))
        for (each, copy), grid, amax, scale, scale_inv in zip(self.users, self.grids, *parts, strict=True):
            shape = (1,) if self.cast.block == PER_TENSOR else grid
            each.measurement.amax[copy] = amax.view(shape)
            shared[each.measurement][copy] = scale_inv.view(shape)
            if self.cast.block == PER_TENSOR:
                each.measurement.scale[copy] = scale

    def fill(self) -> None:
        if self.cast.source == "delayed":
            scales = [each.measurement.scale[copy] for each, copy in self.users]
            _compat.foreach_copy_(scales, [each.scale for each, _ in self.users])  # type: ignore[misc]

    def find_scales(self) -> None:
        """Those of other ranks' rows too."""
        limit, rule = FP8_MAX[self.cast.dtype], self.cast.rule
        if self.cast.source != "delayed":
            self.scale.copy_(reference.scale_from_amax(self.amax, limit, rule))
        self.scale_inv.copy_(
            reference.scale_inv_from_amax(self.amax, limit, rule) if rule.e8m0 else self.scale.reciprocal()
        )


class ShardBatch:
    """For shards on one device, with one TP group. All ranks list them in the same order."""

    def __init__(self, shards: Sequence[ShardCasts], group: ProcessGroup) -> None:
        self._group, self._tp_group = group, shards[0].layout.group
        users: dict[tuple[bool, Cast], list[tuple[ShardCasts, Copy]]] = {}
        for each in shards:
            for copy in each.measurement.amax:
                users.setdefault((copy.spans_tp(each.layout), copy.cast), []).append((each, copy))
        keys = sorted(users, key=lambda key: not key[0])
        self._sections = [_Section(key[1], users[key]) for key in keys]
        lengths = [section.length for section in self._sections]
        self._spanning = sum(length for key, length in zip(keys, lengths, strict=True) if key[0])
        self._message = shards[0].shard.values.new_empty(sum(lengths), dtype=torch.float32)
        shared: dict[Measurement, dict[Copy, Tensor]] = {each.measurement: {} for each in shards}
        for section, part in zip(self._sections, self._message.split(lengths), strict=False):
            section.place(part, shared)
        self._measure = multi_amax([job for each in shards for job in _amax_jobs(each)])
        self._cast = multi_cast(
            [job for each in shards for job in _cast_jobs(each, shared[each.measurement])]
        )

    def run(self) -> None:
        if self._sections:
            self._message.zero_()
            for section in self._sections:
                section.fill()
            self._measure()
            reduce_amax(self._message, self._spanning, self._group, self._tp_group)
            for section in self._sections:
                section.find_scales()
        self._cast()


def _amax_jobs(each: ShardCasts) -> Iterator[AmaxJob]:
    for (cast, columnwise), amax in each.measurement.amax.items():
        block = cast.block_over_tensor(columnwise)
        grid = amax.view(block.grid(*each.shard.shape))
        for rows, blocks in each.shard.runs(block):
            yield AmaxJob(each.shard.values[rows], block, grid[blocks], dtype=each.dtype)


def _cast_jobs(each: ShardCasts, shared: dict[Copy, Tensor]) -> Iterator[CastJob]:
    values, (amax, scales) = each.shard.values, (each.measurement.amax, each.measurement.scale)
    for payload in each.payloads:
        for copy, matrix in payload.destinations(len(values), shared).items():
            if copy in scales or copy not in amax:
                yield CastJob(values, copy.cast.rule, matrix, scale=scales.get(copy), dtype=each.dtype)
                continue
            for rows, blocks in each.shard.runs(matrix.block):
                part = QuantizedMatrix(matrix.data[rows], matrix.scale_inv[blocks], matrix.block)
                yield CastJob(values[rows], copy.cast.rule, part, None, amax[copy][blocks], dtype=each.dtype)
