"""What a layer asks a `Caster` for, and what it gets."""

from typing import NamedTuple

from torch import Tensor

import distfp8_kernels as kernels
from distfp8.quantization.plan import Slot, Transform, Uses
from distfp8.quantization.tensor import Float8Tensor
from distfp8_kernels import Operand, Source


def transpose(operand: Operand) -> Operand:
    return operand.t() if isinstance(operand, Tensor) else kernels.transpose(operand)


def values_of(tensor: Source) -> Tensor:
    if isinstance(tensor, Float8Tensor):
        return kernels.dequantize(tensor._matrix(), tensor.dtype)
    return kernels.materialize(tensor)


class Copies(NamedTuple):
    """A tensor's operands for its two GEMMs; None where a GEMM will not run.

    `columnwise` is transposed, except for the gathered tensor, which is transposed after the gather. That
    tensor stays in high precision until then if its blocks would span ranks.
    """

    rowwise: Operand | None
    columnwise: Operand | None


class Request(NamedTuple):
    """The copies of a tensor that are wanted."""

    name: str
    tensor: Source
    uses: Uses
    rowwise: bool
    columnwise: bool

    @property
    def slot(self) -> Slot:
        return self.uses[not self.rowwise]

    def by_slot(self) -> tuple["Request", ...]:
        """One request for each launch."""
        first, second = self.uses
        if not (self.rowwise and self.columnwise):
            return (self,) if self.rowwise or self.columnwise else ()
        # A user's code makes one copy in a call, unless the other is its transpose.
        is_one_way = type(first) is Transform and first.default is not None and not first.default.is_symmetric
        if is_one_way or (first is not second and first != second):
            return self._replace(columnwise=False), self._replace(rowwise=False)
        return (self,)
