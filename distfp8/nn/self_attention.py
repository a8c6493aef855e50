"""The attention half of a `TransformerLayer`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.attention.dot_product import plain_attention, visibility
from distfp8.attention.dropout import draw_seed, seeded
from distfp8.attention.heads import Angles, split_heads
from distfp8.memory.recompute import checkpoint
from distfp8.nn.layernorm_linear import LayerNormLinear
from distfp8.nn.linear import Linear
from distfp8.nn.norms import WithoutScales
from distfp8.nn.pre_norm import with_residual
from distfp8.nn.tensor_parallel import skip_init
from distfp8_kernels.rotary import Packing


class Heads(NamedTuple):
    """Of the whole layer."""

    queries: int
    groups: int
    channels: int


class CoreAttention(WithoutScales):
    """In high precision, on [batch, heads, sequence, channels]. `group` splits the heads."""

    def __init__(self, attention_dropout: float) -> None:
        super().__init__()
        self.attention_dropout = attention_dropout

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_type: str,
        mask: Tensor | None,
        window: tuple[int, int] | None,
        group: ProcessGroup | None,
    ) -> Tensor:
        visible, causal = visibility(mask_type, mask, window, query)
        probability = self.attention_dropout if self.training else 0.0
        if not probability or group is None:
            return plain_attention(query, key, value, visible, causal, probability)
        if torch.compiler.is_dynamo_compiling():
            from distfp8.attention.compiled_dot_product import graph_seed, seeded_attention

            seed = graph_seed(torch.empty(0, device="cpu"), group.rank())
            return seeded_attention(query, key, value, visible, seed, causal, probability)[0]
        with seeded(query.device, draw_seed(group.rank())):
            return plain_attention(query, key, value, visible, causal, probability)


class SelfAttention(nn.Module):
    """`norm` has the arguments of a norm in front, if there is one, and `shared` those of both GEMMs."""

    def __init__(
        self,
        hidden_size: int,
        heads: Heads,
        *,
        fused: bool,
        interleaved: bool,
        batch_first: bool,
        parallel: bool,
        attention_dropout: float,
        init_methods: tuple[Any, Any],
        norm: dict[str, Any] | None,
        shared: dict[str, Any],
    ) -> None:
        super().__init__()
        self.packing = Packing(
            heads.queries // heads.groups, heads.channels, fused and interleaved, batch_first
        )
        queries, keys = heads.queries * heads.channels, heads.groups * heads.channels
        sizes = {"query": queries, "key": keys, "value": keys}
        in_sections = fused and not interleaved
        options: dict[str, Any] = dict(shared, init_method=skip_init if in_sections else init_methods[0])
        options["parallel_mode"] = "column" if parallel else None
        options["parameters_split"] = None if fused else sizes
        self.has_norm = norm is not None
        if norm is None:
            self.qkv = Linear(hidden_size, queries + 2 * keys, **options)
        else:
            self.layernorm_qkv = LayerNormLinear(hidden_size, queries + 2 * keys, **norm, **options)
        if in_sections:
            self.projection_in._reinitialize(init_methods[0], tuple(sizes.values()))
        self.core_attention = CoreAttention(attention_dropout)
        self.proj = Linear(
            queries,
            hidden_size,
            parallel_mode="row" if parallel else None,
            init_method=init_methods[1],
            **shared,
        )

    @property
    def projection_in(self) -> Linear | LayerNormLinear:
        return self.layernorm_qkv if self.has_norm else self.qkv

    def forward(
        self,
        x: Tensor,
        mask_type: str,
        mask: Tensor | None,
        window: tuple[int, int] | None,
        angles: Angles,
        is_first_microbatch: bool | None,
        recomputes_core: bool,
    ) -> tuple[Tensor, Tensor]:
        """The result, and the residual that it is to be added to."""
        mixed, residual = with_residual(self.projection_in, x, is_first_microbatch)
        order = (0, 2, 1, 3) if self.packing.batch_first else (1, 2, 0, 3)
        # Views. The fused kernels take these strides, and give their results the same.
        query, key, value = (part.permute(order) for part in split_heads(mixed, self.packing, angles))
        group = self.proj.tp_group if self.proj.parallel_mode is not None else None
        arguments = (query, key, value, mask_type, mask, window, group)
        if recomputes_core and torch.is_grad_enabled():
            context = checkpoint(self.core_attention, *arguments)
        else:
            context = self.core_attention(*arguments)
        context = context.permute(order if self.packing.batch_first else (2, 0, 1, 3)).flatten(2)
        return self.proj(context, is_first_microbatch), residual
