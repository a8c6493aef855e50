"""A layer's spec is written without a config, so it meets that only when the layer is built."""

import dataclasses
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import nn

from distfp8.megatron.norm import LatentQueryNorm, Norm

# Each asks for another kind of attention, or of layer, than the spec has.
OTHER_MODELS = ("qk_l2_norm", "heterogeneous_block_specs", "experimental_attention_variant")


def refuse_options(config: Any, options: tuple[str, ...]) -> None:
    for option in options:
        if getattr(config, option, None):
            raise ValueError(f"distfp8's GPT spec does not support config.{option}")


@dataclasses.dataclass(eq=False)
class ListedAs(ModuleSpec):
    """Equals the class `listed`, for the places where Megatron takes only classes from a fixed list."""

    listed: Any = None

    def __eq__(self, other: object) -> bool:
        return other is self.listed or super().__eq__(other) is True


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
        kind, mlp_kind = getattr(attention, "module", None), getattr(mlp, "module", None)
        if kind in (SelfAttention, MLASelfAttention):
            self._check_latent(config, kind is MLASelfAttention)
            norm = attention.submodules.q_layernorm
            has_own_norm = getattr(norm, "module", norm) not in (
                Norm,
                QueryKeyNorm,
                LatentQueryNorm,
                IdentityOp,
            )
            refuse_options(config, tuple(o for o in OTHER_MODELS if not (has_own_norm and o == "qk_l2_norm")))
        is_dense = isinstance(mlp_kind, type) and issubclass(mlp_kind, MLP)
        if is_dense and config.num_moe_experts and _has_experts(config, layer_index):
            refuse_options(config, ("num_moe_experts",))

    def _check_latent(self, config: Any, is_latent: bool) -> None:
        built = {"multi_latent_attention": is_latent}
        if is_latent:
            built["qk_layernorm"] = self.self_attention.submodules.kv_layernorm is not IdentityOp
        for option, value in built.items():
            if getattr(config, option) != value:
                raise ValueError(
                    f"config.{option} needs the spec of get_gpt_layer_spec({option}={not value})"
                )
