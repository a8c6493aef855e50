"""The decisions of one forward pass of one layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.linear.hooks import Watchers
from distfp8.linear.weights.cache import WeightCache
from distfp8.linear.weights.precomputed_weight import PrecomputedWeight
from distfp8.linear.weights.stored import StoredOperands
from distfp8.linear.weights.wgrad_queue import WgradQueue
from distfp8.parallel.layout import Layout
from distfp8.parallel.overlap import Communication
from distfp8.quantization.plan import Cast, Plan, Reach, Transform
from distfp8.scaling.caster import Caster, SavedScales
from distfp8.scaling.delayed.state import LayerScales, Row
from distfp8.scaling.requests import Copies
from distfp8_kernels import Groups, Operand


@dataclass(slots=True)
class Call:
    """What `LinearState.prepare` decided. The backward pass and every recomputation follow it."""

    plan: Plan
    scales: LayerScales
    layout: Layout
    communication: Communication
    # Of the output, and of the operands of high-precision GEMMs.
    dtype: torch.dtype
    # A rank's share of the tokens is this many runs, which are not neighbours in the whole tensor.
    runs: int = 1
    training: bool = False
    amax_group: ProcessGroup | None = None
    watchers: Watchers | None = None
    # In a layer of experts, each one's tokens.
    groups: Groups | None = None

    # Under delayed scaling: the scales, what stays the same until they are updated, and who ran forward.
    row: Row | None = None
    epoch: object = None
    thread: int = 0
    # On the device, 1 if this evaluation must not use its delayed scales.
    measures: Tensor | None = None

    fuses_wgrad: bool = False
    # Set if wgrad waits for `backward_dw`.
    wgrad_queue: WgradQueue | None = None
    # Both set if the weight's operands are cached.
    cache: WeightCache | PrecomputedWeight | None = None
    is_first_microbatch: bool | None = None
    # Only the rowwise copy is kept. Backward makes the other, from those bytes if it `transposes_weight`.
    keeps_one_copy: bool = False
    transposes_weight: bool = False

    # Set if the weight exists only in FP8.
    stored: StoredOperands | None = None
    # Backward casts the weight again, so that no copy is kept: under FSDP2, and if the weight is frozen.
    recasts_weight: bool = False
    # If backward reads the weight's Parameters, each with the version that forward saw.
    weight_versions: Sequence[tuple[Tensor, int]] = ()
    fp8_all_gather: bool = False
    # Set if the weight is a placeholder, with the scales under which it was supplied.
    source: "WeightSource | None" = None
    supplied_under: object = None

    # For a recomputation, and for a cast that backward repeats: forward's scales and cached weight.
    may_be_replayed: bool = False
    is_replay: bool = False
    saved_scales: SavedScales | None = None
    cached_weight: Copies | None = None

    # In a split backward, the first pass fills in the gradient's scales, and the second leaves no trace.
    gradient_scales: SavedScales | None = None
    is_second_pass: bool = False

    @property
    def name(self) -> str:
        return self.scales.identity.name

    @property
    def saves_weight(self) -> bool:
        """Whether autograd saves the weight itself, as for `nn.Linear`. Hooks may then swap its `.data`."""
        return len(self.weight_versions) == 1 and not self.transposes_weight

    def caster(self, records: bool, saved_scales: SavedScales | None) -> Caster:
        return Caster(
            self.scales,
            self.layout,
            self.row,
            self.amax_group,
            self.dtype,
            records,
            saved_scales,
            self.runs,
            self.measures,
            self.groups,
        )

    def can_cast_again(self, name: str) -> bool:
        """Whether backward can make the columnwise copy that forward would, and nobody watches it."""
        rowwise, columnwise = self.plan.uses[name]
        if (
            name in (self.watchers or ())
            or isinstance(rowwise, Transform)
            or isinstance(columnwise, Transform)
        ):
            return False
        if not isinstance(columnwise, Cast) or columnwise == rowwise:
            return True
        return columnwise.source != "delayed" and columnwise.reach < Reach.GROUP

    def allow_replay(self) -> None:
        self.may_be_replayed = True
        if self.saved_scales is None:
            self.saved_scales = {}

    def for_backward(self) -> "Call":
        """Without the cached weight, which a graph would keep alive after its backward pass."""
        return self if self.cached_weight is None else replace(self, cached_weight=None)


class WeightSource(Protocol):
    """Has the values of a weight that is only a placeholder: FSDP2's gather in FP8."""

    scales: LayerScales

    def operand(self, call: Call, caster: Caster, columnwise: bool) -> Operand | None:
        """The weight's operand for fprop or dgrad, or None if it has to be made from `whole()`."""

    def whole(self) -> Tensor:
        """The weight in high precision, valid until FSDP2 frees it. This may take a collective."""

    def placeholder(self, dtype: torch.dtype) -> Tensor: ...

    def clear(self, until_next_pass: bool = False) -> None:
        """Forgets all that it knows of the weight's values. See `LinearState.forget_weight`."""
