"""One matrix of a `MultiCast`, and where its bytes and scales go."""

from typing import NamedTuple

from torch import Tensor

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


def check_job(job: CastJob) -> None:
    (rows, cols), block = readable(job.x).shape, job.first_copy.block
    if 1 not in (*job.x.stride(), cols):
        raise ValueError("the rows or the columns of the matrix must be contiguous")
    if job.columnwise is not None and (job.columnwise.data.data_ptr() | job.columnwise.data.stride(0)) % 16:
        raise ValueError("the rows of a columnwise copy must start at multiples of 16 bytes")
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
