"""`autocast`: which recipe the layers inside it follow."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.parallel.layout import checked_group
from distfp8.quantization.delayed import LayerScales, ScaleTable
from distfp8.quantization.plan import HIGH_PRECISION, plan_for
from distfp8.quantization.scale_bank import FORWARD
from distfp8.quantization.updates import PendingUpdate
from distfp8.recipe import DelayedScaling, Recipe

_DEFAULT_RECIPE = DelayedScaling()


class Scope:
    """The settings of one `autocast` block. `recipe` is None in high precision."""

    def __init__(
        self, recipe: Recipe | None, group: ProcessGroup | None, update: PendingUpdate | None
    ) -> None:
        self.recipe, self.group = recipe, group
        self.plan = HIGH_PRECISION if recipe is None else plan_for(recipe)
        # Shared by nested blocks, and run by the outermost.
        self.update = update
        self._tables: dict[torch.device, ScaleTable] = {}

    def enrol(self, layer: LayerScales, device: torch.device, training: bool) -> None:
        """Readies a layer's delayed scales for a forward pass."""
        assert isinstance(self.recipe, DelayedScaling) and self.update is not None
        if not training:
            layer.read_only(self.recipe, device)
            return
        table = self._tables.get(device)
        if table is None:
            table = self._tables[device] = ScaleTable.get(self.recipe, device, self.group)
        layer.move_to(table)
        self.update.add(table, layer)


class _ThreadState(threading.local):
    scope = Scope(None, None, None)
    layers_run = 0


_state = _ThreadState()


def enter_layer() -> Scope:
    """Notes that a layer runs, and returns the innermost `autocast`."""
    _state.layers_run += 1
    return _state.scope


@contextlib.contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: ProcessGroup | None = None,
) -> Iterator[None]:
    """Runs the distfp8 layers inside in FP8. Wrap the forward pass; backward follows it by itself.

    Amax is reduced over each layer's `tp_group`, and over `amax_reduction_group` if that is given.
    Blocks nest, and leaving the outermost one updates the forward scales of delayed scaling.
    """
    if calibrating is not False:
        raise ValueError("calibrating is not supported; pass the recipe by keyword: autocast(recipe=...)")
    if enabled not in (True, False):
        raise TypeError(f"enabled must be True or False, not {enabled!r}; pass a recipe as recipe=...")
    group = checked_group(amax_reduction_group, "amax_reduction_group")
    recipe = _DEFAULT_RECIPE if recipe is None else recipe
    outer, layers_before = _state.scope, _state.layers_run
    update = outer.update or PendingUpdate(FORWARD)
    _state.scope = Scope(recipe if enabled else None, group, update)
    try:
        yield
    finally:
        _state.scope = outer
    idle = _state.layers_run == layers_before and torch.is_grad_enabled()
    if idle and enabled and group is not None and getattr(recipe, "reduce_amax", False):
        warnings.warn(
            "this rank ran no layer in an autocast with an amax_reduction_group. Ranks that did will wait "
            "for it: give it an input with zero rows instead.",
            stacklevel=3,
        )
    if outer.update is None:
        update()


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: ProcessGroup | None = None,
) -> AbstractContextManager[None]:
    """`autocast` under Transformer Engine's older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def is_fp8_available(return_reason: bool = False) -> Any:
    """Whether the current GPU has FP8 tensor cores; with `return_reason`, (that, why not)."""
    supported, reason = kernels.fp8_support()
    return (supported, reason) if return_reason else supported
