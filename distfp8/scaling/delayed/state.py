"""Delayed-scaling state: the tables that update many layers at once, and each layer's place in them."""

import gc
import threading
import warnings
import weakref
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from distfp8._compat import foreach_maximum_
from distfp8.capture import is_capturing, refuse_capture
from distfp8.checks.amax_group import check_in_step
from distfp8.checks.layer_matching import Entry, match_layers
from distfp8.parallel.collectives import all_reduce_max
from distfp8.recipe import Stateful, describe
from distfp8.scaling import optimizer_steps
from distfp8.scaling.delayed.newest_amax import NewestAmax
from distfp8.scaling.delayed.reminder import StepsSinceUpdate
from distfp8.scaling.delayed.scale_bank import (
    BACKWARD,
    FORWARD,
    PASSES,
    SLOT_COUNTS,
    SLOT_OF,
    Message,
    ScaleBank,
    Slots,
    initial_state,
)
from distfp8.scaling.delayed.weight_stamp import Change, WeightStamp
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.weak_set import SharedWeakSet

# A layer keeps its rows in this many tables, so that ranks need not match layers again for an old recipe.
_TABLES_A_LAYER = 4
_LEFT_BEHIND = (
    "delayed scales have moved, for another recipe or for layers that were built later. A CUDA graph "
    "that was captured earlier goes on with its own copy of them: capture it again."
)

_layers: "SharedWeakSet[LayerScales]" = SharedWeakSet()
_tables: "weakref.WeakValueDictionary[object, ScaleTable]" = weakref.WeakValueDictionary()


def live_layers() -> list[LayerIdentity]:
    """Every layer that exists in this process."""
    return [layer.identity for layer in _layers.members()]


class Row:
    """The state of one layer: at `indices` in a table or, with `table` None, in tensors of its own."""

    def __init__(
        self, slots: list[Slots], table: "ScaleTable | None" = None, indices: range = range(0)
    ) -> None:
        self.slots, self.table, self.indices = slots, table, indices
        # Those that may have changed its scales.
        self.forward_updates = 0

    @classmethod
    def detached(
        cls, length: int, limits: tuple[float, float], device: torch.device, experts: int = 1
    ) -> "Row":
        pairs = zip(limits, SLOT_COUNTS, strict=True)
        return cls(
            [Slots(*initial_state(length, experts * width, device), limit, width) for limit, width in pairs]
        )

    def of_expert(self, index: int) -> "Row":
        """Views of one expert's state."""
        slots = []
        for each in self.slots:
            own = slice(index * each.width, (index + 1) * each.width)
            slots.append(Slots(each.scale[own], each.amax_history[:, own], each.fp8_max, each.width))
        return Row(slots)

    @property
    def length(self) -> int:
        return len(self.slots[FORWARD].amax_history)

    @property
    def limits(self) -> tuple[float, float]:
        return self.slots[FORWARD].fp8_max, self.slots[BACKWARD].fp8_max

    def scale_and_amax(self, name: str) -> tuple[Tensor, Tensor]:
        """Views of a tensor's scale and of the newest entry of its history, with a value for each expert."""
        direction, slot = SLOT_OF[name]
        slots = self.slots[direction]
        return slots.scale_of[slot], slots.amax_of[slot]

    def copy_(self, source: "Row") -> "Row":
        for ours, theirs in zip(self.slots, source.slots, strict=True):
            ours.copy_(theirs)
        return self

    def clear(self) -> None:
        for slots in self.slots:
            slots.scale.fill_(1)
            slots.amax_history.zero_()


