"""Casts of many matrices in one launch, into FP8 copies that exist already."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import backend_for
from distfp8_kernels.formats import PER_TENSOR, ScaleRule, aligned
from distfp8_kernels.inputs import readable
from distfp8_kernels.matrix import QuantizedMatrix


class CastJob(NamedTuple):
    """`x` goes into `rowwise`, and its transpose into `columnwise`. They have the same format and blocks.

    Each amax is a contiguous fp32 grid over `x`, which `measure` raises and `cast` reads. Blocks of a fixed
    size need none. With a `scale`, `cast` raises `row_amax` instead of reading it.
    """

    x: Tensor
    rule: ScaleRule
    rowwise: QuantizedMatrix | None
    columnwise: QuantizedMatrix | None = None
    row_amax: Tensor | None = None
    column_amax: Tensor | None = None
    scale: Tensor | None = None

    @property
    def first_copy(self) -> QuantizedMatrix:
        copy = self.rowwise or self.columnwise
        if copy is None:
            raise ValueError("a cast needs a rowwise or a columnwise copy")
        return copy

    @property
    def is_measured(self) -> bool:
        return self.scale is None and (self.row_amax is not None or self.column_amax is not None)


def _check(job: CastJob) -> None:
    (rows, cols), block = readable(job.x).shape, job.first_copy.block
    if job.scale is not None and (block != PER_TENSOR or job.scale.numel() != 1):
        raise ValueError("a given scale is one value for the whole matrix")
    for copy, shape, amax, over_x in (
        (job.rowwise, (rows, cols), job.row_amax, block),
        (job.columnwise, (cols, aligned(rows)), job.column_amax, block.transposed()),
    ):
        if copy is None:
            continue
        if copy.shape != shape or (copy.data.stride(1) != 1 and shape[1] > 1):
            raise ValueError(f"the copy must be {shape} with contiguous rows, not {tuple(copy.shape)}")
        if (copy.dtype, copy.block, copy.device) != (job.first_copy.dtype, block, job.x.device):
            raise ValueError("both copies must have the same format and blocks, on the device of the matrix")
        if copy.scale_inv.shape != ((1,) if block == PER_TENSOR else block.grid(*shape)):
            raise ValueError(f"scales of {tuple(copy.scale_inv.shape)} do not fit {block} in {shape}")
        grid = over_x.grid(rows, cols)
        if None in block and job.scale is None if amax is None else amax.shape != grid:
            raise ValueError(f"the amax of {over_x} must be a float32 tensor of shape {grid}")


class MultiCast:
    """Jobs on one device, made ready once for any number of runs. Like jobs share a launch."""

    def __init__(self, jobs: Sequence[CastJob]) -> None:
        for job in jobs:
            _check(job)
        # The kernels know the tensors only by their addresses.
        self._jobs = [job for job in jobs if job.x.numel()]
        self._measure: list[Callable[[], None]] = []
        self._cast: list[Callable[[], None]] = []
        if self._jobs and (backend := backend_for(self._jobs[0].x)) is not reference:
            self._measure, self._cast = backend.multi_cast.launches(self._jobs)
        else:
            self._measure = [lambda job=job: _measure(job) for job in self._jobs if job.is_measured]  # type: ignore[misc]
            self._cast = [lambda job=job: _cast(job) for job in self._jobs]  # type: ignore[misc]

    def measure(self) -> None:
        for launch in self._measure:
            launch()

    def cast(self) -> None:
        for launch in self._cast:
            launch()


def _measure(job: CastJob) -> None:
    grids = job.row_amax, job.column_amax
    found = reference.block_amax(job.x, job.first_copy.block, grids[0] is not None, grids[1] is not None)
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
        *data, scale_inv = reference.cast(x, dtype, scale, given, rule, *wanted, record, None)
        made = tuple(None if each is None else QuantizedMatrix(each, scale_inv) for each in data)
    else:
        made = reference.cast_blocks(x, dtype, block, rule, *wanted, True, row_amax, column_amax)
    for copy, new in zip((rowwise, columnwise), made, strict=True):
        if copy is not None and new is not None:
            copy.copy_(new)
