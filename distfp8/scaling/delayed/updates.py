"""When delayed scales are updated."""

import weakref

from distfp8.capture import is_capturing, refuse_capture
from distfp8.memory import autograd_state
from distfp8.scaling import optimizer_steps
from distfp8.scaling.delayed.reminder import Reminder
from distfp8.scaling.delayed.scale_bank import BACKWARD, FORWARD
from distfp8.scaling.delayed.state import LayerScales, ScaleTable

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


# Only the autograd engine holds the update, so a backward pass that raises takes it along.
_backward: "weakref.ref[PendingUpdate] | None" = None


def backward_update() -> PendingUpdate:
    """The update that runs when this backward pass ends.

    A reentrant checkpoint runs a backward pass of its own inside ours. Its recomputation calls this
    first, from the outer pass, so there is still one update.
    """
    global _backward
    update = _backward() if _backward else None
    if update is None or update.done:
        update = PendingUpdate(BACKWARD)
        _backward = weakref.ref(update)
        autograd_state.call_when_backward_ends(update)
    return update
