"""The delayed state of a module's layers as one set of tensors, for `fp8_meta`."""

from collections.abc import Sequence

import torch

from distfp8.scaling.delayed.scale_bank import SLOT_COUNTS, Slots
from distfp8.scaling.delayed.state import LayerScales


def joint_slots(layers: Sequence[LayerScales]) -> list[Slots] | None:
    """Views of the real state, forward and backward. None unless all layers have one of the same kind."""
    homes = [layer.home for layer in layers if layer.home is not None]
    if len(homes) < len(layers) or len({(home.table, home.length) for home in homes}) > 1:
        return None
    if len(homes) == 1:
        return homes[0].slots
    joint = []
    for direction, width in enumerate(SLOT_COUNTS):
        parts = [home.slots[direction] for home in homes]
        sizes = [len(part.scale) for part in parts]
        if len({part.scale.untyped_storage().data_ptr() for part in parts}) > 1:
            # Layers outside a table have tensors of their own, which move together now.
            scale = torch.cat([part.scale for part in parts])
            history = torch.cat([part.amax_history for part in parts], dim=1)
            for part, *views in zip(parts, scale.split(sizes), history.split(sizes, dim=1), strict=True):
                part.point_at(*views)
        scale, history = parts[0].scale, parts[0].amax_history
        if parts[-1].scale.storage_offset() != scale.storage_offset() + sum(sizes[:-1]):
            return None
        slots = sum(sizes)
        views = [
            scale.as_strided((slots,), (1,)),
            history.as_strided((len(history), slots), history.stride()),
        ]
        joint.append(Slots(views[0], views[1], parts[0].fp8_max, width))
    return joint
