"""Casts a rank's part of a tensor to the bytes that a layer would make of it."""

import math
import warnings

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.debug.observed_tensor import ObservedTensor, Recast
from distfp8.parallel.collectives import all_reduce_max_each
from distfp8.quantization.quantizers import Quantizer, shared_quantizer
from distfp8.quantization.tensor import as_matrix
from distfp8_kernels import PER_TENSOR, QuantizedMatrix


class ShardCast:
    """In two steps: if there is a `group`, `amax` must be reduced over it before `finish`."""

    def __init__(self, observed: ObservedTensor, matrix: Tensor, recast: Recast) -> None:
        self._cast, self._block = recast.cast, recast.cast.block_over_tensor(recast.columnwise)
        # For each row of this rank's blocks, the row of the whole tensor's blocks that it lies in.
        self._places: Tensor | None = None
        self.group: ProcessGroup | None = None
        self.amax: Tensor | None = None
        group = observed.tp_group if observed.sharded else None
        if self._block == PER_TENSOR:
            self.group, self.amax = group, self._quantizer().measure(matrix, True, False)[0]
        elif group is None:
            return
        elif observed.split_axis is None:
            _warn(
                observed, "may be split along any axis, so the blocks of a what-if cast stay within each part"
            )
        elif (extent := self._block[observed.split_axis]) is None:
            self.group, self.amax = group, self._quantizer().measure(matrix, True, False)[0]
        elif observed.run_length(matrix) % extent and observed.gathered:
            self.group, self.amax = group, self._amax_in_whole(matrix, group, observed.runs, extent)
        elif observed.run_length(matrix) % extent:
            _warn(
                observed,
                f"is not split into whole blocks of {extent}, so a what-if cast depends on the TP size",
            )

    def _amax_in_whole(self, matrix: Tensor, group: ProcessGroup, runs: int, extent: int) -> Tensor:
        """The gathered tensor's grid of blocks, with what this rank's tokens add to each."""
        length = len(matrix) // runs
        # Pieces of this height cross neither the end of a run nor that of a block.
        height = math.gcd(length, extent)
        self._block = self._block._replace(rows=height)
        pieces = self._quantizer().measure(matrix, True, False)[0]
        assert pieces is not None
        own = torch.arange(0, len(matrix), height, device=matrix.device)
        self._places = ((own // length * group.size() + group.rank()) * length + own % length) // extent
        whole = pieces.new_zeros(-(-len(matrix) * group.size() // extent), pieces.shape[1])
        return whole.scatter_reduce_(0, self._places[:, None].expand_as(pieces), pieces, "amax")

    def _quantizer(self) -> Quantizer:
        return shared_quantizer(self._cast.dtype, self._block, self._cast.rule)

    def finish(self, matrix: Tensor) -> QuantizedMatrix:
        amax = self.amax if self.amax is None or self._places is None else self.amax[self._places]
        copy = self._quantizer().cast(matrix, True, False, amax=None if amax is None else (amax, None))[0]
        assert copy is not None
        return copy


def _warn(observed: ObservedTensor, text: str) -> None:
    warnings.warn(f"{observed.layer}: the {observed.name} {text}", stacklevel=3)


def share_amax(casts: list[ShardCast], group: ProcessGroup) -> None:
    all_reduce_max_each([cast.amax for cast in casts if cast.amax is not None], group)


def with_materialized_copies(observed: ObservedTensor) -> ObservedTensor:
    """Makes the copies that the layer casts only after its gather, which takes a collective."""
    late = dict.fromkeys(copy for copy in (observed.rowwise, observed.columnwise) if isinstance(copy, Recast))
    if not late:
        return observed
    assert observed.tp_group is not None
    matrix = as_matrix(observed.tensor)
    casts = {recast: ShardCast(observed, matrix, recast) for recast in late}
    share_amax([cast for cast in casts.values() if cast.group is not None], observed.tp_group)
    made = {recast: cast.finish(matrix) for recast, cast in casts.items()}
    rowwise, columnwise = (
        made[c] if isinstance(c, Recast) else c for c in (observed.rowwise, observed.columnwise)
    )
    return observed._replace(rowwise=rowwise, columnwise=columnwise)
