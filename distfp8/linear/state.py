"""What a linear layer keeps from one call to the next, and every side effect of a call."""

import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distfp8 import _compat
from distfp8.capture import is_capturing, refuse_capture
from distfp8.compile.compiler_state import handle_to
from distfp8.linear import hooks
from distfp8.linear.call import Call, WeightSource
from distfp8.linear.checks import LayerChecks
from distfp8.linear.weights import main_grad, precompute, precomputed_weight, stored
from distfp8.linear.weights.cache import WeightCache
from distfp8.linear.weights.wgrad_queue import WgradQueue
from distfp8.memory import autograd_state, replay
from distfp8.parallel.distributed_tensors import is_dtensor, layout_of_weight
from distfp8.parallel.layout import Experts, Layout
from distfp8.parallel.overlap import Communication
from distfp8.quantization.plan import Cast
from distfp8.quantization.weight import Float8Weight
from distfp8.recipe import Recipe
from distfp8.scaling import dry_runs
from distfp8.scaling.delayed import stored_scales
from distfp8.scaling.delayed.state import LayerScales
from distfp8.scaling.delayed.updates import backward_update
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.scope import ConvertedScope, Scope, this_thread
from distfp8_kernels import Groups

_META = torch.device("meta")
# How many tokens each expert has.
Counts = Sequence[int] | Tensor | Groups


