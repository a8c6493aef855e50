"""A place in a model where a linear GEMM runs: its lasting state, and the decisions of one call."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.functional import hooks, main_grad, replay
from distfp8.functional.hooks import Watcher
from distfp8.functional.weight_cache import WeightCache
from distfp8.parallel.layout import Layout
from distfp8.quantization import autograd_state, stored_scales
from distfp8.quantization.caster import Copies, ScaleMemo
from distfp8.quantization.context import Scope, enter_layer
from distfp8.quantization.delayed import LayerScales, Row
from distfp8.quantization.identity import LayerIdentity
from distfp8.quantization.plan import Plan
from distfp8.quantization.updates import backward_update
from distfp8.recipe import Recipe


@dataclass(slots=True)
class Call:
    """What a forward pass decided. Its backward pass and its recomputations follow it."""

    plan: Plan
    amax_group: ProcessGroup | None
    # Of the output, and of the operands of high-precision GEMMs.
    dtype: torch.dtype
    training: bool
    fuses_wgrad: bool
    watcher: Watcher | None = None
    row: Row | None = None
    caches_weight: bool = False
    # The weight's operands, if the cache has them.
    weight: Copies | None = None
    memo: ScaleMemo | None = None
    is_replay: bool = False

    def for_backward(self) -> "Call":
        """Without the tensors, which a graph would keep alive after its backward pass."""
        return Call(
            self.plan, self.amax_group, self.dtype, self.training, self.fuses_wgrad, self.watcher, self.row
        )


class LinearSite:
    def __init__(self, name: str | None, in_features: int, out_features: int, layout: Layout) -> None:
        self.identity = LayerIdentity(name, in_features, out_features, layout)
        self.scales = LayerScales(self.identity)
        self.weight_cache = WeightCache()
        # Those of the last FP8 forward.
        self.recipe: Recipe | None = None
        self.amax_group: ProcessGroup | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new layer with the same scales, and no cache or place in a table."""
        identity = self.identity
        arguments = (identity.given_name, identity.in_features, identity.out_features, identity.layout)
        return LinearSite, arguments, {"scales": stored_scales.encode(self.scales)}

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        self.identity.is_copy = True
        stored_scales.decode(self.scales, state["scales"])

    def begin(
        self,
        shape: torch.Size,
        weight: Tensor,
        dtype: torch.dtype,
        is_first_microbatch: bool | None,
        fuse_wgrad: bool,
    ) -> Call:
        """Decides a forward pass on an input of `shape`, or recalls the one that is being recomputed."""
        phase, scope = autograd_state.current_phase(), enter_layer()
        call = Call(scope.plan, scope.group, dtype, phase.training, fuse_wgrad)
        if phase.replaying is not None:
            call = self._repeat(scope, replay.recall(phase, self), call)
        else:
            if scope.recipe is not None and (call.training or self.recipe is None):
                self.recipe, self.amax_group = scope.recipe, scope.group
            if call.plan.is_delayed:
                scope.enrol(self.scales, weight.device, call.training)
                call.row = self.scales.home
            if hooks.installed is not None:
                call.plan, call.watcher = hooks.installed(self.identity, call.plan, call.training, shape)
            if is_first_microbatch is not None:
                self._begin_microbatch(call, weight, is_first_microbatch)
        if phase.recording:
            if call.memo is None:
                call.memo = {}
            replay.record(phase, self, call)
        return call

    def await_gradient_update(self, call: Call) -> None:
        """Has the gradient's scale renewed when this backward pass ends."""
        if call.row is not None and call.row.table is not None:
            backward_update().add(call.row.table, self.scales)

    def _begin_microbatch(self, call: Call, weight: Tensor, is_first: bool) -> None:
        uses = call.plan.uses["weight"]
        call.caches_weight = any(uses)
        if is_first:
            self.weight_cache.discard(call.training)
            if call.fuses_wgrad and call.training:
                main_grad.start_step(weight)
        elif call.caches_weight:
            call.weight = self.weight_cache.get(weight, uses, call.training)

    def _repeat(self, scope: Scope, original: Call | None, ordinary: Call) -> Call:
        if original is None:
            if scope.recipe is not None or self.recipe is not None:
                raise RuntimeError(
                    f"{self.identity.name} runs inside a backward pass, but not as the recomputation of a "
                    "checkpoint, so its FP8 recipe and scales are unknown. Use torch.utils.checkpoint."
                )
            return ordinary
        if original.plan.is_delayed and autograd_state.in_backward():
            backward_update()
        return dataclasses.replace(original, is_replay=True)
