"""Whether an input fits a layer, and the dtype and shape of the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8.linear.state import LinearState


def autocast_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # The last is slow.
    autocasts = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if autocasts and x.is_floating_point() and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(device_type)
    return None


def norm_dtype(x: Tensor, gain: Tensor) -> torch.dtype:
    if not x.dim() or x.shape[-1] != gain.numel():
        raise ValueError(f"the input of a norm over {gain.numel()} features has shape {tuple(x.shape)}")
    if x.device != gain.device:
        raise ValueError(f"the input of a norm is on {x.device}, but its weight on {gain.device}")
    if not x.is_floating_point():
        raise TypeError(f"the input of a norm must have a floating-point type, not {x.dtype}")
    return autocast_dtype(x, gain) or x.dtype


def activation_shape(shape: Sequence[int], gated: bool) -> list[int]:
    if gated and (not shape or shape[-1] % 2):
        raise ValueError(
            f"a gated activation halves the last dimension, which shape {tuple(shape)} does not allow"
        )
    return [*shape[:-1], shape[-1] // 2] if gated else list(shape)


def linear_result(
    state: LinearState, x: Tensor, shape: Sequence[int], parts: Sequence[Tensor]
) -> tuple[torch.dtype, list[int]]:
    """`x` is the input of the whole chain, `shape` that of this layer's, and `parts` its weight's rows."""
    layer, layout, weight = state.identity, state.identity.layout, parts[0]
    *_, features, depth = weight.shape
    if len(parts) > 1 and layer.experts is None:
        features = sum([part.shape[0] for part in parts])
    if not shape or shape[-1] != depth:
        share = f" ({layer.in_features} over {layout.size} ranks)" if layout.mode == "row" else ""
        raise ValueError(
            f"{layer.name}: the input has shape {tuple(shape)}, but its last dimension must be {depth}{share}"
        )
    if x.device != weight.device:
        raise ValueError(f"{layer.name}: the input is on {x.device}, but the weight on {weight.device}")
    dim = layout.sequence_dim
    if layout.sequence_parallel and (
        len(shape) < dim + 2 or (layout.mode == "row" and shape[dim] % layout.size)
    ):
        raise ValueError(
            f"{layer.name}: sequence parallelism splits dimension {dim} over {layout.size} ranks, "
            f"which shape {tuple(shape)} does not allow"
        )
    dtype = autocast_dtype(x, weight)
    if dtype is None and x.dtype != weight.dtype:
        raise TypeError(
            f"{layer.name}: the input is {x.dtype}, but the weight {weight.dtype}; convert one or use "
            "torch.autocast"
        )
    return dtype or x.dtype, layout.output_shape(shape, features)
