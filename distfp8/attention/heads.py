"""Queries, keys and values from the packed output of their projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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


def split_heads(packed: Tensor, packing: Packing, angles: Angles) -> Sequence[Tensor]:
    """Each is [..., heads, channels], with its tokens in the order of `packed`.

    Attention saves all three. So they are all views or all copies: one view would keep the whole of `packed`.
    """
    if angles is None and (not packing.interleaved or packing.queries_per_group == 1):
        return packing.views(packed)
    tables = () if angles is None else angles if isinstance(angles, tuple | list) else (angles,)
    if isinstance(angles, tuple | list) and len(tables) != 2:
        raise ValueError(f"rotary_pos_emb must be one tensor or a pair, not {len(tables)} of them")
    pair = (tables[0], tables[-1]) if tables else (None, None)
    for each in tables:
        rotary.check_angles(each, packed, packing)
        if each.dtype in (torch.bfloat16, torch.float16):
            warn(_BLURRED)
    if any(each.requires_grad for each in tables):
        return rotary.reference_unpack(packed, packing, *pair)
    if torch.compiler.is_dynamo_compiling():
        from distfp8.attention.compiled_heads import unpack

        return unpack(packed, *pair, *packing)
    return unseen(_Unpack.apply, packed, packing, *pair)
