"""Attention dropout under tensor parallelism in a compiled graph, which cannot seed a generator itself.

Backward runs the attention again from the same seed.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.functional.attention import plain_attention
from distfp8.functional.dropout import seeded
from distfp8.quantization.effects import TAGS


@torch.library.custom_op("distfp8::seeded_attention", mutates_args=(), tags=TAGS)
def seeded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    seed: Tensor,
    causal: bool,
    probability: float,
) -> Tensor:
    with seeded(query.device, seed):
        return plain_attention(query, key, value, visible, causal, probability).contiguous()


@torch.library.custom_op("distfp8::seeded_attention_backward", mutates_args=(), tags=TAGS)
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    seed: Tensor,
    causal: bool,
    probability: float,
) -> list[Tensor]:
    # An operator runs below autograd, and leaving inference mode is the public way back up.
    with torch.inference_mode(False), torch.enable_grad(), seeded(query.device, seed):
        query, key, value = (tensor.detach().requires_grad_() for tensor in (query, key, value))
        context = plain_attention(query, key, value, visible, causal, probability)
        return [found.contiguous() for found in torch.autograd.grad(context, (query, key, value), gradient)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, None


seeded_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
_backward.register_fake(lambda _, *given: [tensor.new_empty(tensor.shape) for tensor in given[:3]])
seeded_attention.register_autograd(_differentiate, setup_context=_remember)
