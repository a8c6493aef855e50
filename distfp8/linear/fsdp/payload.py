"""One rank's FP8 bytes of a weight, and the whole weight's operands once all ranks' have arrived."""

from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8.linear.fsdp.measurement import Copy, Measurement
from distfp8_kernels import FP8_MAX, PER_TENSOR, Block, QuantizedMatrix, reference

T = TypeVar("T")


class Shard(NamedTuple):
    """Rows of a weight of `shape`, from row `rank * height`. The last ranks may have fewer, or none."""

    values: Tensor
    shape: torch.Size
    rank: int
    ranks: int

    @property
    def height(self) -> int:
        return -(-self.shape[0] // self.ranks)

    def padded(self, rows: Tensor) -> Tensor:
        """FSDP2 takes as many rows from every rank."""
        return rows if len(rows) >= self.height else F.pad(rows, (0, 0, 0, self.height - len(rows)))

    def has_whole_blocks(self, block: Block) -> bool:
        if block.rows is None or block.cols is None or self.shape[0] % self.ranks:
            return False
        return not self.height % max(block.rows, block.cols)

    def _in_blocks(self, block: Block) -> tuple[Tensor, int, slice]:
        """The values from the start of a block, the zero rows that took, and their rows in the grid."""
        first = self.rank * self.height
        if block.rows is None:
            return self.values, 0, slice(None)
        lead, start = first % block.rows, first // block.rows
        values = F.pad(self.values, (0, 0, lead, 0)) if lead else self.values
        return values, lead, slice(start, start + block.grid(*values.shape)[0])

    def runs(self, block: Block) -> list[tuple[slice, slice]]:
        """Rows that start a block or lie in one, each with their rows in the whole weight's grid."""
        first, count = self.rank * self.height, len(self.values)
        if block.rows is None:
            return [(slice(0, count), slice(None))] if count else []
        head = min(-first % block.rows, count)
        return [
            (slice(start, end), slice((first + start) // block.rows, -(-(first + end) // block.rows)))
            for start, end in ((0, head), (head, count))
            if start < end
        ]

    def amax(self, copy: Copy) -> Tensor:
        """Its maximum over the ranks is the whole weight's."""
        cast, columnwise = copy
        block = cast.block_over_tensor(columnwise)
        values, _, rows = self._in_blocks(block)
        if block == PER_TENSOR:
            return _present(cast.quantizer.measure(values, True, False)[0])
        grid = values.new_zeros(block.grid(*self.shape), dtype=torch.float32)
        if len(self.values):
            grid[rows] = _present(cast.quantizer.measure(values, not columnwise, columnwise)[columnwise])
        return grid

    def cast(self, copy: Copy, measurement: Measurement) -> QuantizedMatrix:
        """Our rows, with the whole weight's scales if they were measured, and else with our rows'."""
        cast, columnwise = copy
        if cast.block == PER_TENSOR:
            return self._cast_per_tensor(copy, measurement)
        block, grid = cast.block_over_tensor(columnwise), measurement.amax.get(copy)
        values, lead, rows = self._in_blocks(block)
        if grid is None:
            return _present(cast.quantizer.cast(values, not columnwise, columnwise, False)[columnwise])
        data = self.values.new_empty(self.values.shape, dtype=cast.dtype)
        if len(self.values):
            copies = cast.quantizer.cast(values, not columnwise, columnwise, False, (grid[rows], grid[rows]))
            data = _present(copies[columnwise]).data[lead:]
        return QuantizedMatrix(
            data, reference.scale_inv_from_amax(grid, FP8_MAX[cast.dtype], cast.rule), block
        )

    def _cast_per_tensor(self, copy: Copy, measurement: Measurement) -> QuantizedMatrix:
        cast, scales = copy.cast, measurement.scale
        if cast.source == "static" and copy not in scales:
            # Not the layers' cached one: this runs on FSDP2's stream, which does not wait for its fill.
            scales[copy] = self.values.new_full((1,), cast.static_scale, dtype=torch.float32)
        if copy in scales:
            return _present(cast.quantizer.cast(self.values, True, False, scale=scales[copy])[0])
        amax = measurement.amax[copy]
        scales[copy] = amax.new_empty(1)
        return _present(
            cast.quantizer.cast(self.values, True, False, amax=(amax, amax), record_scale=scales[copy])[0]
        )


def _present(value: T | None) -> T:
    assert value is not None
    return value


class Payload:
    """`data` has a byte an element for each copy. `scales` are those that other ranks do not know."""

    def __init__(self, shard: Shard, copies: tuple[Copy, ...], measurement: Measurement) -> None:
        self._shape, self._ranks = shard.shape, shard.ranks
        matrices = {copy: shard.cast(copy, measurement) for copy in copies}
        parts = [shard.padded(matrix.data.view(torch.uint8)) for matrix in matrices.values()]
        # From a rank with fewer rows, FSDP2 takes only tensors of the shard's shape.
        self.data = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1).view(torch.bfloat16)
        self._scales = {copy: (matrix.scale_inv, matrix.block) for copy, matrix in matrices.items()}
        self._travelling = [c for c in copies if c.cast.block != PER_TENSOR and c not in measurement.amax]
        flat = [self._scales[copy][0].reshape(-1).view(torch.uint8) for copy in self._travelling]
        self.scales = torch.cat(flat) if flat else None

    def destinations(self, rows: int, shared: dict[Copy, Tensor]) -> dict[Copy, QuantizedMatrix]:
        """Where a new cast of our `rows` goes. Scales that do not travel become the `shared` ones."""
        data, start, matrices = self.data.view(torch.uint8)[:rows], 0, {}
        for position, (copy, (scale_inv, block)) in enumerate(self._scales.items()):
            if self.scales is not None and copy in self._travelling:
                ours = self.scales[start : start + scale_inv.nbytes]
                scale_inv, start = ours.view(scale_inv.dtype).view(scale_inv.shape), start + scale_inv.nbytes
            else:
                scale_inv = shared.get(copy, scale_inv)
            self._scales[copy] = scale_inv, block
            columns = data.narrow(1, position * self._shape[1], self._shape[1])
            matrices[copy] = QuantizedMatrix(columns.view(copy.cast.dtype), scale_inv, block)
        return matrices

    def operands(self, outputs: tuple[Tensor, ...]) -> dict[Copy, QuantizedMatrix]:
        """Views of FSDP2's buffers, laid out like the weight."""
        rows, cols = self._shape
        data, start, matrices = outputs[0].view(torch.uint8)[:rows], 0, {}
        for position, (copy, (scale_inv, block)) in enumerate(self._scales.items()):
            if copy in self._travelling:
                theirs = outputs[1].view(self._ranks, -1)[:, start : start + scale_inv.nbytes]
                start += scale_inv.nbytes
                scale_inv = theirs.reshape(-1).view(scale_inv.dtype).view(block.grid(rows, cols))
            elif scale_inv.is_cuda:
                # It was made on FSDP2's side stream.
                scale_inv.record_stream(torch.cuda.current_stream(scale_inv.device))
            ours = data[:, position * cols : (position + 1) * cols]
            matrices[copy] = QuantizedMatrix(ours.view(copy.cast.dtype), scale_inv, block)
        return matrices
