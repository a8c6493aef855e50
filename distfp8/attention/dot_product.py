"""Masks and attention, on tensors of [batch, heads, sequence, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

MASK_TYPES = ("no_mask", "causal", "padding", "padding_causal", "arbitrary")


def checked_mask_type(mask_type: str) -> str:
    spelled = str(mask_type).replace(",", "_").replace("causal_padding", "padding_causal")
    if spelled not in MASK_TYPES:
        raise ValueError(f"self_attn_mask_type must be one of {', '.join(MASK_TYPES)}, not {mask_type!r}")
    return spelled


def visibility(
    mask_type: str, hidden: Tensor | None, window: tuple[int, int] | None, query: Tensor
) -> tuple[Tensor | None, bool]:
    """The `attn_mask` and `is_causal` of `scaled_dot_product_attention`, which is fastest with no mask."""
    causal, (batch, heads, length, _) = "causal" in mask_type, query.shape
    before, after = (-1, -1) if window is None else window
    if hidden is None and mask_type not in ("no_mask", "causal"):
        raise ValueError(f"self_attn_mask_type {mask_type!r} needs an attention_mask")
    if hidden is None and before < 0 and (causal or after < 0):
        return None, causal
    visible = None
    if hidden is not None:
        if hidden.dtype != torch.bool:
            raise TypeError(
                f"attention_mask must be boolean, with True for what is hidden, not {hidden.dtype}"
            )
        wanted = (batch, heads, length, length)
        if hidden.dim() != 4 or not all(
            size == 1 or size == full for size, full in zip(hidden.shape, wanted, strict=True)
        ):
            raise ValueError(
                f"attention_mask must have 4 dimensions that broadcast to {wanted}, as "
                f"(batch, 1, 1, sequence) does, not shape {tuple(hidden.shape)}"
            )
        visible = ~hidden
    if causal or before >= 0 or after >= 0:
        band = query.new_ones((length, length), dtype=torch.bool)
        band = band.tril(0 if causal else after) if causal or after >= 0 else band
        band = band.triu(-before) if before >= 0 else band
        visible = band if visible is None else visible & band
    return visible, False


def _must_avoid_cudnn(query: Tensor, visible: Tensor | None) -> bool:
    """With a mask and half a tile of keys left over, its backward pass makes NaN of very low scores."""
    if visible is None or not query.is_cuda or query.shape[2] % 128 != 64:
        return False
    return torch.compiler.is_compiling() or torch.backends.cuda.cudnn_sdp_enabled()


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, causal: bool, probability: float
) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and query.is_cuda and (visible is not None or query.dtype == torch.float32):
        # The one fused kernel that takes every mask and dtype does not take groups.
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    if _must_avoid_cudnn(query, visible):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(query, key, value, visible, probability, causal)
    grouped = bool(repeats > 1)
    return F.scaled_dot_product_attention(query, key, value, visible, probability, causal, enable_gqa=grouped)
