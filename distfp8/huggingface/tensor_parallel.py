"""A converted layer under transformers' `colwise` and `rowwise` styles."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard


def split_forward(
    module: Any, style: Any, mesh: DeviceMesh, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Takes and returns what the style would.

    The style's own function hides the DTensors whenever gradients are off, and sums the results itself.
    The layer must see them in every pass, to reduce amax and to sum as it does in training.
    """
    if not isinstance(input, DTensor):
        input = _distributed(input, mesh, _counted_from_front(style.input_layouts, input), module.in_features)
    y = type(module).forward(module, input, *args, **kwargs)
    assert isinstance(y, DTensor)
    wanted = _counted_from_front(style.output_layouts, y)
    y = y if y.placements[0] == wanted else y.redistribute(mesh, [wanted])
    return y.to_local() if style.use_local_output else y


def _counted_from_front(placement: Placement, tensor: Tensor) -> Placement:
    return Shard(placement.dim % tensor.dim()) if isinstance(placement, Shard) else placement


def _distributed(x: Tensor, mesh: DeviceMesh, placement: Placement, features: int) -> DTensor:
    if placement != Shard(x.dim() - 1):
        return DTensor.from_local(x, mesh, [placement], run_check=False)
    # The ranks need not divide the features.
    whole = torch.empty(*x.shape[:-1], features, device="meta")
    return DTensor.from_local(x, mesh, [placement], run_check=False, shape=whole.shape, stride=whole.stride())
