"""One delayed-scaling state for a layer whose ranks each saved their own."""

from dataclasses import replace

import torch
from torch import Tensor

from distfp8.scaling.delayed import stored_scales
from distfp8.scaling.delayed.scale_bank import SLOT_OF
from distfp8.scaling.delayed.state import LayerScales, Row
from distfp8.scaling.delayed.weight_stamp import Change
from distfp8.scaling.identity import LayerIdentity


def merged(states: list[Tensor], identity: LayerIdentity) -> Tensor:
    """The largest amax and the smallest scale, so that no rank's values overflow that did not before.

    In a layer of experts, `states` are the records of one of them.
    """
    is_expert, identity = identity.experts is not None, replace(identity, experts=None)
    rows, scaled, change = [], set[str](), Change.NONE
    for state in states:
        scales = LayerScales(identity)
        stored_scales.decode(scales, state)
        if scales.home is not None:
            rows.append((scales.home, scales.scaled))
            scaled, change = scaled | scales.scaled, max(change, scales.weight.known_change(is_split=True))
    if not rows:
        return states[0]
    length, limits, cpu = max(row.length for row, _ in rows), rows[0][0].limits, torch.device("cpu")
    rows = [(Row.detached(length, limits, cpu).copy_(row), names) for row, names in rows]
    result = Row.detached(length, limits, cpu)
    for name, (direction, slot) in SLOT_OF.items():
        theirs = [(row.slots[direction], name in names) for row, names in rows]
        ours = result.slots[direction]
        ours.amax_history[:, slot] = torch.stack([slots.amax_history[:, slot] for slots, _ in theirs]).amax(0)
        # The 1 of a rank that never ran the layer says nothing about the tensor. Nor does that of an idle
        # expert, whose record has the bits of its whole layer.
        measured = [
            float(slots.scale[slot])
            for slots, is_scaled in theirs
            if (is_scaled and not is_expert) or slots.scale[slot] != 1 or slots.amax_history[:, slot].any()
        ]
        ours.scale[slot] = min(measured, default=1.0)
    scales = LayerScales(identity)
    scales.restore(result, scaled, change)
    return stored_scales.encode(scales)
