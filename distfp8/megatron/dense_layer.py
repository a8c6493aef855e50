"""A layer's spec is written without a config, so it meets that only when the layer is built."""

from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import nn

from distfp8.megatron.norm import Norm

# Each asks for another kind of attention, or of layer, than the spec has.
OTHER_MODELS = (
    "multi_latent_attention",
    "qk_l2_norm",
    "heterogeneous_block_specs",
    "experimental_attention_variant",
)


def refuse_options(config: Any, options: tuple[str, ...]) -> None:
    for option in options:
        if getattr(config, option, None):
            raise ValueError(f"distfp8's GPT spec does not support config.{option}")


class QueryKeyNorm:
    """Builds the norm that `config.qk_layernorm` asks for."""

    def __new__(cls, config: Any, *args: Any, **kwargs: Any) -> nn.Module:  # type: ignore[misc]
        return Norm(config, *args, **kwargs) if config.qk_layernorm else IdentityOp()


def _has_experts(config: Any, layer_index: int) -> bool:
    pattern = config.moe_layer_freq
    return bool(layer_index % pattern == 0 if isinstance(pattern, int) else pattern[layer_index])


class DenseLayer(TransformerLayerSubmodules):
    def check(self, config: Any, layer_index: int) -> None:
        """A part that the user has replaced is theirs to answer for."""
        attention, mlp = self.self_attention, self.mlp
        if getattr(attention, "module", None) is SelfAttention:
            has_own_norm = attention.submodules.q_layernorm not in (Norm, QueryKeyNorm)
            refuse_options(config, tuple(o for o in OTHER_MODELS if not (has_own_norm and o == "qk_l2_norm")))
        if (
            getattr(mlp, "module", None) is MLP
            and config.num_moe_experts
            and _has_experts(config, layer_index)
        ):
            refuse_options(config, ("num_moe_experts",))
