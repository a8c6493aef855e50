"""Hands a recomputed forward the decisions of the forward that it repeats."""

from collections import defaultdict
from typing import Any

from distfp8.memory.autograd_state import Phase

_ATTRIBUTE = "_distfp8_tape"


class _Tape:
    """What each layer decided in one checkpointed region, in the order of its calls."""

    def __init__(self) -> None:
        self.entries: dict[object, list[Any]] = defaultdict(list)
        self.positions: dict[object, int] = {}
        self.replay_id: object = None


def record(phase: Phase, layer: object, entry: object) -> None:
    for region in phase.recording:
        if not hasattr(region, _ATTRIBUTE):
            setattr(region, _ATTRIBUTE, _Tape())
        getattr(region, _ATTRIBUTE).entries[layer].append(entry)


def recall(phase: Phase, layer: object) -> Any:
    """The entry of the call that this one repeats, or None if there was none."""
    tape: _Tape | None = getattr(phase.replaying, _ATTRIBUTE, None)
    if tape is None:
        return None
    if tape.replay_id != phase.replay_id:
        tape.replay_id, tape.positions = phase.replay_id, {}
    position = tape.positions.get(layer, 0)
    tape.positions[layer] = position + 1
    return tape.entries[layer][position] if position < len(tape.entries[layer]) else None
