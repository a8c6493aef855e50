"""The casts of many matrices, one after another."""

import functools
from collections.abc import Callable, Sequence

from distfp8_kernels.formats import PER_TENSOR
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.multi_cast_jobs import AmaxJob, CastJob
from distfp8_kernels.reference import casts


def _measure(job: AmaxJob) -> None:
    x, grids = job.x.to(job.dtype or job.x.dtype), (job.row_amax, job.column_amax)
    found = casts.block_amax(x, job.block, grids[0] is not None, grids[1] is not None)
    for grid, amax in zip(grids, found, strict=True):
        if grid is not None and amax is not None:
            grid.clamp_min_(amax)


def _cast(job: CastJob) -> None:
    x, rule, rowwise, columnwise, row_amax, column_amax, scale, rounded_to = job
    x = x.to(rounded_to or x.dtype)
    dtype, block, wanted = job.first_copy.dtype, job.first_copy.block, (bool(rowwise), bool(columnwise))
    if block == PER_TENSOR:
        amax = row_amax if rowwise else column_amax
        amax = None if amax is None else amax.view(1)
        given, record = (amax, None) if scale is None else (None, amax)
        *data, scale_inv = casts.cast(x, dtype, scale, given, rule, *wanted, record, None)
        made = tuple(None if each is None else QuantizedMatrix(each, scale_inv) for each in data)
    else:
        made = casts.cast_blocks(x, dtype, block, rule, *wanted, True, row_amax, column_amax)
    for copy, new in zip((rowwise, columnwise), made, strict=True):
        if copy is not None and new is not None:
            copy.copy_(new)


def amax_launches(jobs: Sequence[AmaxJob]) -> list[Callable[[], None]]:
    return [functools.partial(_measure, job) for job in jobs]


def cast_launches(jobs: Sequence[CastJob]) -> list[Callable[[], None]]:
    return [functools.partial(_cast, job) for job in jobs]
