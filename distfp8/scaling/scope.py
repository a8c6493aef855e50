"""The recipe that a layer follows, and who updates its delayed scales."""

import dataclasses
import functools
from typing import Any

import torch
from torch.distributed import ProcessGroup

from distfp8.quantization.plan import HIGH_PRECISION, Gemm, Reach, plan_for
from distfp8.recipe import Recipe, Stateful, describe
from distfp8.scaling.delayed.reminder import Reminder
from distfp8.scaling.delayed.scale_bank import BACKWARD, FORWARD
from distfp8.scaling.delayed.state import LayerScales, ScaleTable
from distfp8.scaling.delayed.updates import PendingUpdate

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
    ) -> None:
        self.recipe, self.group, self.names_recipe = recipe, group, names_recipe
        self.plan = HIGH_PRECISION if recipe is None else plan_for(recipe)
        # Shared by nested blocks, and run by the outermost.
        self.update = update
        # The same object for as long as the delayed forward scales stay as they are.
        self.epoch: object = update
        self._tables: dict[torch.device, ScaleTable] = {}
        self._with_own_recipe: dict[Scope, Scope] = {}

    @functools.cached_property
    def description(self) -> str:
        has_fp8_wgrad = self.recipe is None or self.plan.wgrad == plan_for(self.recipe).wgrad
        return describe(self.recipe) + ("" if has_fp8_wgrad else " without FP8 in wgrad")

    @property
    def reduces_over_group(self) -> bool:
        # A delayed cast that spans the TP ranks reaches the group in its update.
        reaches = (cast.reach + (cast.source == "delayed") for cast in self.plan.casts)
        return self.group is not None and any(reach >= Reach.GROUP for reach in reaches)

    def for_layer(self, own: "Scope | None") -> "Scope":
        """A converted layer keeps its own recipe, unless an `autocast` names one or switches FP8 off."""
        if own is None or self.names_recipe:
            return self
        if self.update is None:
            return own
        if own not in self._with_own_recipe:
            self._with_own_recipe[own] = Scope(own.recipe, self.group, self.update)
            self._with_own_recipe[own].plan = own.plan
        return self._with_own_recipe[own]

    def enrol(self, layer: LayerScales, device: torch.device, training: bool) -> None:
        """Readies a layer's delayed scales for a forward pass."""
        assert isinstance(self.recipe, Stateful)
        if not training:
            layer.read_only(self.recipe, device)
            return
        table = self._tables.get(device)
        if table is None:
            table = self._tables[device] = self._table(self.recipe, device)
        if layer.has_another_models_weight():
            # Without a warm start, the scale 1 would be no better than the old ones.
            if self.recipe.warm_start:
                layer.reset()
            else:
                layer.identity.notify(_OLD_SCALES)
        layer.weight.note_training()
        layer.move_to(table)
        self._await_update(table, layer)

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
        if not (self.plan.is_delayed and isinstance(self.recipe, Stateful) and self.recipe.reduce_amax):
            group = None
        if group is not None:
            self._share(layers, group)
        for layer in layers:
            table = None if layer.home is None else layer.home.table
            if table is not None and table.updated_by == "update_scales":
                for waiting in table.waiting:
                    waiting.add(layer)
        for table in self._tables.values():
            table.update(FORWARD, group)
            table.update(BACKWARD, group)
        self.epoch, self._reminder = object(), Reminder(_CALL_UPDATE)

    def _share(self, layers: list[LayerScales], group: ProcessGroup) -> None:
        if not self._tables:
            # This rank has run none of them, and the others wait for it.
            weight = layers[0].weight.parameter()
            assert isinstance(self.recipe, Stateful) and weight is not None
            self._tables[weight.device] = self._table(self.recipe, weight.device)
        for table in self._tables.values():
            table.share(layers, group)


class SelfUpdatingScope(Scope):
    """For a framework whose schedule tells no layer where a forward pass ends.

    Forward scales are updated when a layer comes round again, or when a backward pass ends. Either is before
    their next use, so the numbers are those of an `autocast` around each forward pass.
    """

    def __init__(self, recipe: Recipe, group: ProcessGroup | None, fp8_wgrad: bool) -> None:
        super().__init__(recipe, group, None)
        if not fp8_wgrad:
            self.plan = dataclasses.replace(self.plan, wgrad=Gemm())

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
