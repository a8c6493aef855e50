"""A Llama-style GPT on distfp8.TransformerLayer. Activations are `[sequence, batch, hidden]`."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import distfp8
from distfp8.train.config.schema import ModelConfig
from distfp8.train.model.embedding import VocabParallelEmbedding


class Sharding(NamedTuple):
    """`group` is None on a single tensor-parallel rank."""

    group: ProcessGroup | None = None
    sequence_parallel: bool = False
    fsdp: bool = False
    fp8_all_gather: bool = False


def _layer(number: int, config: ModelConfig, sharding: Sharding, cache_quantized_input: bool) -> nn.Module:
    # Output layers add to the residual stream, whose variance would otherwise grow with depth.
    output_std = config.init_std / math.sqrt(2 * config.num_layers)
    return distfp8.TransformerLayer(
        config.hidden_size,
        config.ffn_hidden_size,
        config.num_heads,
        config.num_kv_heads,
        config.norm_eps,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        output_layer_init_method=functools.partial(nn.init.normal_, std=output_std),
        set_parallel_mode=sharding.group is not None,
        fuse_qkv_params=True,
        activation="swiglu",
        normalization="RMSNorm",
        name=f"layers.{number}",
        cache_quantized_input=cache_quantized_input,
        fp8_all_gather=sharding.fp8_all_gather,
        **_shared_options(config, sharding),
    )


def _shared_options(config: ModelConfig, sharding: Sharding) -> dict[str, Any]:
    return {
        "bias": False,
        "tp_group": sharding.group,
        "sequence_parallel": sharding.sequence_parallel,
        "init_method": functools.partial(nn.init.normal_, std=config.init_std),
        # FSDP2 reduces what autograd accumulates, and a fused wgrad goes around autograd.
        "fuse_wgrad_accumulation": not sharding.fsdp,
    }


class GPT(nn.Module):
    """Built on torch's default device. Ranks with the same seed hold the shards of one model."""

    rope: Tensor

    def __init__(
        self, config: ModelConfig, seq_len: int, sharding: Sharding, cache_quantized_input: bool = False
    ) -> None:
        super().__init__()
        self.group = sharding.group
        self.embedding = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, config.init_std, sharding.group, sharding.sequence_parallel
        )
        self.layers = nn.ModuleList(
            _layer(number, config, sharding, cache_quantized_input) for number in range(config.num_layers)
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
        angles = distfp8.RotaryPositionEmbedding(config.head_dim, rotary_base=config.rope_theta)(seq_len)
        self.register_buffer("rope", angles, persistent=False)

    def forward(self, ids: Tensor, targets: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """The loss of each token. `ids`, `targets` and the result are `[sequence, batch]` on every rank."""
        kind = ids.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        x = self.embedding(ids, dtype)
        for layer in self.layers:
            x = layer(x, is_first_microbatch=is_first_microbatch, rotary_pos_emb=self.rope)
        with distfp8.autocast(enabled=False):
            logits = self.lm_head(self.norm(x), is_first_microbatch=is_first_microbatch)
        return distfp8.parallel_cross_entropy(logits, targets, dist_process_group=self.group)
