"""Layers whose weights `parallelize_module` has made DTensors."""

from typing import Any

from torch import Tensor

from distfp8 import _compat
from distfp8.parallel.layout import Layout, checked_group, ranks_of

_MODES = {0: "column", 1: "row"}


def is_dtensor(tensor: object) -> bool:
    # Not isinstance, because importing DTensor takes most of a second.
    return hasattr(tensor, "device_mesh")


def plain_local(weight: Tensor) -> Tensor:
    """This rank's values, out of a DTensor and out of a `ShardableWeight`."""
    local = getattr(weight, _compat.LOCAL_TENSOR, weight)
    return getattr(local, "plain_shard", local)


def mode_of_weight(weight: Any) -> str | None:
    if weight.device_mesh.ndim != 1 or weight.placements[0].is_partial():
        raise ValueError(
            f"an FP8 layer's weight must be split over a 1-D mesh, not as {weight.placements}. Under FSDP2, "
            "call the module that was given to fully_shard."
        )
    return None if weight.placements[0].is_replicate() else _MODES[weight.placements[0].dim]


def layout_of_weight(weight: Any, known: Layout) -> Layout:
    """`known` if it fits: only a style of ours can tell whether tokens are split too."""
    mode, group = mode_of_weight(weight), checked_group(weight.device_mesh.get_group(), "device_mesh")
    if mode is None or group is None:
        mode = group = None
    if known.mode == mode and (known.group is group or ranks_of(known.group) == ranks_of(group)):
        return known
    layout = Layout(mode, False, group)
    layout.inferred = True
    return layout


def spread_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of `whole`, which every rank has, as a DTensor placed as `like` is."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
