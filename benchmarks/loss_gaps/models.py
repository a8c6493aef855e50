"""Stand-ins for parts of the trainer's GPT: a mixture of experts, and a layer that torchao can convert."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import distfp8
from baselines.contenders import in_torchao
from distfp8.train.config.schema import ModelConfig

EXPERTS, CHOSEN, BALANCE_WEIGHT = 4, 2, 0.01


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


class Experts(nn.Module):
    """Takes an MLP's place, with the same work for a token. The router stays in high precision."""

    # TransformerLayer asks its MLP.
    sequence_parallel = False

    def __init__(self, model: ModelConfig, name: str) -> None:
        super().__init__()
        hidden, ffn = model.hidden_size, model.ffn_hidden_size // CHOSEN
        first = functools.partial(nn.init.normal_, std=model.init_std)
        second = functools.partial(nn.init.normal_, std=model.init_std / math.sqrt(2 * model.num_layers))
        experts = functools.partial(distfp8.GroupedLinear, EXPERTS, bias=False, single_grouped_weight=True)
        self.norm = distfp8.RMSNorm(hidden, model.norm_eps)
        self.router = nn.Parameter(first(torch.empty(EXPERTS, hidden)))
        self.fc1 = experts(hidden, 2 * ffn, init_method=first, name=f"{name}.fc1")
        self.fc2 = experts(ffn, hidden, init_method=second, name=f"{name}.fc2")
        self.balance_loss = torch.zeros(())

    def forward(self, x: Tensor, is_first_microbatch: bool | None) -> Tensor:
        tokens = self.norm(x).flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            probabilities = F.linear(tokens.float(), self.router.float()).softmax(-1)
        weights, chosen = probabilities.topk(CHOSEN)
        order, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=EXPERTS)
        self.balance_loss = BALANCE_WEIGHT * EXPERTS * (probabilities.mean(0) * counts / len(order)).sum()
        rows = self.fc2(_swiglu(self.fc1(tokens.index_select(0, order // CHOSEN), counts)), counts)
        by_token = rows.index_select(0, order.argsort()).unflatten(0, (-1, CHOSEN))
        return (by_token * weights[..., None]).sum(1).view_as(x).to(x.dtype)


def _linear(weight: nn.Parameter) -> nn.Linear:
    layer = nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = weight
    return layer


class _PlainTwin(nn.Module):
    """The arithmetic of one of the GPT's layers in plain PyTorch, on that layer's own parameters."""

    def __init__(self, layer: distfp8.TransformerLayer, model: ModelConfig) -> None:
        super().__init__()
        qkv, mlp, self.model = layer.self_attention.layernorm_qkv, layer.layernorm_mlp, model
        self.attention_norm, self.mlp_norm = qkv.layer_norm_weight, mlp.layer_norm_weight
        weights = (qkv.weight, layer.self_attention.proj.weight, mlp.fc1_weight, mlp.fc2_weight)
        self.qkv, self.proj, self.fc1, self.fc2 = map(_linear, weights)

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, self.model.norm_eps).to(x.dtype)

    def forward(self, x: Tensor, is_first_microbatch: bool | None, rotary_pos_emb: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            turned = heads * rotary_pos_emb.cos() + torch.cat((-high, low), -1) * rotary_pos_emb.sin()
            return turned.to(heads.dtype)

        groups = (self.model.num_kv_heads, -1, self.model.head_dim)
        mixed = self.qkv(self._normed(x, self.attention_norm)).unflatten(-1, groups)
        q, k, v = mixed[..., :-2, :].flatten(2, 3), mixed[..., -2, :], mixed[..., -1, :]
        heads = (part.permute(1, 2, 0, 3) for part in (rotated(q), rotated(k), v))
        context = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.proj(context.permute(2, 0, 1, 3).flatten(2))
        return x + self.fc2(_swiglu(self.fc1(self._normed(x, self.mlp_norm))))


def plain_twins(layers: nn.ModuleList, model: ModelConfig) -> nn.ModuleList:
    return nn.ModuleList(_PlainTwin(layer, model) for layer in layers)


def torchao_twins(layers: nn.ModuleList, model: ModelConfig, recipe: str, device: str) -> nn.Module:
    return in_torchao(plain_twins(layers, model), recipe, device)
