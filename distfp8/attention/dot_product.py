"""torch's attention, kept from its slow and faulty kernels, on [batch, heads, sequence, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from distfp8.attention.masks import decided


def _must_avoid_cudnn(key: Tensor, visible: Tensor | None) -> bool:
    """With a mask and half a tile of keys left over, its backward pass makes NaN of very low scores."""
    if visible is None or not key.is_cuda or key.shape[2] % 128 != 64:
        return False
    return torch.compiler.is_compiling() or torch.backends.cuda.cudnn_sdp_enabled()


def _is_beyond_flash(query: Tensor, key: Tensor, visible: Tensor | None, causal: bool) -> bool:
    return bool(
        visible is not None
        or query.dtype == torch.float32
        or query.shape[3] > 256
        or (causal and query.shape[2] != key.shape[2])
    )


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    causal: bool,
    probability: float,
    scale: float | None = None,
) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and query.is_cuda and _is_beyond_flash(query, key, visible, causal):
        # The one fused kernel that takes every mask, dtype and size does not take groups.
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    if _must_avoid_cudnn(key, visible):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(
                query, key, value, visible, probability, causal, scale=scale
            )
    grouped = decided(repeats > 1)
    return F.scaled_dot_product_attention(
        query, key, value, visible, probability, causal, scale=scale, enable_gqa=grouped
    )
