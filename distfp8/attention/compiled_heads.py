"""The rotary kernel in a compiled graph. Generated code would compute a sine for every element."""

from typing import Any

import torch
from torch import Tensor

from distfp8.compile.backward import register_backward
from distfp8_kernels import rotary
from distfp8_kernels.rotary import Packing


@torch.library.custom_op("distfp8::unpack_heads", mutates_args=())
def unpack(
    packed: Tensor,
    query_angles: Tensor | None,
    key_angles: Tensor | None,
    per_group: int,
    channels: int,
    interleaved: bool,
    batch_first: bool,
) -> list[Tensor]:
    packing = Packing(per_group, channels, interleaved, batch_first)
    return rotary.unpack(packed, packing, query_angles, key_angles)


@torch.library.custom_op("distfp8::pack_head_gradients", mutates_args=())
def _pack(
    parts: list[Tensor],
    query_angles: Tensor | None,
    key_angles: Tensor | None,
    per_group: int,
    channels: int,
    interleaved: bool,
    batch_first: bool,
) -> Tensor:
    packing = Packing(per_group, channels, interleaved, batch_first)
    return rotary.pack_gradients(parts, packing, query_angles, key_angles)


@unpack.register_fake
def _(packed: Tensor, query_angles: Any, key_angles: Any, *options: Any) -> list[Tensor]:
    packing, (outer, inner, features) = Packing(*options), packed.shape
    return [packed.new_empty((outer, inner, heads, packing.channels)) for heads in packing.heads(features)]


@_pack.register_fake
def _(parts: list[Tensor], *_: Any) -> Tensor:
    features = sum(part.shape[2] * part.shape[3] for part in parts)
    return parts[0].new_empty((*parts[0].shape[:2], features))


register_backward(unpack, _pack, lambda inputs, _: inputs[1:])
