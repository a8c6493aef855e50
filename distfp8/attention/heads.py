"""Queries, keys and values from the packed output of their projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.attention.sequences import require
from distfp8.compile.compiler_state import warn
from distfp8.memory.selective_checkpoint import unseen
from distfp8_kernels import rotary
from distfp8_kernels.rotary import Packing

# For both, or for queries and for keys.
Angles = Tensor | tuple[Tensor, Tensor] | None

_BLURRED = (
    "rotary_pos_emb is in 16 bits, which blurs positions. Keep it in float32; under FSDP2, with "
    "MixedPrecisionPolicy(cast_forward_inputs=False)."
)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, packing: Packing, *angles: Any) -> tuple[Tensor, ...]:
        ctx.packing = packing
        ctx.save_for_backward(*angles)
        return tuple(rotary.unpack(packed, packing, *angles))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return rotary.pack_gradients(gradients, ctx.packing, *ctx.saved_tensors), None, None, None


def _pair(angles: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(angles, tuple | list):
        return angles, angles
    if len(angles) != 2:
        raise ValueError(f"rotary_pos_emb must be one tensor or a pair, not {len(angles)} of them")
    return angles[0], angles[1]


def _checked(angles: Angles, packed: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    for each in _pair(angles):
        rotary.check_angles(each, packed, packing)
        if each.dtype in (torch.bfloat16, torch.float16):
            warn(_BLURRED)
    return _pair(angles)


def angles_at(angles: Angles, positions: Tensor, lengths: Tensor) -> Angles:
    """A row for each token. Padding may lie past the table's end, but no sequence of `lengths`."""

    def rows(table: Tensor) -> Tensor:
        require(lengths <= len(table), "rotary_pos_emb has fewer positions than a sequence has tokens")
        return table[positions.clamp(max=len(table) - 1).to(table.device)]

    first, second = _pair(angles)
    return rows(first) if first is second else (rows(first), rows(second))


def rotate(
    heads: Sequence[Tensor], angles: Angles, packed: Tensor, packing: Packing, interleaved: bool
) -> list[Tensor]:
    """Queries and keys from `packed`, in plain PyTorch. If `interleaved`, neighbouring channels pair up."""
    pairs = zip(heads, _checked(angles, packed, packing), strict=True)
    return [rotary.turned(each, table, packing.batch_first, False, interleaved) for each, table in pairs]


def split_heads(packed: Tensor, packing: Packing, angles: Angles) -> Sequence[Tensor]:
    """Each is [..., heads, channels], with its tokens in the order of `packed`.

    Attention saves all three. So they are all views or all copies: one view would keep the whole of `packed`.
    """
    if angles is None and (not packing.interleaved or packing.queries_per_group == 1):
        return packing.views(packed)
    pair = (None, None) if angles is None else _checked(angles, packed, packing)
    if any(each is not None and each.requires_grad for each in pair):
        return rotary.reference_unpack(packed, packing, *pair)
    if torch.compiler.is_dynamo_compiling():
        from distfp8.attention.compiled_heads import unpack

        return unpack(packed, *pair, *packing)
    return unseen(_Unpack.apply, packed, packing, *pair)
