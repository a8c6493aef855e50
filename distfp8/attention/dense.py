"""One call of torch's attention, with a dropout mask of this rank's own."""

import torch
from torch import Tensor

from distfp8.attention.dot_product import plain_attention
from distfp8.attention.dropout import Dropout, draw_seed, seeded


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: Dropout,
) -> Tensor:
    probability, rank = dropout
    if not probability or rank is None:
        return plain_attention(query, key, value, visible, causal, probability, scale)
    if torch.compiler.is_dynamo_compiling():
        from distfp8.attention.compiled_dot_product import graph_seed, seeded_attention

        seed = graph_seed(torch.empty(0, device="cpu"), rank)
        return seeded_attention(query, key, value, visible, seed, causal, probability, scale)[0]
    with seeded(query.device, draw_seed(rank)):
        return plain_attention(query, key, value, visible, causal, probability, scale)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float | None, dropout: Dropout
) -> Tensor:
    """A query that sees no key gets zeros. Some kernels would give it NaN, or the hidden keys' values."""
    is_empty = ~visible.any(-1, keepdim=True)
    return attention(query, key, value, visible | is_empty, False, scale, dropout).masked_fill(is_empty, 0)
