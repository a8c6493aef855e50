"""A tensor as the features that watch get to see it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.quantization.caster import Copies, Operand
from distfp8.quantization.identity import LayerIdentity
from distfp8.quantization.plan import Cast, Plan, Slot
from distfp8.quantization.tensor import Float8Tensor
from distfp8_kernels import Fp8Matrix


class Fp8Copy(NamedTuple):
    """FP8 bytes laid out like the tensor, and whether their scale came from the tensor itself."""

    matrix: Fp8Matrix
    scale_fits: bool


class Sighting(NamedTuple):
    """This rank's part of a tensor in one pass."""

    layer: str
    name: str
    step: int
    tensor: Tensor
    # Its ranks hold other parts if `sharded`, and else replicas.
    tp_group: ProcessGroup | None = None
    sharded: bool = True
    # The axis of the [tokens, features] matrix along which it is sharded, if that is known.
    split_axis: int | None = None
    rowwise: Fp8Copy | None = None
    columnwise: Fp8Copy | None = None
    # How the recipe casts it, before any feature's edit.
    recipe_cast: Cast | None = None

    def quantized(self, copy: Fp8Copy | None) -> Float8Tensor | None:
        return None if copy is None else Float8Tensor(self.tensor.shape, self.tensor.dtype, copy.matrix)


def _fp8_copy(operand: Operand | None, slot: Slot) -> Fp8Copy | None:
    if not isinstance(operand, Fp8Matrix):
        return None
    return Fp8Copy(operand, isinstance(slot, Cast) and slot.source == "current")


class LayerPass(NamedTuple):
    """One forward pass of a layer, and its backward pass."""

    layer: LayerIdentity
    step: int
    input_shape: torch.Size
    recipe_plan: Plan
    plan: Plan

    def sighting(self, name: str, matrix: Tensor, copies: Copies | None) -> Sighting:
        layout, tensor = self.layer.layout, matrix.detach()
        if name not in ("weight", "wgrad") and len(self.input_shape) > 2 and tensor.numel():
            tensor = tensor.unflatten(0, (-1, *self.input_shape[1:-1]))
        sharded, axis = name in layout.split_axes, layout.split_axes.get(name)
        seen = Sighting(self.layer.name, name, self.step, tensor, layout.group, sharded, axis)
        if copies is None:
            return seen
        uses, (rowwise, columnwise) = self.plan.uses[name], copies
        if uses.rowwise == uses.columnwise and rowwise is not None:
            columnwise = rowwise
        elif isinstance(columnwise, Fp8Matrix) and name != layout.gathered:
            columnwise = columnwise.untransposed(len(matrix))
        recipe_cast = self.recipe_plan.uses[name].rowwise
        return seen._replace(
            rowwise=_fp8_copy(rowwise, uses.rowwise),
            columnwise=_fp8_copy(columnwise, uses.columnwise),
            recipe_cast=recipe_cast if isinstance(recipe_cast, Cast) else None,
        )
