"""What one layer checks about the other ranks, so that a wrong set-up neither hangs nor trains on."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch.nn.parallel import DistributedDataParallel

from distfp8 import _compat
from distfp8.checks import data_parallel, input_shapes
from distfp8.checks.amax_group import ALL_RANKS_RUN_IT, check_amax_group
from distfp8.checks.compare import check_same, is_simulated
from distfp8.checks.replicas import Replicas, replicas_of
from distfp8.linear.call import Call
from distfp8.parallel.group_state import group_state
from distfp8.parallel.layout import Layout
from distfp8.parallel.overlap import Communication
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.scope import Scope

# A schedule of static scales has no end of recipes. All ranks forget at the same time.
_RECIPES_REMEMBERED = 64
_NOT_AVERAGED = (
    "DistributedDataParallel does not average main_grad. With fuse_wgrad_accumulation, all-reduce it "
    "yourself."
)


class Layer(Protocol):
    identity: LayerIdentity
    communication: Communication
    module: Callable[[], torch.nn.Module | None]
    weight_name: str


class LayerChecks:
    def __init__(self) -> None:
        # What was last compared.
        self._layout: Layout | None = None
        self._shape: torch.Size | None = None
        self._recipes: set[str] = set()  # Shared by the layers of a group.
        self._ddp: weakref.ref[DistributedDataParallel] | None = None
        self._replicas: Replicas | None = None
        self._number = 0
        self._was_in_train_mode = False

    def run(
        self, state: Layer, call: Call, block: Scope, scope: Scope, shape: torch.Size, device: torch.device
    ) -> None:
        """Before a forward pass under `scope`, inside the `autocast` of `block`."""
        if block.group is not None and call.training and not group_state(block.group).amax_recipe_checked:
            check_amax_group(block.description, scope.reduces_over_group, block.group, device)
        if scope.group is not None and call.training:
            self._check_mode(state, scope)
        if call.layout.split_axes:
            self.compare_with_tp_ranks(state, scope, call, shape, device)
        if call.fuses_wgrad or call.wgrad_queue is not None or call.layout.mode is not None:
            self._check_ddp(state, call)

    def compare_with_tp_ranks(
        self, state: Layer, scope: Scope, call: Call, shape: torch.Size, device: torch.device
    ) -> None:
        """All at a layer's first call and the group's first use of a recipe, and later each new shape."""
        layout = state.identity.layout
        assert layout.group is not None
        if layout.mode is None and not (call.training and any(c.may_span_tp for c in call.plan.casts)):
            return  # Some ranks may run it alone.
        recipe = scope.describe(state.identity)
        if self._layout is not layout or recipe not in self._recipes:
            self._compare_all(state, recipe, call.dtype, shape, device)
        elif shape != self._shape and layout.sends_tokens(call.training) and call.groups is None:
            input_shapes.check_shape(shape, layout.mode, _ranks_of(state), layout.group)
            self._shape = shape
        if call.training and self._replicas is not None:
            self._replicas.trained[self._number] = state.module

    def _compare_all(
        self, state: Layer, recipe: str, dtype: torch.dtype, shape: torch.Size, device: torch.device
    ) -> None:
        layer, layout = state.identity, state.identity.layout
        assert layout.group is not None
        settings = {
            "recipe": recipe,
            "features": f"{layer.in_features} to {layer.out_features}",
            "parallel_mode": f"{layout.mode}{' with sequence_parallel' * layout.sequence_parallel}",
            "dtype": str(dtype),
            # A plain layer's ranks may have any number of tokens.
            "input shape": str(tuple(shape)) if layout.mode else "any",
            **{name: str(value) for name, value in state.communication._asdict().items()},
        }
        check_same(settings, _ranks_of(state), layout.group, device)
        self._recipes = group_state(layout.group).recipes
        if len(self._recipes) == _RECIPES_REMEMBERED:
            self._recipes.clear()
        self._recipes.add(recipe)
        if layout.mode is not None and not is_simulated(layout.group, device):
            input_shapes.add_known_shape(shape, layout.mode, layout.group, device)
            if self._layout is not layout:
                self._replicas = replicas_of(layout.group)
                self._number = self._replicas.new_number()
        self._layout, self._shape = layout, None

    def _check_mode(self, state: Layer, scope: Scope) -> None:
        """For a pass with gradients on. A layer that was always in eval mode is no sign of validation."""
        in_train_mode = getattr(state.module(), "training", True)
        self._was_in_train_mode |= in_train_mode
        if self._was_in_train_mode and not in_train_mode and scope.reduces_over_group:
            state.identity.notify(f"a layer runs in eval mode with gradients on. {ALL_RANKS_RUN_IT}")

    def _check_ddp(self, state: Layer, call: Call) -> None:
        ddp = _compat.active_ddp()
        if ddp is None or (self._ddp is not None and self._ddp() is ddp):
            return
        layer, weight = state.identity, getattr(state.module(), state.weight_name, None)
        ranks = [] if weight is None else data_parallel.ranks_averaging(ddp, weight)
        if layer.layout.mode is not None and layer.layout.group is not None:
            wrapper = "the process_group of DistributedDataParallel"
            data_parallel.check_apart(layer.name, wrapper, ranks, layer.layout.group)
        if call.wgrad_queue is not None and ranks:
            raise RuntimeError(f"{layer.name}: DistributedDataParallel cannot wait for delay_wgrad_compute")
        if call.fuses_wgrad and len(ranks) > 1:
            layer.notify(_NOT_AVERAGED)
        self._ddp = weakref.ref(ddp)


def _ranks_of(state: Layer) -> str:
    return f"{state.identity.name}: the tensor-parallel ranks"
