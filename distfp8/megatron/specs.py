"""Specs that put our layers into Megatron's models."""

import dataclasses
import importlib.util
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec_for_backend
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from distfp8.megatron.attention import DotProductAttention
from distfp8.megatron.dense_layer import OTHER_MODELS, DenseLayer, ListedAs, QueryKeyNorm, refuse_options
from distfp8.megatron.layers import (
    ColumnParallelLinear,
    DownProjection,
    LayerNormColumnParallelLinear,
    RowParallelLinear,
)
from distfp8.megatron.mlp import FusedMLP, MLPSpec
from distfp8.megatron.norm import LatentQueryNorm, Norm

# Checkpoints name a separate norm as if it were fused, wherever Transformer Engine's spec fuses it.
_QKV_NORM_KEYS = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
_MLP_NORM_KEYS = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
_LATENT_NORM_KEYS = {
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}


class SpecProvider(BackendSpecProvider):
    """For Megatron's functions that take a back end."""

    def __init__(self, fuse_layernorm: bool = True) -> None:
        self.fuse_layernorm = fuse_layernorm

    def column_parallel_linear(self) -> type:
        return ColumnParallelLinear

    def row_parallel_linear(self) -> type:
        return RowParallelLinear

    def fuse_layernorm_and_linear(self) -> bool:
        return self.fuse_layernorm

    def column_parallel_layer_norm_linear(self) -> type:
        return LayerNormColumnParallelLinear

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False) -> type:
        """One class serves all, because it reads `config.normalization`."""
        return Norm

    def core_attention(self) -> type:
        return DotProductAttention

    def mlp_module(self, grouped: bool = False) -> type:
        return FusedMLP

    def grouped_mlp_modules(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("distfp8 does not support mixtures of experts")

    def activation_func(self) -> None:
        return None


def _self_attention(qk_layernorm: bool, fuse_layernorm: bool, core_attention: Any) -> Any:
    # Newer versions refuse a norm that the config does not ask for.
    qk_norm = Norm if qk_layernorm else ListedAs(QueryKeyNorm, listed=IdentityOp)
    parts = SelfAttentionSubmodules(
        linear_qkv=LayerNormColumnParallelLinear if fuse_layernorm else ColumnParallelLinear,
        core_attention=core_attention,
        linear_proj=RowParallelLinear,
        q_layernorm=qk_norm,
        k_layernorm=qk_norm,
    )
    return ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, parts)


def _latent_attention(qk_layernorm: bool, core_attention: Any) -> Any:
    down = ListedAs(DownProjection, listed=tensor_parallel.ColumnParallelLinear)
    parts = MLASelfAttentionSubmodules(
        linear_q_proj=ColumnParallelLinear,
        linear_q_down_proj=down,
        linear_q_up_proj=ColumnParallelLinear,
        linear_kv_down_proj=down,
        linear_kv_up_proj=ColumnParallelLinear,
        core_attention=core_attention,
        linear_proj=RowParallelLinear,
        q_layernorm=LatentQueryNorm if qk_layernorm else IdentityOp,
        kv_layernorm=Norm if qk_layernorm else IdentityOp,
    )
    return ModuleSpec(MLASelfAttention, {"attn_mask_type": AttnMaskType.causal}, parts)


def get_gpt_layer_spec(
    qk_layernorm: bool = False,
    *,
    multi_latent_attention: bool = False,
    fuse_layernorm: bool = True,
    core_attention: Any = DotProductAttention,
) -> Any:
    """A dense GPT layer. Without `fuse_layernorm`, its `state_dict` has the keys of Megatron's local spec."""
    norm = IdentityOp if fuse_layernorm else Norm
    if multi_latent_attention:
        attention, keys = _latent_attention(qk_layernorm, core_attention), _LATENT_NORM_KEYS
    else:
        attention = _self_attention(qk_layernorm, fuse_layernorm, core_attention)
        keys = {} if fuse_layernorm else _QKV_NORM_KEYS
    fc1 = LayerNormColumnParallelLinear if fuse_layernorm else ColumnParallelLinear
    parts = DenseLayer(
        # Two projections read it in multi-latent attention.
        input_layernorm=Norm if multi_latent_attention else norm,
        self_attention=attention,
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp=MLPSpec(FusedMLP, MLPSubmodules(linear_fc1=fc1, linear_fc2=RowParallelLinear)),
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map=keys | ({} if fuse_layernorm else _MLP_NORM_KEYS),
    )
    return ModuleSpec(TransformerLayer, submodules=parts)


def _layer_for(config: Any, **options: Any) -> Any:
    refuse_options(config, ("num_moe_experts", *OTHER_MODELS))
    is_latent = config.multi_latent_attention
    return get_gpt_layer_spec(config.qk_layernorm, multi_latent_attention=is_latent, **options)


def get_gpt_decoder_block_spec(config: Any, vp_stage: int | None = None, **options: Any) -> Any:
    """This stage's layers and the final norm. `options` are `fuse_layernorm` and `core_attention`."""
    layers = [_layer_for(config, **options)] * get_num_layers_to_build(config, vp_stage)
    return TransformerBlockSubmodules(layers, Norm)


def get_gpt_mtp_block_spec(config: Any, vp_stage: int | None = None, **options: Any) -> Any:
    """This stage's layers for multi-token prediction, or None if it has none."""
    if not config.mtp_num_layers:
        return None
    return get_gpt_mtp_block_spec_for_backend(config, _layer_for(config, **options), SpecProvider(), vp_stage)


def get_hybrid_stack_spec(config: Any, **options: Any) -> Any:
    """The attention and MLP layers of a `HybridModel`, and its final norm."""
    name = "megatron.core.models.hybrid"
    block: Any = importlib.util.find_spec(name) and importlib.import_module(f"{name}.hybrid_block")
    if not block or "final_norm" not in (
        field.name for field in dataclasses.fields(block.HybridStackSubmodules)
    ):
        raise ImportError("get_hybrid_stack_spec needs megatron-core 0.21 or newer")
    from megatron.core.ssm.mlp_layer import MLPLayer

    layer = _layer_for(config, **options).submodules

    def part(module: type, *names: str) -> Any:
        parts = {name: getattr(layer, name) for name in (*names, "sharded_state_dict_keys_map")}
        return ModuleSpec(module, submodules=TransformerLayerSubmodules(**parts))

    attention = part(TransformerLayer, "input_layernorm", "self_attention", "self_attn_bda")
    parts = block.HybridStackSubmodules(
        **{"mla_layer" if config.multi_latent_attention else "attention_layer": attention},
        mlp_layer=part(MLPLayer, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=Norm,
    )
    return ModuleSpec(block.HybridStack, submodules=parts)


# For `pretrain_gpt.py --spec distfp8.megatron <name>`, which takes a spec and no function.
gpt_layer_spec = get_gpt_layer_spec()
mla_layer_spec = get_gpt_layer_spec(qk_layernorm=True, multi_latent_attention=True)
