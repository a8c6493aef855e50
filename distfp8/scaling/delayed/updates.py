"""When delayed scales are updated."""

import weakref

from distfp8 import _compat
from distfp8.capture import is_capturing, refuse_capture
from distfp8.scaling import optimizer_steps
from distfp8.scaling.delayed.reminder import Reminder
from distfp8.scaling.delayed.scale_bank import BACKWARD, FORWARD
from distfp8.scaling.delayed.state import LayerScales, Row, ScaleTable

_LEAVE_AUTOCAST = "leaving autocast updates them, so put it around the forward pass and not the whole loop"


class PendingUpdate:
    """The layers that recorded an amax in one forward or one backward pass, by table.

    The tables hear of them only when the pass ends. Those of a pass that raised would otherwise join a later
    message, but only on ranks that have not yet collected their table as garbage.
    """

    def __init__(self, direction: int) -> None:
        self.direction = direction
        self.tables: dict[ScaleTable, set[LayerScales]] = {}
        self.reminder = Reminder(_LEAVE_AUTOCAST)
        self.done, self.is_captured = False, is_capturing()
        if self.is_captured:
            # The optimizer's step may follow in this graph before any weight has been cached.
            optimizer_steps.watch()

    def add(self, table: ScaleTable, layer: LayerScales) -> None:
        if not self.is_captured:
            refuse_capture("a delayed layer without its scale update", "Enter autocast inside the capture.")
        self.tables.setdefault(table, set()).add(layer)

    def __call__(self) -> None:
        self.done = True
        # Not in order of use, which differs between ranks that skip layers.
        for table in sorted(self.tables, key=lambda t: (t.description, t.group.size() if t.group else 0)):
            if table.updated_by == "layers" and table.waiting[FORWARD]:
                table.update(FORWARD)
            table.waiting[self.direction].update(self.tables.pop(table))
            table.update(self.direction)


# By the thread of the forward pass. Only the autograd engine holds an update, so a backward pass that raises
# takes it along.
_backward: "weakref.WeakValueDictionary[int, PendingUpdate]" = weakref.WeakValueDictionary()


def backward_update(thread: int) -> PendingUpdate:
    """The update that runs when this backward pass ends.

    A reentrant checkpoint runs a backward pass of its own inside ours. Its recomputation calls this
    first, from the outer pass, so there is still one update.
    """
    update = _backward.get(thread)
    if update is None or update.done:
        update = _backward[thread] = PendingUpdate(BACKWARD)
        _compat.call_when_backward_ends(update)
    return update


def await_gradient(layer: LayerScales, row: Row | None, thread: int) -> None:
    """Has the gradient's scale renewed when this backward pass ends, or by `update_scales`."""
    layer.steps.ran_backward = True
    table = None if row is None else row.table
    if table is not None and table.updated_by == "update_scales":
        table.waiting[BACKWARD].add(layer)
    elif table is not None:
        backward_update(thread).add(table, layer)
