"""Shows the features that watch each expert of a layer as they would see a dense layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.debug.observed_tensor import LayerPass, ObservedTensor
from distfp8.parallel import collectives
from distfp8.scaling.requests import Copies
from distfp8_kernels import Operand, QuantizedMatrix


class ExpertPass(NamedTuple):
    """A pass of a layer of experts, with the tokens of this rank's experts by their global index."""

    of_layer: LayerPass
    counts: dict[int, int]

    def observed(self, name: str, matrix: Tensor, copies: Copies | None) -> list[ObservedTensor]:
        """Collective over the TP group for a partial sum. Its ranks have the same tokens."""
        layout, sizes, matrix = self.of_layer.layer.layout, list(self.counts.values()), matrix.detach()
        if name in ("weight", "wgrad"):
            sizes = [len(matrix) // len(sizes)] * len(sizes)
        # Counts that were on the device may leave rows to nobody.
        matrix = matrix[: sum(sizes)]
        is_partial = layout.split_axes.get(name, 0) is None
        if is_partial:
            # The layer leaves this sum to its caller.
            assert layout.group is not None
            own_copy = matrix.clone(memory_format=torch.contiguous_format)
            matrix = collectives.all_reduce(own_copy, layout.group).wait()
        rowwise, columnwise = (_split(operand, len(sizes)) for operand in copies or (None, None))
        result = []
        for expert, rows, *own in zip(self.counts, matrix.split(sizes), rowwise, columnwise, strict=True):
            alone = self.of_layer._replace(input_shape=rows.shape)
            observed = alone.observed(name, rows, copies and Copies(*own))
            result.append(observed._replace(expert=expert, sharded=observed.sharded and not is_partial))
        return result


def _split(operand: Operand | None, experts: int) -> list[QuantizedMatrix] | list[None]:
    """Each expert's FP8 copy. Nothing is cast late, so an operand in high precision has none."""
    return operand.split() if isinstance(operand, QuantizedMatrix) else [None] * experts
