"""The casts of many matrices, one after another."""

import functools
from collections.abc import Callable, Sequence

from distfp8_kernels.formats import PER_TENSOR
from distfp8_kernels.matrix import QuantizedMatrix
from distfp8_kernels.multi_cast_jobs import CastJob
from distfp8_kernels.reference import casts


def _measure(job: CastJob) -> None:
    grids = job.row_amax, job.column_amax
    found = casts.block_amax(job.x, job.first_copy.block, grids[0] is not None, grids[1] is not None)
    for grid, amax in zip(grids, found, strict=True):
        if grid is not None and amax is not None:
            grid.clamp_min_(amax)


def _cast(job: CastJob) -> None:
    x, rule, rowwise, columnwise, row_amax, column_amax, scale = job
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


def launches(jobs: Sequence[CastJob]) -> tuple[list[Callable[[], None]], list[Callable[[], None]]]:
    """Those that measure, and those that cast."""
    return (
        [functools.partial(_measure, job) for job in jobs if job.is_measured],
        [functools.partial(_cast, job) for job in jobs],
    )
