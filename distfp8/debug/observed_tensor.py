"""A tensor as the features that watch get to see it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.debug.expert_names import logged_name
from distfp8.quantization.plan import Cast, Plan, Slot, Uses
from distfp8.quantization.tensor import Float8Tensor
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.requests import Copies
from distfp8_kernels import Operand, QuantizedMatrix

_UNCAST = Uses(None, None)


class Recast(NamedTuple):
    """An FP8 copy that the debugger has to make itself."""

    cast: Cast
    columnwise: bool

    @classmethod
    def of(cls, cast: Cast, columnwise: bool) -> "Recast":
        """Equal for equal bytes."""
        return cls(cast, columnwise and not cast.is_symmetric)


# Bytes that are laid out like the tensor, or how to make those that the layer casts only after a gather.
Copy = QuantizedMatrix | Recast | None


class ObservedTensor(NamedTuple):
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
    # Along that axis, the part is this many runs that are not neighbours in the whole tensor.
    runs: int = 1
    # Whether the layer gathers the parts, and so casts blocks that span them as one.
    gathered: bool = False
    rowwise: Copy = None
    columnwise: Copy = None
    in_evaluation: bool = False
    # How its two copies are cast, and how the recipe would have it before any feature's edit.
    slots: Uses = _UNCAST
    recipe_slots: Uses = _UNCAST
    # In a layer of experts, the index of its own among those of all ranks.
    expert: int | None = None

    @property
    def logged_name(self) -> str:
        return logged_name(self.layer, self.expert)

    def _columnwise_serves_both(self) -> bool:
        """Whether there is no rowwise copy, and the other has the bytes that it would have had."""
        copy, slot = self.columnwise, self.slots.columnwise
        if self.rowwise is not None or copy is None:
            return False
        if isinstance(slot, Cast):
            return slot.is_symmetric
        return isinstance(copy, QuantizedMatrix) and copy.block.rows == copy.block.cols

    def copy(self, columnwise: bool) -> Copy:
        return self.columnwise if columnwise or self._columnwise_serves_both() else self.rowwise

    def has_equal_parts(self) -> bool:
        """Ranks may hold different numbers of tokens where nothing gathers them."""
        return self.gathered or self.split_axis == 1 or (self.split_axis == 0 and self.name == "weight")

    def run_length(self, matrix: Tensor) -> int:
        assert self.split_axis is not None
        return matrix.shape[self.split_axis] // self.runs

    def quantized(self, copy: Copy) -> Float8Tensor | None:
        assert not isinstance(copy, Recast)
        return None if copy is None else Float8Tensor(self.tensor.shape, self.tensor.dtype, copy)


class LayerPass(NamedTuple):
    """One forward pass of a layer, and its backward pass."""

    layer: LayerIdentity
    step: int
    training: bool
    input_shape: torch.Size
    recipe_plan: Plan
    plan: Plan

    def observed(self, name: str, matrix: Tensor, copies: Copies | None) -> ObservedTensor:
        layout, tensor = self.layer.layout, matrix.detach()
        axis, has_tokens = layout.split_axes.get(name), name not in ("weight", "wgrad")
        if has_tokens and len(self.input_shape) > 2:
            width, is_input = matrix.shape[1], name in ("activation", "dgrad")
            tensor = tensor.view(
                self.input_shape if is_input else layout.output_shape(self.input_shape, width)
            )
        observed = ObservedTensor(
            self.layer.name,
            name,
            self.step,
            tensor,
            layout.group,
            sharded=name in layout.split_axes,
            split_axis=axis,
            runs=layout.runs(self.input_shape) if has_tokens and axis == 0 else 1,
            gathered=name == layout.gathered,
            in_evaluation=not self.training,
        )
        if copies is None:
            return observed
        slots = self.plan.uses[name]
        rowwise = _copy(copies.rowwise, slots.rowwise, False)
        columnwise = _copy(copies.columnwise, slots.columnwise, True)
        if rowwise is not None and _are_transposes(slots):
            columnwise = rowwise
        elif isinstance(columnwise, QuantizedMatrix) and not observed.gathered:
            columnwise = columnwise.untransposed(len(matrix))
        return observed._replace(
            rowwise=rowwise, columnwise=columnwise, slots=slots, recipe_slots=self.recipe_plan.uses[name]
        )


def _copy(operand: Operand | None, slot: Slot, columnwise: bool) -> Copy:
    if isinstance(operand, Tensor):
        return Recast.of(slot, columnwise) if isinstance(slot, Cast) else None
    return operand


def _are_transposes(slots: Uses) -> bool:
    return (
        slots.rowwise == slots.columnwise and isinstance(slots.rowwise, Cast) and slots.rowwise.is_symmetric
    )
