"""Attention dropout under tensor parallelism in a compiled graph, which cannot seed a generator itself.

Backward runs the attention again from the same seed.
"""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from distfp8.attention.dot_product import plain_attention
from distfp8.attention.dropout import draw_seed, seeded
from distfp8.compile.backward import register_backward
from distfp8.compile.effects import TAGS, effect

_BACKENDS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


def _draw_seed(unused: Tensor, rank: int) -> Tensor:
    """Left to inductor, this would be a CPU kernel, which needs a C++ compiler."""
    return draw_seed(rank)


graph_seed = effect("draw_seed", _draw_seed, lambda *_: torch.empty(1, dtype=torch.int64, device="cpu"))


@contextlib.contextmanager
def _recorded(seed: Tensor, *heads: Tensor) -> Iterator[list[Tensor]]:
    """Both runs need gradients, since each kernel draws another mask, and that need helps to choose it."""
    # An operator runs below autograd, and leaving inference mode is the public way back up.
    with torch.inference_mode(False), torch.enable_grad(), seeded(heads[0].device, seed):
        yield [(part.clone() if part.is_inference() else part).detach().requires_grad_() for part in heads]


@torch.library.custom_op("distfp8::seeded_attention", mutates_args=(), tags=TAGS)
def seeded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    seed: Tensor,
    causal: bool,
    probability: float,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The result, and which kernels were allowed."""
    with _recorded(seed, query, key, value) as (query, key, value):
        context = plain_attention(query, key, value, visible, causal, probability, scale)
    return context.detach().contiguous(), torch.tensor(
        [allowed() for allowed in _BACKENDS.values()], device="cpu"
    )


@torch.library.custom_op("distfp8::seeded_attention_backward", mutates_args=(), tags=TAGS)
def _backward(
    gradient: Tensor,
    allowed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    seed: Tensor,
    causal: bool,
    probability: float,
    scale: float | None,
) -> list[Tensor]:
    backends = list(itertools.compress(_BACKENDS, allowed.tolist()))
    with _recorded(seed, query, key, value) as (query, key, value), sdpa_kernel(backends):
        context = plain_attention(query, key, value, visible, causal, probability, scale)
        return [found.contiguous() for found in torch.autograd.grad(context, (query, key, value), gradient)]


seeded_attention.register_fake(
    lambda query, *_: (
        query.new_empty(query.shape),
        torch.empty(len(_BACKENDS), dtype=torch.bool, device="cpu"),
    )
)
_backward.register_fake(lambda *inputs: [tensor.new_empty(tensor.shape) for tensor in inputs[2:5]])
register_backward(seeded_attention, _backward, lambda inputs, output: (output[1], *inputs))
