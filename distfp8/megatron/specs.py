"""Specs that put our layers into Megatron's models."""

from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer

from distfp8.megatron.dense_layer import OTHER_MODELS, DenseLayer, QueryKeyNorm, refuse_options
from distfp8.megatron.layers import ColumnParallelLinear, LayerNormColumnParallelLinear, RowParallelLinear
from distfp8.megatron.norm import Norm

# Checkpoints name a separate norm as if it were fused.
_UNFUSED_KEYS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


class SpecProvider(BackendSpecProvider):
    """For Megatron's functions that take a back end. Attention is Megatron's own."""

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

    def grouped_mlp_modules(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("distfp8 does not support mixtures of experts")

    def activation_func(self) -> None:
        return None


def get_gpt_layer_spec(
    qk_layernorm: bool = False, *, fuse_layernorm: bool = True, core_attention: Any = DotProductAttention
) -> Any:
    """A dense GPT layer. Without `fuse_layernorm`, its `state_dict` has the keys of Megatron's local spec."""
    provider = SpecProvider(fuse_layernorm)
    norm, qk_norm = IdentityOp if fuse_layernorm else Norm, Norm if qk_layernorm else QueryKeyNorm
    attention = SelfAttentionSubmodules(
        linear_qkv=LayerNormColumnParallelLinear if fuse_layernorm else ColumnParallelLinear,
        core_attention=core_attention,
        linear_proj=RowParallelLinear,
        q_layernorm=qk_norm,
        k_layernorm=qk_norm,
    )
    parts = DenseLayer(
        input_layernorm=norm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp=get_mlp_module_spec_for_backend(provider),
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={} if fuse_layernorm else dict(_UNFUSED_KEYS),
    )
    return ModuleSpec(TransformerLayer, submodules=parts)


def get_gpt_decoder_block_spec(config: Any, vp_stage: int | None = None, **options: Any) -> Any:
    """This stage's layers and the final norm, which Megatron's own cannot be under sequence parallelism.

    `options` are the keywords of `get_gpt_layer_spec`.
    """
    refuse_options(config, ("num_moe_experts", *OTHER_MODELS))
    layer = get_gpt_layer_spec(config.qk_layernorm, **options)
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), Norm)
