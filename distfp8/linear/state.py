"""A place in a model where a linear GEMM runs: its lasting state, and how it decides a call."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.capture import refuse_capture
from distfp8.checks.amax_group import check_amax_group
from distfp8.compile.compiler_state import handle_to
from distfp8.linear import hooks
from distfp8.linear.call import Call, WeightSource
from distfp8.linear.checks import LayerChecks
from distfp8.linear.weights import main_grad
from distfp8.linear.weights.cache import WeightCache
from distfp8.memory import autograd_state, replay
from distfp8.parallel.distributed_tensors import is_dtensor, layout_of_weight
from distfp8.parallel.group_state import group_state
from distfp8.parallel.layout import Layout
from distfp8.parallel.overlap import Communication
from distfp8.recipe import Recipe
from distfp8.scaling import dry_runs
from distfp8.scaling.context import enter_layer
from distfp8.scaling.delayed import stored_scales
from distfp8.scaling.delayed.scale_bank import BACKWARD
from distfp8.scaling.delayed.state import LayerScales
from distfp8.scaling.delayed.updates import backward_update
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.scope import ConvertedScope, Scope

_UNWATCHED: hooks.Watchers = {}
_META = torch.device("meta")


class LinearState:
    # Whether the debugger sees it.
    is_watched = True

    def __init__(
        self,
        name: str | None,
        in_features: int,
        out_features: int,
        layout: Layout,
        weight_name: str = "weight",
    ) -> None:
        self.identity = LayerIdentity(name, in_features, out_features, layout)
        self.scales = LayerScales(self.identity)
        self.weight_cache = WeightCache()
        self.weight_name = weight_name
        self.module: Callable[[], nn.Module | None] = lambda: None
        # What it follows outside `autocast`.
        self.own_scope: Scope | None = None
        self.fp8_all_gather = False
        self.communication = Communication()
        self.checks = LayerChecks()
        # Whether a first microbatch replaces `main_grad`. Not if someone else zeroes it.
        self.overwrites_main_grad = True
        self.source: WeightSource | None = None
        # Those of the last FP8 forward.
        self.recipe: Recipe | None = None
        self.amax_group: torch.distributed.ProcessGroup | None = None
        # Names this state in compiled graphs. As an input and not a constant, it lets equal layers share one.
        with torch.inference_mode(False):
            self.handle = handle_to(weakref.ref(self))
            self.anchor = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new layer with the same scales, and no cache or place in a table."""
        identity = self.identity
        sizes = (identity.in_features, identity.out_features)
        state = (stored_scales.encode(self.scales), self.own_scope, self.fp8_all_gather, self.communication)
        return type(self), (identity.given_name, *sizes, identity.layout, self.weight_name), state

    def __setstate__(self, state: tuple[Tensor, Scope | None, bool, Communication]) -> None:
        scales, self.own_scope, self.fp8_all_gather, self.communication = state
        self.identity.is_copy = True
        stored_scales.decode(self.scales, scales)

    def belong_to(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.scales.weight.watch(self.module, self.weight_name)

    def reset_scales(self) -> None:
        self.scales.reset()
        self.forget_weight()

    def parameter(self) -> Tensor:
        return getattr(self.module(), self.weight_name)

    def forget_weight(self) -> None:
        self.weight_cache.clear()
        if self.source is not None:
            self.source.clear()

    def begin(
        self,
        shape: torch.Size,
        device: torch.device,
        dtype: torch.dtype,
        is_first_microbatch: bool | None,
        fuse_wgrad: bool,
        grad_enabled: bool,
        scope: Scope | None = None,
    ) -> Call:
        """Decides a forward pass on an input of `shape`, or recalls the one that is being recomputed.

        `scope` is that of an `autocast` inside a compiled graph.
        """
        phase, innermost = autograd_state.current_phase(grad_enabled), enter_layer()
        block = scope or innermost
        scope = block.for_layer(self.own_scope)
        attributes = vars(self.module() or self)
        weight = attributes.get("_parameters", {}).get(self.weight_name)
        if type(weight) is not nn.Parameter and is_dtensor(weight):
            self.identity.layout = layout_of_weight(weight, self.identity.layout)
        runs = self.identity.layout.runs(shape)
        call = Call(scope.plan, scope.group, dtype, phase.training, fuse_wgrad, runs, _UNWATCHED)
        if phase.replaying is not None:
            call = self._repeat(scope, replay.recall(phase, self), call)
        elif dry_runs.is_dry_run() or (device == _META and self.scales.are_real()):
            call = Call(scope.plan.measuring, None, dtype, False, False, runs, _UNWATCHED)
            call.recasts_weight = "_is_fsdp_managed_module" in attributes
            if self.identity.layout.split_axes and not dry_runs.has_fake_tensors():
                self.checks.compare_with_tp_ranks(self, scope, call, shape, device)
        else:
            if block.group is not None and call.training and not group_state(block.group).amax_recipe_checked:
                check_amax_group(block.description, scope.reduces_over_group, block.group, device)
            if scope.group is not None and call.training:
                self.checks.check_mode(self, scope, attributes.get("training", True))
            if self.identity.layout.split_axes:
                self.checks.compare_with_tp_ranks(self, scope, call, shape, device)
            if fuse_wgrad or self.identity.layout.mode is not None:
                self.checks.check_ddp(self, call)
            if scope.recipe is not None and (call.training or self.recipe is None):
                self.recipe, self.amax_group = scope.recipe, scope.group
            if call.plan.is_delayed and not call.training:
                self._follow_weight(call)
            if call.plan.is_delayed:
                scope.enrol(self.scales, device, call.training)
                call.row, call.epoch = self.scales.home, scope.epoch
            if hooks.installed is not None and self.is_watched:
                refuse_capture("the debugger", "Call debug.end_debug() first.")
                call.plan, call.watchers = hooks.installed(self.identity, call.plan, call.training, shape)
            if is_first_microbatch is not None:
                self._begin_microbatch(call, is_first_microbatch)
            if "_is_fsdp_managed_module" in attributes:
                if fuse_wgrad and call.training and not hasattr(weight, "main_grad"):
                    raise RuntimeError(
                        f"{self.identity.name}: FSDP2 cannot reduce the gradients of fuse_wgrad_accumulation"
                    )
                if call.can_cast_again("weight"):
                    call.recasts_weight, call.memo = True, {}
        if phase.recording:
            if call.memo is None:
                call.memo = {}
            replay.record(phase, self, call)
        return call

    def await_gradient_update(self, call: Call) -> None:
        """Has the gradient's scale renewed when this backward pass ends, or by `update_scales`."""
        self.scales.steps.ran_backward = True
        table = None if call.row is None else call.row.table
        if table is not None and table.updated_by == "update_scales":
            table.waiting[BACKWARD].add(self.scales)
        elif table is not None:
            backward_update().add(table, self.scales)

    def _follow_weight(self, call: Call) -> None:
        """Evaluation measures its tensors if the weight is no longer that of the delayed scales."""
        if self.scales.weight.known_change(self.scales.is_split):
            call.plan = call.plan.measuring
        else:
            call.measures = self.scales.suspected_change()

    def _begin_microbatch(self, call: Call, is_first: bool) -> None:
        if any(call.plan.uses["weight"]):
            call.is_first_microbatch = bool(is_first)
        if is_first:
            self.weight_cache.discard(call.training)
            if call.fuses_wgrad and call.training and self.overwrites_main_grad:
                main_grad.start_step(self.parameter())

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


def named_linear_states(model: nn.Module) -> Iterator[tuple[str, LinearState]]:
    """Every state with its module's path, and its weight's name if the module has several."""
    for path, module in model.named_modules():
        states = getattr(module, "_linear_states", ())
        for state in states:
            yield (path if len(states) == 1 else f"{path}.{state.weight_name}".lstrip(".")), state


def update_converted(states: list[LinearState], group: torch.distributed.ProcessGroup | None) -> None:
    by_scope: dict[ConvertedScope, list[LayerScales]] = {}
    for state in states:
        if isinstance(state.own_scope, ConvertedScope):
            by_scope.setdefault(state.own_scope, []).append(state.scales)
    for scope, layers in by_scope.items():
        scope.update_scales(layers, group)
