"""The decisions of one forward pass of one layer."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.linear.hooks import Watchers
from distfp8.quantization.plan import Cast, Plan, Reach, Transform
from distfp8.scaling.caster import Caster, Copies, Operand, ScaleMemo
from distfp8.scaling.delayed.state import Row


@dataclass(slots=True)
class Call:
    """What a forward pass decided. Its backward pass and its recomputations follow it."""

    plan: Plan
    amax_group: ProcessGroup | None
    # Of the output, and of the operands of high-precision GEMMs.
    dtype: torch.dtype
    training: bool
    fuses_wgrad: bool
    runs: int
    watchers: Watchers
    row: Row | None = None
    # FSDP2 frees the weight after forward, so backward casts it again and no whole copy is kept.
    recasts_weight: bool = False
    memo: ScaleMemo | None = None
    # Set if the weight is a placeholder, with the scales under which it was supplied.
    source: "WeightSource | None" = None
    supplied_under: object = None
    epoch: object = None
    is_first_microbatch: bool | None = None
    # The weight's operands, if the cache has them.
    weight: Copies | None = None
    is_replay: bool = False
    # On the device, 1 if this evaluation must not use its delayed scales.
    measures: Tensor | None = None

    def can_cast_again(self, name: str) -> bool:
        """Whether backward can make the columnwise copy that forward would, and nobody watches it."""
        rowwise, columnwise = self.plan.uses[name]
        if name in self.watchers or isinstance(rowwise, Transform) or isinstance(columnwise, Transform):
            return False
        if not isinstance(columnwise, Cast) or columnwise == rowwise:
            return True
        return columnwise.source != "delayed" and columnwise.reach < Reach.GROUP

    def for_backward(self) -> "Call":
        """Without the tensors, which a graph would keep alive after its backward pass."""
        return Call(
            self.plan,
            self.amax_group,
            self.dtype,
            self.training,
            self.fuses_wgrad,
            self.runs,
            self.watchers,
            self.row,
            self.recasts_weight,
            self.memo,
            self.source,
            self.supplied_under,
        )


class WeightSource(Protocol):
    """Has the values of a weight that is only a placeholder: FSDP2's gather in FP8."""

    def operand(self, call: Call, caster: Caster, columnwise: bool) -> Operand | None:
        """The weight's operand for fprop or dgrad, or None if it has to be made from `whole()`."""

    def whole(self) -> Tensor:
        """The weight in high precision, valid until FSDP2 frees it. This may take a collective."""

    def placeholder(self, dtype: torch.dtype) -> Tensor: ...

    def clear(self) -> None:
        """Forgets all that it knows of the weight's values."""