class LayerScales:
    """A layer's handle on its state, which lives in the table that it last trained under."""

    def __init__(self, identity: LayerIdentity) -> None:
        self.identity = identity
        self.home: Row | None = None
        # Besides its home, a layer has rows in other tables, where other ranks may have run it.
        self.rows: dict[ScaleTable, Row] = {}
        self.has_run = False
        # The layers of its module, which get neighbouring rows so that `fp8_meta` can be one view.
        self.family: tuple[weakref.ref[LayerScales], ...] = (weakref.ref(self),)
        # Tensors that have a scale from an update, and those that the next update gives one.
        self._scaled: set[str] = set()
        self.recorded: set[str] = set()
        # That of a weight which the optimizer has cast, until the next update puts it into the history.
        self.weight_amax: Tensor | None = None
        # Those whose last update may have given them their first, with their columns.
        self._in_doubt: dict[str, tuple[NewestAmax, range]] = {}
        # Those that an update has seen, be it all zeros.
        self.updated: set[str] = set()
        self.weight, self.steps = WeightStamp(), StepsSinceUpdate()
        # What CUDA graphs read and write, which must outlive a move.
        self._in_graphs: dict[int, tuple[Tensor, ...]] = {}
        _layers.add(self)

    def has_scale(self, name: str) -> bool:
        if name in self._in_doubt:
            newest, columns = self._in_doubt.pop(name)
            if newest.is_positive(columns):
                self._scaled.add(name)
        return name in self._scaled

    @property
    def scaled(self) -> set[str]:
        return {name for name in SLOT_OF if self.has_scale(name)}

    def stepped(self, optimizer: Optimizer, parameters: set[int]) -> None:
        weight = self.weight.parameter()
        if id(weight) in parameters:
            self.weight.take()
        self.steps.count(id(weight) in parameters, weight is None or not weight.requires_grad)

    def record_weight(self, amax: Tensor) -> None:
        self.weight_amax = amax
        self.recorded.add("weight")

    def row_in(self, table: "ScaleTable") -> Row:
        if table not in self.rows:
            members = [member for held in self.family if (member := held()) and table not in member.rows]
            rows = table.new_rows(len(members), self.identity.matrices)
            for member, row in zip(members, rows, strict=True):
                member.rows[table] = row if member.home is None else row.copy_(member.home)
                if len(member.rows) > _TABLES_A_LAYER:
                    del member.rows[next(old for old, held in member.rows.items() if held is not member.home)]
        return self.rows[table]

    def move_to(self, table: "ScaleTable") -> None:
        if not (self.has_run and self.home is not None and self.home.table is table):
            self._move(table)
        if is_capturing():
            self._note_capture()

    def _move(self, table: "ScaleTable") -> None:
        if self.home is None or self.home.table is not table:
            refuse_capture("the first step of a layer under a delayed recipe")
            self.announce_move()
        optimizer_steps.tell(self)
        row = self.row_in(table)
        # If the layer never ran here, the row may hold what other ranks measured, and that is newer.
        if self.has_run and self.home is not None and self.home is not row:
            row.copy_(self.home)
        self.home, self.has_run = row, True

    def _note_capture(self) -> None:
        if self.home is not None:
            slots = self.home.slots
            state = tuple(tensor for each in slots for tensor in (each.scale, each.amax_history))
            self._in_graphs[id(state[0])] = state

    def announce_move(self) -> None:
        if self.home is not None and id(self.home.slots[FORWARD].scale) in self._in_graphs:
            warnings.warn(_LEFT_BEHIND, stacklevel=1)

    def follow(self, row: Row) -> None:
        """Reads from a row that other ranks may update, unless the layer has a better home."""
        home = self.home
        if home is None or (home.table is None and (home.length, home.limits) == (row.length, row.limits)):
            self.home = row

    def read_only(self, recipe: Stateful, device: torch.device) -> None:
        """Makes the scales usable on `device`, and joins no table."""
        experts = self.identity.matrices
        if self.home is None:
            self.home = Row.detached(recipe.amax_history_len, recipe.fp8_format.value, device, experts)
        elif self.home.slots[FORWARD].scale.device != device:
            self.home = Row.detached(self.home.length, self.home.limits, device, experts).copy_(self.home)
        if is_capturing():
            self._note_capture()

    def restore(self, saved: Row, scaled: set[str], change: Change = Change.NONE) -> None:
        for row in self.rows.values():
            row.copy_(saved)
        home = self.home
        if home is None or home.table is None or (home.length, home.limits) != (saved.length, saved.limits):
            self.announce_move()
            self.home = saved
        self._scaled, self.recorded, self._in_doubt = scaled, set(), {}
        self.weight_amax = None
        self.weight.note_restore(change)
        optimizer_steps.tell(self)

    def reset(self) -> None:
        """As a layer that has never run: in place, and without waiting for the device."""
        for row in (*self.rows.values(), self.home):
            if row is not None:
                row.clear()
        self._scaled, self.recorded, self.updated, self._in_doubt = set(), set(), set(), {}
        self.weight_amax = None
        self.weight.forget()

    def note_new_weight(self) -> None:
        """For one that was loaded without its scales."""
        if self.scaled or self.recorded:
            self._scaled = set()
            self.weight.note_replacement()

    @property
    def is_split(self) -> bool:
        return bool(self.identity.layout.split_axes)

    def are_real(self) -> bool:
        return self.home is not None and not self.home.slots[FORWARD].scale.is_meta

    def suspected_change(self) -> Tensor | None:
        """On the device, 1 if the weight has changed on any TP rank. They all call this together."""
        changed, group = self.weight.suspected_change(self.is_split), self.identity.layout.group
        if changed is not None and self.is_split and group is not None:
            all_reduce_max(changed, group)
        return changed

    def has_another_models_weight(self) -> bool:
        """Before a training pass. At most the first after a load or a copy waits for the device."""
        if self.weight.others_have_trained() and not is_capturing() and self.suspected_change():
            return True
        return self.weight.was_replaced


