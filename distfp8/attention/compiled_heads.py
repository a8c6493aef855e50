"""The rotary kernel in a compiled graph. Generated code would compute a sine for every element."""

from typing import Any

import torch
from torch import Tensor

from distfp8.attention.heads import paired
from distfp8_kernels import rotary
from distfp8_kernels.rotary import Packing


@torch.library.custom_op("distfp8::unpack_heads", mutates_args=())
def unpack(
    packed: Tensor, angles: list[Tensor], per_group: int, channels: int, interleaved: bool, batch_first: bool
) -> list[Tensor]:
    return rotary.unpack(packed, Packing(per_group, channels, interleaved, batch_first), *paired(angles))


@torch.library.custom_op("distfp8::pack_head_gradients", mutates_args=())
def _pack(
    parts: list[Tensor],
    angles: list[Tensor],
    per_group: int,
    channels: int,
    interleaved: bool,
    batch_first: bool,
) -> Tensor:
    packing = Packing(per_group, channels, interleaved, batch_first)
    return rotary.pack_gradients(parts, packing, *paired(angles))


@unpack.register_fake
def _(packed: Tensor, angles: Any, *options: Any) -> list[Tensor]:
    packing, (outer, inner, features) = Packing(*options), packed.shape
    return [packed.new_empty((outer, inner, heads, packing.channels)) for heads in packing.heads(features)]


@_pack.register_fake
def _(parts: list[Tensor], angles: Any, per_group: int, *_: Any) -> Tensor:
    outer, inner, groups, channels = parts[1].shape
    return parts[0].new_empty((outer, inner, groups * (per_group + 2) * channels))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.options = inputs[2:]


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    angles = list(ctx.saved_tensors)
    return _pack(gradients, angles, *ctx.options), [None] * len(angles), *[None] * len(ctx.options)


unpack.register_autograd(_differentiate, setup_context=_remember)
