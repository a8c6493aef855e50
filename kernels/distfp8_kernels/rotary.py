"""From the packed output of a QKV projection to attention's three tensors, with rotary positions, and back.

Of the n channels of a head that turn, channel i turns with channel i + n / 2.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import backend_for


class Packing(NamedTuple):
    """How heads lie in a tensor of [sequence, batch, features]. `batch_first` swaps the first two."""

    queries_per_group: int
    channels: int
    # A group at a time: its queries, its key, its value. Else all queries, all keys, all values.
    interleaved: bool
    batch_first: bool

    def heads(self, features: int) -> tuple[int, int, int]:
        groups = features // (self.channels * (self.queries_per_group + 2))
        return groups * self.queries_per_group, groups, groups

    def views(self, packed: Tensor) -> list[Tensor]:
        """Queries, keys and values as [..., heads, channels]. Interleaved queries may be a copy."""
        counts = self.heads(packed.shape[2])
        if not self.interleaved:
            return list(packed.unflatten(2, (sum(counts), self.channels)).split(counts, dim=2))
        grouped = packed.unflatten(2, (counts[1], self.queries_per_group + 2, self.channels))
        return [part.flatten(2, 3) for part in grouped.split([self.queries_per_group, 1, 1], dim=3)]


def _turned(x: Tensor, angles: Tensor | None, batch_first: bool, backwards: bool) -> Tensor:
    if angles is None:
        return x
    count, wide = angles.shape[3], torch.promote_types(x.dtype, torch.float32)
    angles = angles[: x.shape[batch_first]].transpose(0, int(batch_first))
    angles = angles.to(torch.promote_types(angles.dtype, wide))
    left, right = angles.sin().to(wide).chunk(2, -1)
    sin = torch.cat((right, -left) if backwards else (-left, right), -1)
    part = x[..., :count].to(wide)
    part = torch.addcmul(part * angles.cos().to(wide), part.roll(count // 2, -1), sin).to(x.dtype)
    return part if count == x.shape[3] else torch.cat((part, x[..., count:]), -1)


def reference_unpack(
    packed: Tensor, packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> list[Tensor]:
    """Autograd can follow this, also to the angles."""
    return [
        _turned(part, angles, packing.batch_first, False).clone(memory_format=torch.contiguous_format)
        for part, angles in zip(packing.views(packed), (query_angles, key_angles, None), strict=True)
    ]


def _reference_pack(
    gradients: Sequence[Tensor], packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> Tensor:
    parts = [
        _turned(part, angles, packing.batch_first, True)
        for part, angles in zip(gradients, (query_angles, key_angles, None), strict=True)
    ]
    if packing.interleaved:
        groups = parts[1].shape[2]
        parts = [part.unflatten(2, (groups, part.shape[2] // groups)) for part in parts]
    return torch.cat(parts, -2).flatten(2).contiguous()


@functools.cache
def _triton() -> Any:
    return importlib.import_module("distfp8_kernels.gpu.attention.rotary")


def _takes_reference(x: Tensor) -> bool:
    if x.dtype == torch.float64 and x.device.type == "cpu":
        return True
    return backend_for(x) is reference


def check_angles(angles: Tensor | None, packed: Tensor, packing: Packing) -> None:
    if angles is None:
        return
    length, channels, shape = packed.shape[packing.batch_first], packing.channels, angles.shape
    fits = len(shape) == 4 and shape[0] >= length and shape[1] == shape[2] == 1
    if not fits or not 0 < shape[3] <= channels or shape[3] % 2:
        raise ValueError(
            f"rotary_pos_emb must hold angles of shape (at least {length}, 1, 1, an even number up to "
            f"{channels}), not {tuple(shape)}"
        )
    if angles.device != packed.device:
        raise ValueError(f"rotary_pos_emb is on {angles.device}, but the input on {packed.device}")


def unpack(
    packed: Tensor, packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> list[Tensor]:
    """Contiguous queries, keys and values, computed in fp32. Angles must have passed `check_angles`."""
    function = reference_unpack if _takes_reference(packed) else _triton().unpack
    return function(packed, packing, query_angles, key_angles)


def pack_gradients(
    gradients: Sequence[Tensor], packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> Tensor:
    """The gradient of `unpack`'s input."""
    function = _reference_pack if _takes_reference(gradients[0]) else _triton().pack_gradients
    return function(gradients, packing, query_angles, key_angles)