class ScaleTable:
    """All layers that train under one recipe and amax group on one device."""

    def __init__(
        self,
        recipe: Stateful,
        device: torch.device,
        group: ProcessGroup | None,
        updated_by: Literal["autocast", "update_scales", "layers"] = "autocast",
    ) -> None:
        self.recipe, self.device, self.group = recipe, device, group
        self.updated_by = updated_by
        self.banks = [ScaleBank(recipe, direction, device) for direction in (FORWARD, BACKWARD)]
        self.waiting: tuple[set[LayerScales], set[LayerScales]] = (set(), set())
        self._rows: list[weakref.ref[Row] | None] = []
        # The rows in the group's message, in order. They stay there even when their layers are gone,
        # because ranks collect garbage at different times.
        self._shared: list[range] = []
        self._messages = [Message(), Message()]
        self._shared_set: set[int] = set()
        self._shared_with: object = None
        self.description = describe(recipe)

    @classmethod
    def get(cls, recipe: Stateful, device: torch.device, group: ProcessGroup | None) -> "ScaleTable":
        group = group if recipe.reduce_amax else None
        # An update takes in a whole table, so it must not hold another thread's pass. The ranks of a group
        # need the same tables, whichever threads they run in.
        key = (recipe, device, threading.get_ident() if group is None else group)
        table = _tables.get(key)
        if table is None:
            table = _tables[key] = cls(recipe, device, group)
        return table

    def new_rows(self, count: int, experts: int) -> list[Row]:
        """Neighbours."""
        run = 0
        for end, held in enumerate(self._rows, 1):
            run = 0 if (held and held()) or end - 1 in self._shared_set else run + 1
            if run == count * experts:
                return [self._new_row(range(at, at + experts)) for at in range(end - run, end, experts)]
        self._grow()
        return self.new_rows(count, experts)

    def _new_row(self, indices: range) -> Row:
        row = Row(
            [Slots(*bank.views(indices), bank.fp8_max, bank.width) for bank in self.banks], self, indices
        )
        row.clear()
        self._rows[indices.start : indices.stop] = [weakref.ref(row)] * len(indices)
        return row

    def _grow(self) -> None:
        # Room for every layer built so far, so that the buffers move only if more are built later.
        # Multiples of 16 keep the update kernel on its aligned path.
        # A model that is converted block by block has a table for each.
        expected = 1 if self.updated_by == "update_scales" else sum(layer.matrices for layer in live_layers())
        size = -(-max(2 * len(self._rows), expected) // 16) * 16
        rows = {row for held in self._rows if held and (row := held())}
        for layer in _layers.members():
            if layer.home is not None and layer.home.table is self:
                layer.announce_move()
        self._rows += [None] * (size - len(self._rows))
        for direction, bank in enumerate(self.banks):
            bank.grow(size)
            for row in rows:
                row.slots[direction].point_at(*bank.views(row.indices))

    def share(self, layers: list[LayerScales], group: ProcessGroup) -> None:
        """Before updates that are given `group`. Its ranks pass the same layers."""
        members = group, [layer.identity.serial for layer in layers]
        if members != self._shared_with:
            self._match_layers(group, layers)
            self._shared_with = members

    def update(self, direction: int, shared_with: ProcessGroup | None = None) -> None:
        """Reduces the amax that the waiting layers recorded, and renews their scales."""
        if direction == FORWARD:
            self.record_weights()
        waiting = sorted(self.waiting[direction], key=lambda layer: layer.identity.serial)
        self.waiting[direction].clear()
        bank, indices = self.banks[direction], [layer.row_in(self).indices for layer in waiting]
        by_tp_group: dict[ProcessGroup, list[int]] = {}
        for layer, own in zip(waiting, indices, strict=True):
            layout = layer.identity.layout
            if layout.group is not None and not layout.lies_within(self.group):
                columns = self._columns_to_reduce(direction, own, layout.gathered)
                by_tp_group.setdefault(layout.group, []).extend(columns)
        for tp_group, listed in by_tp_group.items():
            if listed:
                bank.reduce(bank.message([(listed, None)]), tp_group)
        if self.group is not None and not self._shared_set.issuperset(own.start for own in indices):
            gc.collect()  # Discarded models must not answer on some ranks only.
            self._match_layers(self.group, _layers.members())
        if (group := self.group or shared_with) is not None:
            check_in_step(PASSES[direction], group, self.device)
            bank.reduce(self._messages[direction], group)
            indices = list(dict.fromkeys(self._shared + indices))
        if direction == FORWARD:
            self._count_forward_update(indices)
        self._note_update(direction, waiting)
        bank.update(indices)

    def _count_forward_update(self, indices: list[range]) -> None:
        for own in indices:
            if (held := self._rows[own.start]) and (row := held()):
                row.forward_updates += 1

    def record_weights(self) -> None:
        layers = [layer for layer in self.waiting[FORWARD] if layer.weight_amax is not None]
        if layers:
            newest = [layer.row_in(self).scale_and_amax("weight")[1] for layer in layers]
            foreach_maximum_(newest, [layer.weight_amax for layer in layers])  # type: ignore[misc]
        for layer in layers:
            layer.weight_amax = None

    def _note_update(self, direction: int, layers: list[LayerScales]) -> None:
        """A tensor of zeros gives no scale, so it must not end a warm start."""
        bank, newest = self.banks[direction], None
        for layer in layers:
            if direction == FORWARD:
                layer.steps.own = layer.steps.other = 0
            for name in [name for name in layer.recorded if SLOT_OF[name][0] == direction]:
                layer.recorded.remove(name)
                layer.updated.add(name)
                if not self.recipe.warm_start:
                    layer._scaled.add(name)
                elif not (layer.has_scale(name) or is_capturing()):
                    newest = newest or NewestAmax(bank.history[0])
                    columns = bank.columns(layer.rows[self].indices)
                    layer._in_doubt[name] = newest, columns[SLOT_OF[name][1] :: bank.width]

    def _columns_to_reduce(self, direction: int, indices: range, gathered: str | None) -> range:
        columns = self.banks[direction].columns(indices)
        if self.recipe.reduce_amax:
            return columns
        if gathered is None or SLOT_OF[gathered][0] != direction:
            return range(0)
        return columns[SLOT_OF[gathered][1] :][:1]

    def _match_layers(self, group: ProcessGroup, layers: list[LayerScales]) -> None:
        """Gives every layer a place in the message, so that ranks may skip it or start it late."""
        refuse_capture("the first step of an amax_reduction_group")
        layers = sorted(layers, key=lambda layer: layer.identity.serial)
        entries = [
            Entry(
                layer.identity.description(),
                layer.has_run and layer.home is layer.rows.get(self),
                layer.identity.is_copy,
            )
            for layer in layers
        ]
        shared = []
        for position, has_run in match_layers(entries, self.description, group, self.device):
            layer = layers[position]
            row = layer.row_in(self)
            if has_run:
                layer.move_to(self)
            else:
                layer.follow(row)
            shared.append((row.indices, layer.identity.experts))
        self._shared = [indices for indices, _ in shared]
        self._shared_set = {index for indices in self._shared for index in indices}
        self._messages = [
            bank.message((bank.columns(indices), experts) for indices, experts in shared)
            for bank in self.banks
        ]