class LinearState:
    # Whether the debugger sees it.
    is_watched = True
    # Set by a training loop that cannot pass `is_first_microbatch`, and clears the cache after each step.
    caches_weight = False
    _dtensor_version = 0

    def __init__(
        self,
        name: str | None,
        in_features: int,
        out_features: int,
        layout: Layout,
        weight_name: str = "weight",
        experts: Experts | None = None,
    ) -> None:
        self.identity = LayerIdentity(name, in_features, out_features, layout, experts)
        self.scales = LayerScales(self.identity)
        self.weight_cache, self.wgrad_queue = WeightCache(), WgradQueue()
        self.precomputed = precomputed_weight.PrecomputedWeight()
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
            # Takes the weight's place in a graph that must run backward, but gives the weight no gradient.
            self.anchor = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new layer with the same scales, and no cache or place in a table."""
        identity = self.identity
        sizes = (identity.in_features, identity.out_features)
        state = (stored_scales.encode(self.scales), self.own_scope, self.fp8_all_gather, self.communication)
        return (
            type(self),
            (identity.given_name, *sizes, identity.layout, self.weight_name, identity.experts),
            state,
        )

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

    def parameters(self) -> list[Tensor]:
        """All parts of the weight."""
        module = self.module()
        parts = [names for names in getattr(module, "_weight_names", ()) if names[0] == self.weight_name]
        return [getattr(module, name) for name in (parts[0] if parts else [self.weight_name])]

    def forget_weight(self, until_next_pass: bool = False) -> None:
        """With `until_next_pass`, the optimizer's copies keep their memory, and are then cast together."""
        self.weight_cache.clear()
        if not until_next_pass:
            self.precomputed.clear()
        elif self.precomputed.owner is not None:
            self.precomputed.owner.postpone()
        if self.source is not None:
            self.source.clear(until_next_pass)

    def prepare(
        self,
        shape: torch.Size,
        device: torch.device,
        dtype: torch.dtype,
        grad_enabled: bool,
        is_first_microbatch: bool | None = None,
        fuse_wgrad: bool = False,
        delay_wgrad: bool = False,
        counts: Counts | None = None,
        block: Scope | None = None,
    ) -> Call:
        """Decides a forward pass on an input of `shape`, or recalls the one that is being recomputed.

        `block` is the scope of an `autocast` inside a compiled graph.
        """
        this_thread.layers_run += 1
        phase, module = autograd_state.current_phase(grad_enabled), self.module()
        block = block or this_thread.scope
        weight = None if module is None else module._parameters.get(self.weight_name)
        scope, layout = block.for_layer(self.own_scope), self._layout(weight)
        call = Call(
            scope.plan(self.identity), self.scales, layout, self.communication, dtype, layout.runs(shape)
        )
        call.training, call.amax_group, call.fp8_all_gather = phase.training, scope.group, self.fp8_all_gather
        call.fuses_wgrad, call.wgrad_queue = fuse_wgrad, self.wgrad_queue if delay_wgrad else None
        if counts is not None:
            call.groups = self.groups(counts, math.prod(shape[:-1]), device)
        if phase.replaying is not None:
            call = self._recall(replay.recall(phase, self), call, scope)
        elif dry_runs.is_dry_run() or (device == _META and self.scales.are_real()):
            self._leave_no_trace(call, scope, shape, device)
        else:
            if type(weight) is Float8Weight:
                stored.check_recipe(weight, scope.recipe, call.plan, self.identity)
            if block.group or scope.group or layout.group or fuse_wgrad or delay_wgrad:
                self.checks.run(self, call, block, scope, shape, device)
            if scope.recipe is not None and (call.training or self.recipe is None):
                self.recipe, self.amax_group = scope.recipe, scope.group
            if call.plan.history is not None:
                self._find_delayed_scales(call, scope, device)
            if hooks.installed is not None and self.is_watched:
                refuse_capture("the debugger", "Call debug.end_debug() first.")
                call.plan, call.watchers = hooks.installed(
                    self.identity, call.plan, call.training, shape, call.groups
                )
            is_frozen = weight is not None and not weight.requires_grad and self._is_frozen()
            if is_first_microbatch is not None:
                self._begin_microbatch(call, is_first_microbatch)
            elif self.caches_weight and call.training and (self.fp8_all_gather or not is_frozen):
                self._begin_microbatch(call, False)
            if type(weight) is Float8Weight:
                call.cache = None
                if call.watchers is not None:
                    stored.check_debugger(call.plan, call.watchers, scope.plan(self.identity), self.identity)
            elif _compat.is_under_fsdp(module):
                self._prepare_for_fsdp(call)
            elif is_frozen:
                self._keep_no_copy(call)
            elif precompute.Precompute.any_was_built and call.training and module is not None:
                self._use_precomputed(call, weight)
        if phase.recording:
            call.allow_replay()
            replay.record(phase, self, call)
        return call

    def groups(self, counts: Counts, rows: int, device: torch.device) -> Groups:
        name, experts = self.identity.name, self.identity.matrices
        if isinstance(counts, Tensor) and (counts.is_meta or isinstance(counts, _compat.FakeTensor)):
            # They have no values, and any counts give the same shapes.
            counts = [(rows + index) // counts.numel() for index in range(counts.numel())]
        try:
            groups = counts if isinstance(counts, Groups) else Groups(counts, rows, device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
        if len(groups) != experts:
            raise ValueError(f"{name} has {experts} experts, but got {len(groups)} counts")
        if groups.counts is not None and is_capturing():
            # Their copy to the device would be replayed from memory that is long gone.
            if groups.size is None:
                refuse_capture(f"{name}: a call with unequal counts on the host", "Put them on the GPU.")
            return Groups.unchecked(torch.full((experts,), rows // experts, device=device), rows)
        return groups

    def _layout(self, weight: Tensor | None) -> Layout:
        """A weight that `parallelize_module` has made a DTensor tells its own."""
        if type(weight) is not nn.Parameter and is_dtensor(weight):
            if self.identity.experts is not None:
                raise ValueError(
                    f"{self.identity.name}: the weight of experts cannot be a DTensor. Under FSDP2, call the "
                    "module that was given to fully_shard."
                )
            self.identity.layout = layout_of_weight(weight, self.identity.layout)
            # The cache sees only the local tensor, whose version a DTensor's operations leave as it is.
            if weight is not None and not weight.is_inference() and weight._version != self._dtensor_version:
                self._dtensor_version = weight._version
                self.weight_cache.clear()
        return self.identity.layout

    def _recall(self, original: Call | None, ordinary: Call, scope: Scope) -> Call:
        if original is None:
            if scope.recipe is not None or self.recipe is not None:
                raise RuntimeError(
                    f"{self.identity.name} runs inside a backward pass, but not as the recomputation of a "
                    "checkpoint, so its FP8 recipe and scales are unknown. Use torch.utils.checkpoint."
                )
            return ordinary
        if original.plan.is_delayed and autograd_state.in_backward():
            backward_update(original.thread)
        return dataclasses.replace(original, is_replay=True, groups=ordinary.groups)

    def _leave_no_trace(self, call: Call, scope: Scope, shape: torch.Size, device: torch.device) -> None:
        """For a pass that a tool runs only for its shapes."""
        call.plan, call.training, call.amax_group = call.plan.measuring, False, None
        call.fuses_wgrad, call.recasts_weight = False, _compat.is_under_fsdp(self.module())
        call.wgrad_queue = None if call.wgrad_queue is None else WgradQueue()
        if call.layout.split_axes and not dry_runs.has_fake_tensors():
            self.checks.compare_with_tp_ranks(self, scope, call, shape, device)

    def _find_delayed_scales(self, call: Call, scope: Scope, device: torch.device) -> None:
        recipe = call.plan.history
        if call.training:
            scope.register(self.scales, recipe, device)
        else:
            self._follow_weight(call)
            if not call.plan.is_delayed:
                return
            self.scales.read_only(recipe, device)
        call.row, call.epoch, call.thread = self.scales.home, scope.epoch, threading.get_ident()

    def _follow_weight(self, call: Call) -> None:
        """Evaluation measures its tensors if the weight is no longer that of the delayed scales."""
        if self.scales.weight.known_change(self.scales.is_split):
            call.plan = call.plan.measuring
        else:
            call.measures = self.scales.suspected_change()

    def _begin_microbatch(self, call: Call, is_first: bool) -> None:
        if any(call.plan.uses["weight"]):
            call.cache, call.is_first_microbatch = self.weight_cache, bool(is_first)
        if is_first:
            self.weight_cache.discard(call.training)
            if call.fuses_wgrad and call.training and self.overwrites_main_grad:
                main_grad.start_step(self.parameter())

    def _is_frozen(self) -> bool:
        return not any(part.requires_grad for part in self.parameters())

    def _keep_no_copy(self, call: Call) -> None:
        """Of a frozen weight. It has no gradient or optimizer state, beside which a copy would be small."""
        if not call.training or call.cache is not None or not call.can_cast_again("weight"):
            return
        parts = self.parameters()
        if not any(part.is_inference() for part in parts):
            call.recasts_weight, call.saved_scales = True, {}
            call.weight_versions = [(part, part._version) for part in parts]

    def _use_precomputed(self, call: Call, weight: Tensor | None) -> None:
        """Not in a CUDA graph, whose replays would not notice a load."""
        owner, uses = precompute.owner_of(weight), call.plan.uses["weight"]
        if owner is None or weight is None or not weight.requires_grad or is_capturing():
            return
        if type(uses.rowwise) is not Cast or type(uses.columnwise) is not Cast:
            return
        if owner.keeps_one_copy[id(weight)] and "weight" not in (call.watchers or ()):
            call.transposes_weight = precomputed_weight.can_transpose(uses, self.identity)
            call.keeps_one_copy = call.transposes_weight or precomputed_weight.can_measure_in_backward(
                uses.columnwise
            )
            call.weight_versions = [(part, part._version) for part in self.parameters()]
        is_first = bool(call.is_first_microbatch)
        self.precomputed.begin(owner, weight, call.caster(True, None), call.keeps_one_copy, is_first)
        call.cache, call.is_first_microbatch = self.precomputed, False

    def _prepare_for_fsdp(self, call: Call) -> None:
        if call.training and call.fuses_wgrad and not hasattr(self.parameter(), "main_grad"):
            raise RuntimeError(f"{call.name}: FSDP2 cannot reduce the gradients of fuse_wgrad_accumulation")
        if call.training and call.wgrad_queue is not None:
            raise RuntimeError(f"{call.name}: FSDP2 cannot reduce the gradients of delay_wgrad_compute")
        if call.can_cast_again("weight"):
            call.recasts_weight, call.saved_scales = True, {}

    def backward_dw(self, is_delayed: bool) -> None:
        if self.wgrad_queue:
            self.wgrad_queue.run_oldest()
        elif is_delayed and any(part.requires_grad for part in self.parameters()):
            raise RuntimeError(f"{self.identity.name}: backward_dw() has no backward pass to finish")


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
    # An optimizer's step that came first has left its cast until the new scales are known.
    for owner in dict.fromkeys(state.precomputed.owner for state in states):
        if owner is not None:
            owner.refresh_unless_waiting()
