"""A Llama-style GPT on distfp8.TransformerLayer. Activations are `[sequence, batch, hidden]`."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import distfp8
from distfp8.nn.tensor_parallel import InitMethod, skip_init
from distfp8.train.config.schema import ModelConfig
from distfp8.train.model.embedding import VocabParallelEmbedding
from distfp8.train.model.rope import rope


class Sharding(NamedTuple):
    """`group` is None on a single tensor-parallel rank."""

    group: ProcessGroup | None = None
    sequence_parallel: bool = False
    fsdp: bool = False
    fp8_all_gather: bool = False


def _init_method(config: ModelConfig, std: float) -> InitMethod:
    """Each rank draws every weight whole, which is wasted on weights that are then loaded."""
    return skip_init if config.init_from else functools.partial(nn.init.normal_, std=std)


def _layer(
    number: int, config: ModelConfig, sharding: Sharding, cache_quantized_input: bool, rope_factor: float
) -> nn.Module:
    # Output layers add to the residual stream, whose variance would otherwise grow with depth.
    output_std = config.init_std / math.sqrt(2 * config.num_layers)
    layer = distfp8.TransformerLayer(
        config.hidden_size,
        config.ffn_hidden_size,
        config.num_heads,
        config.num_kv_heads,
        config.norm_eps,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        output_layer_init_method=_init_method(config, output_std),
        kv_channels=config.head_dim,
        set_parallel_mode=sharding.group is not None,
        fuse_qkv_params=True,
        activation="swiglu",
        normalization="RMSNorm",
        qk_norm_type="RMSNorm" if config.qk_norm else None,
        qk_norm_eps=config.norm_eps,
        qk_norm_before_rope=config.qk_norm,
        name=f"layers.{number}",
        cache_quantized_input=cache_quantized_input,
        fp8_all_gather=sharding.fp8_all_gather,
        **_shared_options(config, sharding),
    )
    if config.qkv_bias:
        # The layer's own `bias` is for all four GEMMs.
        qkv = layer.self_attention.layernorm_qkv
        qkv.bias = nn.Parameter(torch.zeros(len(qkv.get_parameter("weight"))))
        qkv._tag_parameters()
    if rope_factor != 1:
        layer.self_attention.core_attention.softmax_scale = rope_factor**2 / math.sqrt(config.head_dim)
    return layer


def _shared_options(config: ModelConfig, sharding: Sharding) -> dict[str, Any]:
    return {
        "bias": False,
        "tp_group": sharding.group,
        "sequence_parallel": sharding.sequence_parallel,
        "init_method": _init_method(config, config.init_std),
        # FSDP2 reduces what autograd accumulates, and a fused wgrad goes around autograd.
        "fuse_wgrad_accumulation": not sharding.fsdp,
    }


class GPT(nn.Module):
    """Built on torch's default device. Ranks with the same seed hold the shards of one model.

    With `config.init_from`, the weights have no values until they are loaded.
    """

    rope: Tensor

    def __init__(
        self,
        config: ModelConfig,
        seq_len: int,
        sharding: Sharding,
        cache_quantized_input: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.group, self.recompute = sharding.group, recompute
        angles, rope_factor = rope(config, seq_len)
        self.embedding = VocabParallelEmbedding(
            config.vocab_size,
            config.hidden_size,
            _init_method(config, config.init_std),
            sharding.group,
            sharding.sequence_parallel,
        )
        self.layers = nn.ModuleList(
            _layer(number, config, sharding, cache_quantized_input, rope_factor)
            for number in range(config.num_layers)
        )
        self.norm = distfp8.RMSNorm(
            config.hidden_size, config.norm_eps, sequence_parallel=sharding.sequence_parallel
        )
        self.lm_head = distfp8.Linear(
            config.hidden_size,
            config.vocab_size,
            parallel_mode="column" if sharding.group else None,
            name="lm_head",
            **_shared_options(config, sharding),
        )
        if config.tie_embeddings:
            self.lm_head.weight = self.embedding.weight
            # A fused wgrad would overwrite the gradient that it shares with the embedding.
            self.lm_head.fuse_wgrad_accumulation = False
        self.register_buffer("rope", angles, persistent=False)

    def round_parameters(self) -> None:
        """To bf16, which would be too coarse for RoPE's angles."""
        angles = self.rope
        self.bfloat16().rope = angles

    def forward(self, ids: Tensor, targets: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """The loss of each token. `ids`, `targets` and the result are `[sequence, batch]` on every rank."""
        kind = ids.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        x = self.embedding(ids, dtype)
        for layer in self.layers:
            run = functools.partial(layer, is_first_microbatch=is_first_microbatch, rotary_pos_emb=self.rope)
            x = distfp8.checkpoint(run, x) if self.recompute and torch.is_grad_enabled() else run(x)
        with distfp8.autocast(enabled=False):
            logits = self.lm_head(self.norm(x), is_first_microbatch=is_first_microbatch)
        return distfp8.parallel_cross_entropy(logits, targets, dist_process_group=self.group)
