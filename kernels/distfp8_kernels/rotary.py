"""From the packed output of a QKV projection to attention's three tensors, with rotary positions, and back.

Of the n channels of a head that turn, channel i turns with channel i + n / 2.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import float64_backend
from distfp8_kernels.packing import Packing


def turned(
    x: Tensor, angles: Tensor | None, batch_first: bool, backwards: bool, interleaved: bool = False
) -> Tensor:
    if angles is None:
        return x
    count, wide = angles.shape[3], torch.promote_types(x.dtype, torch.float32)
    angles = angles[: x.shape[batch_first]].transpose(0, int(batch_first))
    angles = angles.to(torch.promote_types(angles.dtype, wide))
    part, sin = x[..., :count].to(wide), angles.sin().to(wide)
    if interleaved:
        assert not backwards
        sin = torch.stack((-sin[..., ::2], sin[..., 1::2]), -1).flatten(-2)
        partners = part.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    else:
        left, right = sin.chunk(2, -1)
        sin, partners = (
            torch.cat((right, -left) if backwards else (-left, right), -1),
            part.roll(count // 2, -1),
        )
    part = torch.addcmul(part * angles.cos().to(wide), partners, sin).to(x.dtype)
    return part if count == x.shape[3] else torch.cat((part, x[..., count:]), -1)


def reference_unpack(
    packed: Tensor, packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> list[Tensor]:
    """Autograd can follow this, also to the angles."""
    return [
        turned(part, angles, packing.batch_first, False).clone(memory_format=torch.contiguous_format)
        for part, angles in zip(packing.views(packed), (query_angles, key_angles, None), strict=True)
    ]


def _reference_pack(
    gradients: Sequence[Tensor], packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> Tensor:
    parts = [
        turned(part, angles, packing.batch_first, True)
        for part, angles in zip(gradients, (query_angles, key_angles, None), strict=True)
    ]
    if packing.interleaved:
        groups = parts[1].shape[2]
        parts = [part.unflatten(2, (groups, part.shape[2] // groups)) for part in parts]
    return torch.cat(parts, -2).flatten(2).contiguous()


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
    backend = float64_backend(packed)
    function = reference_unpack if backend is reference else backend.rotary.unpack
    return function(packed, packing, query_angles, key_angles)


def pack_gradients(
    gradients: Sequence[Tensor], packing: Packing, query_angles: Tensor | None, key_angles: Tensor | None
) -> Tensor:
    """The gradient of `unpack`'s input."""
    backend = float64_backend(gradients[0])
    function = _reference_pack if backend is reference else backend.rotary.pack_gradients
    return function(gradients, packing, query_angles, key_angles)
