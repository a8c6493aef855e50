"""A Llama-style GPT on distfp8.Linear. Activations are `[sequence, batch, hidden]`."""

import functools
import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import distfp8
from distfp8.train.config import ModelConfig
from distfp8.train.vocabulary import VocabParallelEmbedding, vocab_parallel_cross_entropy


class Sharding(NamedTuple):
    """`group` is None on a single tensor-parallel rank."""

    group: ProcessGroup | None = None
    sequence_parallel: bool = False
    fsdp: bool = False
    fp8_all_gather: bool = False


def _linear(
    name: str,
    mode: Literal["column", "row"],
    inputs: int,
    outputs: int,
    config: ModelConfig,
    sharding: Sharding,
) -> distfp8.Linear:
    # Row-parallel layers add to the residual stream, whose variance would otherwise grow with depth.
    std = config.init_std / (math.sqrt(2 * config.num_layers) if mode == "row" else 1)
    return distfp8.Linear(
        inputs,
        outputs,
        bias=False,
        parallel_mode=mode if sharding.group else None,
        tp_group=sharding.group,
        sequence_parallel=sharding.sequence_parallel,
        init_method=functools.partial(nn.init.normal_, std=std),
        name=name,
        # FSDP2 reduces what autograd accumulates, and a fused wgrad goes around autograd.
        fuse_wgrad_accumulation=not sharding.fsdp,
        fp8_all_gather=sharding.fp8_all_gather,
    )


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig, sharding: Sharding) -> None:
        super().__init__()
        self.eps, self.sequence_parallel = config.norm_eps, sharding.sequence_parallel
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self._tag_parameters()

    def _tag_parameters(self) -> None:
        vars(self.weight).update(tensor_model_parallel=False, sequence_parallel=self.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        # torch's fused kernel needs equal dtypes. It sums in fp32 anyway, so an fp32 copy of x gains nothing.
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def _rope_table(config: ModelConfig, seq_len: int) -> Tensor:
    """Cosines and signed sines, shaped to broadcast over `[sequence, batch, kv head, head, channel]`."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim
    angles = torch.arange(seq_len, dtype=torch.float64).outer(config.rope_theta**-exponents)
    cos, sin = angles.cos(), angles.sin()
    table = torch.stack((torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)))
    return table.float().view(2, seq_len, 1, 1, 1, config.head_dim)


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Channel i turns with channel i + head_dim / 2."""
    return torch.addcmul(x * rope[0], x.roll(x.shape[-1] // 2, -1), rope[1])


class SelfAttention(nn.Module):
    """The rows of `qkv` come a KV head at a time: its queries, its key, its value."""

    def __init__(self, name: str, config: ModelConfig, sharding: Sharding) -> None:
        super().__init__()
        self.queries, self.head_dim = config.num_heads // config.num_kv_heads, config.head_dim
        hidden, width = config.hidden_size, (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
        self.norm = RMSNorm(config, sharding)
        self.qkv = _linear(f"{name}.layernorm_linear_qkv", "column", hidden, width, config, sharding)
        self.proj = _linear(f"{name}.proj", "row", hidden, hidden, config, sharding)

    def forward(self, x: Tensor, rope: Tensor, is_first_microbatch: bool | None) -> Tensor:
        qkv = self.qkv(self.norm(x), is_first_microbatch=is_first_microbatch)
        q, k, v = qkv.unflatten(-1, (-1, self.queries + 2, self.head_dim)).split((self.queries, 1, 1), dim=3)
        # Attention saves v, and a view would keep all of qkv alive until backward.
        heads = (_rotate(q, rope), _rotate(k, rope), v.contiguous())
        q, k, v = (head.flatten(2, 3).permute(1, 2, 0, 3) for head in heads)
        context = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.queries > 1)
        return self.proj(context.permute(2, 0, 1, 3).flatten(2), is_first_microbatch=is_first_microbatch)


class SwiGLU(nn.Module):
    """The rows of `fc1` alternate: `run` rows of the gate, then the `run` rows that they gate."""

    def __init__(self, name: str, config: ModelConfig, sharding: Sharding) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.ffn_hidden_size
        # Any valid TP size divides both numbers, so every rank gets whole pairs of runs.
        self.run = inner // math.gcd(inner, config.num_kv_heads)
        self.norm = RMSNorm(config, sharding)
        self.fc1 = _linear(f"{name}.fc1", "column", hidden, 2 * inner, config, sharding)
        self.fc2 = _linear(f"{name}.fc2", "row", inner, hidden, config, sharding)

    def forward(self, x: Tensor, is_first_microbatch: bool | None) -> Tensor:
        both = self.fc1(self.norm(x), is_first_microbatch=is_first_microbatch)
        gate, up = both.unflatten(-1, (-1, 2, self.run)).unbind(-2)
        return self.fc2((F.silu(gate) * up).flatten(-2), is_first_microbatch=is_first_microbatch)


class Block(nn.Module):
    """Its linear layers have the names that Transformer Engine gives those of a TransformerLayer."""

    def __init__(self, name: str, config: ModelConfig, sharding: Sharding) -> None:
        super().__init__()
        self.self_attention = SelfAttention(f"{name}.self_attention", config, sharding)
        self.layernorm_mlp = SwiGLU(f"{name}.layernorm_mlp", config, sharding)

    def forward(self, x: Tensor, rope: Tensor, is_first_microbatch: bool | None) -> Tensor:
        x = x + self.self_attention(x, rope, is_first_microbatch)
        return x + self.layernorm_mlp(x, is_first_microbatch)


class GPT(nn.Module):
    """Built on torch's default device. Ranks with the same seed hold the shards of one model."""

    rope: Tensor

    def __init__(self, config: ModelConfig, seq_len: int, sharding: Sharding) -> None:
        super().__init__()
        self.group = sharding.group
        self.embedding = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, config.init_std, sharding.group, sharding.sequence_parallel
        )
        self.layers = nn.ModuleList(Block(f"layers.{i}", config, sharding) for i in range(config.num_layers))
        self.norm = RMSNorm(config, sharding)
        head = sharding._replace(fp8_all_gather=False)
        self.lm_head = _linear("lm_head", "column", config.hidden_size, config.vocab_size, config, head)
        self.register_buffer("rope", _rope_table(config, seq_len), persistent=False)

    def forward(self, ids: Tensor, targets: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """The loss of each token. `ids`, `targets` and the result are `[sequence, batch]` on every rank."""
        kind = ids.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        x, rope = self.embedding(ids, dtype), self.rope.to(dtype)
        for layer in self.layers:
            x = layer(x, rope, is_first_microbatch)
        with distfp8.autocast(enabled=False):
            logits = self.lm_head(self.norm(x), is_first_microbatch=is_first_microbatch)
        return vocab_parallel_cross_entropy(logits, targets, self.group)
