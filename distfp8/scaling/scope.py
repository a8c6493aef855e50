"""The recipe that a layer follows, and who updates its delayed scales."""

import dataclasses
import functools
import threading
from typing import Any

import torch
from torch.distributed import ProcessGroup

from distfp8.quantization.plan import HIGH_PRECISION, Gemm, Plan, Reach
from distfp8.recipe import DelayedScaling, Recipe, Stateful, checked_recipe, describe, shared_plan
from distfp8.scaling.delayed.reminder import Reminder
from distfp8.scaling.delayed.scale_bank import BACKWARD, FORWARD
from distfp8.scaling.delayed.state import LayerScales, ScaleTable
from distfp8.scaling.delayed.updates import PendingUpdate
from distfp8.scaling.identity import LayerIdentity

_DEFAULT_RECIPE = DelayedScaling()
_OLD_SCALES = (
    "a layer has other weights than its delayed scales were measured with, and a pass with gradients on goes "
    "on from those scales. Use warm_start=True, or evaluate under torch.no_grad()."
)
_CALL_UPDATE = "for a converted model, call distfp8.update_scales(model) once a step"


class Scope:
    """The settings of one `autocast` block. `recipe` is None in high precision, and `update` outside."""

    def __init__(
        self,
        recipe: Recipe | None,
        group: ProcessGroup | None,
        update: PendingUpdate | None,
        names_recipe: bool = True,
        fp8_wgrad: bool = True,
    ) -> None:
        self.recipe, self.group, self.names_recipe, self.fp8_wgrad = recipe, group, names_recipe, fp8_wgrad
        # None if each layer has its own.
        self._plan: Plan | None = HIGH_PRECISION
        if recipe is not None:
            self._plan = None if checked_recipe(recipe).plans_by_layer else self._edited(shared_plan(recipe))
        # Shared by nested blocks, and run by the outermost.
        self.update = update
        # The same object for as long as the delayed forward scales stay as they are.
        self.epoch: object = update
        self._tables: dict[tuple[Stateful, torch.device], ScaleTable] = {}
        self._last_table: ScaleTable | None = None
        self._with_own_recipe: dict[Scope, Scope] = {}

    def _edited(self, plan: Plan) -> Plan:
        return plan if self.fp8_wgrad else dataclasses.replace(plan, wgrad=Gemm())

    def plan(self, layer: LayerIdentity) -> Plan:
        return self._plan or self._edited(layer.own_plan(self.recipe, layer.name))

    @functools.cached_property
    def description(self) -> str:
        return describe(self.recipe) + ("" if self.fp8_wgrad else " without FP8 in wgrad")

    def describe(self, layer: LayerIdentity) -> str:
        """With what a user's recipe has made of this layer."""
        return self.description if self._plan else f"{self.description}: {self.plan(layer).description}"

    @property
    def reduces_over_group(self) -> bool:
        if self.group is None or self._plan is None:
            return self.group is not None
        # A delayed cast that spans the TP ranks reaches the group in its update.
        return any(cast.reach + (cast.source == "delayed") >= Reach.GROUP for cast in self._plan.casts)

    def for_layer(self, own: "Scope | None") -> "Scope":
        """A converted layer keeps its own recipe, unless an `autocast` names one or switches FP8 off."""
        if own is None or self.names_recipe:
            return self
        if self.update is None:
            return own
        if own not in self._with_own_recipe:
            self._with_own_recipe[own] = Scope(own.recipe, self.group, self.update, True, own.fp8_wgrad)
        return self._with_own_recipe[own]

    def register(self, layer: LayerScales, recipe: Stateful, device: torch.device) -> None:
        """Readies a layer's delayed scales for a forward pass in training."""
        table = self._last_table
        # Hashing a recipe is slow, and most layers follow the one before.
        if table is None or table.recipe is not recipe or table.device != device:
            table = self._last_table = self._tables.get((recipe, device)) or self._new_table(recipe, device)
        if layer.weight.is_new:
            self._meet_new_weight(layer, recipe)
        layer.weight.take()
        layer.move_to(table)
        self._await_update(table, layer)

    def _meet_new_weight(self, layer: LayerScales, recipe: Stateful) -> None:
        if layer.has_another_models_weight():
            # Without a warm start, the scale 1 would be no better than the old ones.
            if recipe.warm_start:
                layer.reset()
            else:
                layer.identity.notify(_OLD_SCALES)
        layer.weight.note_training()

    def _new_table(self, recipe: Stateful, device: torch.device) -> ScaleTable:
        self._tables[recipe, device] = self._table(recipe, device)
        return self._tables[recipe, device]

    def _table(self, recipe: Stateful, device: torch.device) -> ScaleTable:
        return ScaleTable.get(recipe, device, self.group)

    def _await_update(self, table: ScaleTable, layer: LayerScales) -> None:
        assert self.update is not None
        self.update.add(table, layer)
        self.update.reminder.note_use(layer.steps)


