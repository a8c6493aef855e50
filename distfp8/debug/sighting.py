"""A tensor as the features that watch get to see it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.quantization.caster import Copies
from distfp8.quantization.identity import LayerIdentity
from distfp8.quantization.plan import Cast, Plan
from distfp8.quantization.tensor import Float8Tensor
from distfp8_kernels import Fp8Matrix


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
    # FP8 copies, both laid out like the tensor.
    rowwise: Fp8Matrix | None = None
    columnwise: Fp8Matrix | None = None
    in_evaluation: bool = False
    # How the recipe casts it, before any feature's edit.
    recipe_cast: Cast | None = None

    def quantized(self, copy: Fp8Matrix | None) -> Float8Tensor | None:
        return None if copy is None else Float8Tensor(self.tensor.shape, self.tensor.dtype, copy)


class LayerPass(NamedTuple):
    """One forward pass of a layer, and its backward pass."""

    layer: LayerIdentity
    step: int
    training: bool
    input_shape: torch.Size
    recipe_plan: Plan
    plan: Plan

    def sighting(self, name: str, matrix: Tensor, copies: Copies | None) -> Sighting:
        layout, tensor = self.layer.layout, matrix.detach()
        if name not in ("weight", "wgrad") and len(self.input_shape) > 2 and tensor.numel():
            tensor = tensor.unflatten(0, (-1, *self.input_shape[1:-1]))
        sharded, axis = name in layout.split_axes, layout.split_axes.get(name)
        seen = Sighting(
            self.layer.name,
            name,
            self.step,
            tensor,
            layout.group,
            sharded,
            axis,
            in_evaluation=not self.training,
        )
        if copies is None:
            return seen
        uses, (rowwise, columnwise) = self.plan.uses[name], copies
        if uses.rowwise == uses.columnwise and rowwise is not None:
            columnwise = rowwise
        elif isinstance(columnwise, Fp8Matrix) and name != layout.gathered:
            columnwise = columnwise.untransposed(len(matrix))
        recipe_cast = self.recipe_plan.uses[name].rowwise
        return seen._replace(
            rowwise=rowwise if isinstance(rowwise, Fp8Matrix) else None,
            columnwise=columnwise if isinstance(columnwise, Fp8Matrix) else None,
            recipe_cast=recipe_cast if isinstance(recipe_cast, Cast) else None,
        )