class ConvertedScope(Scope):
    """What the layers of one `convert` call follow outside `autocast`."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe, None, None)
        self.epoch, self._reminder = object(), Reminder(_CALL_UPDATE)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedScope, (self.recipe,)

    def _table(self, recipe: Stateful, device: torch.device) -> ScaleTable:
        return ScaleTable(recipe, device, None, "update_scales")

    def _await_update(self, table: ScaleTable, layer: LayerScales) -> None:
        table.waiting[FORWARD].add(layer)
        self._reminder.note_use(layer.steps)

    def update_scales(self, layers: list[LayerScales], group: ProcessGroup | None) -> None:
        """Does the same work whether or not `layers` ran, so that a CUDA graph may replay it."""
        if group is not None:
            self._share(layers, group)
        for layer in layers:
            table = None if layer.home is None else layer.home.table
            if table is not None and table.updated_by == "update_scales":
                for waiting in table.waiting:
                    waiting.add(layer)
        # Not in order of use, which differs between ranks that skip layers.
        for table in sorted(self._tables.values(), key=lambda table: table.description):
            for direction in (FORWARD, BACKWARD):
                table.update(direction, group if table.recipe.reduce_amax else None)
        self.epoch, self._reminder = object(), Reminder(_CALL_UPDATE)

    def _share(self, layers: list[LayerScales], group: ProcessGroup) -> None:
        by_recipe: dict[Stateful, list[LayerScales]] = {}
        for layer in layers:
            recipe = self.plan(layer.identity).history
            if recipe is not None and recipe.reduce_amax:
                by_recipe.setdefault(recipe, []).append(layer)
        for recipe, members in by_recipe.items():
            tables = [table for table in self._tables.values() if table.recipe == recipe]
            if not tables:
                # This rank has run none of them, and the others wait for it.
                weight = members[0].weight.parameter()
                assert weight is not None
                tables = [self._new_table(recipe, weight.device)]
            for table in tables:
                table.share(members, group)


class SelfUpdatingScope(Scope):
    """For a framework whose schedule tells no layer where a forward pass ends.

    Forward scales are updated when a layer comes round again, or when a backward pass ends. Either is before
    their next use, so the numbers are those of an `autocast` around each forward pass.
    """

    def __init__(self, recipe: Recipe, group: ProcessGroup | None, fp8_wgrad: bool) -> None:
        super().__init__(recipe, group, None, True, fp8_wgrad)

    def __deepcopy__(self, memo: dict[int, object]) -> "SelfUpdatingScope":
        return self

    @property
    def is_in_mid_pass(self) -> bool:
        return any(table.waiting[FORWARD] for table in self._tables.values())

    def _table(self, recipe: Stateful, device: torch.device) -> ScaleTable:
        return ScaleTable(recipe, device, self.group, "layers")

    def _await_update(self, table: ScaleTable, layer: LayerScales) -> None:
        if layer in table.waiting[FORWARD]:
            table.update(FORWARD)
        table.waiting[FORWARD].add(layer)


def block_scope(
    enabled: bool, recipe: Recipe | None, group: ProcessGroup | None, update: PendingUpdate
) -> Scope:
    """For the arguments of an `autocast`."""
    if not enabled:
        return Scope(None, group, update)
    return Scope(
        _DEFAULT_RECIPE if recipe is None else recipe, group, update, names_recipe=recipe is not None
    )


class _ThreadState(threading.local):
    # That of the innermost `autocast`.
    scope = Scope(None, None, None, names_recipe=False)
    layers_run = 0

    def __init__(self) -> None:
        # For each open block: the block, the scope around it, and `layers_run` at its start.
        self.open: list[tuple[object, Scope, int]] = []


this_thread = _ThreadState()
