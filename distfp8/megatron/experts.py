"""The routed and the shared experts of Megatron's `MoELayer`."""

import copy
from typing import Any

from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from distfp8.megatron.expert_layers import ExpertLinear
from distfp8.megatron.layer_spec import refuse_options
from distfp8.megatron.mlp import FusedMLP

# Only Transformer Engine's experts do what these ask for. Not every version of megatron-core has them all.
_UNSUPPORTED = (
    "moe_latent_size",
    "moe_megakernel_backend",
    "moe_mlp_glu_interleave_size",
    "moe_paged_stash",
    "moe_shortcut_connection",
    "moe_virtual_expert_load_balance",
    "overlap_dispatch_backward_with_experts_wgrad",
)


def _check_supported(config: Any) -> None:
    refuse_options(config, _UNSUPPORTED)
    asked = {
        "recompute_modules": config.recompute_granularity == "selective" and config.recompute_modules,
        "offload_modules": config.fine_grained_activation_offloading and config.offload_modules,
    }
    for option, parts in asked.items():
        if refused := {"moe_act", "expert_fc1"}.intersection(parts or ()):
            raise ValueError(f"distfp8 does not support {min(refused)!r} in config.{option}")


class GroupedMLP(FusedMLP):
    """All local experts. They multiply the activation by the router's probability, as Megatron's own do."""

    place_in_layer = "mlp.experts"

    def __init__(self, num_local_experts: int, config: Any, pg_collection: Any, **options: Any) -> None:
        _check_supported(config)
        own = copy.copy(config)
        own.ffn_hidden_size = config.moe_ffn_hidden_size
        first, second = (
            ModuleSpec(ExpertLinear, {"mode": mode, "experts": num_local_experts, "groups": pg_collection})
            for mode in ("column", "row")
        )
        super().__init__(
            own,
            MLPSubmodules(linear_fc1=first, linear_fc2=second),
            is_expert=True,
            ffn_hidden_size=own.ffn_hidden_size,
            tp_group=pg_collection.expt_tp,
            **options,
        )
        self.num_local_experts = num_local_experts

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        first, second, scale = self.linear_fc1, self.linear_fc2, probs
        if self.config.moe_apply_probs_on_input:
            if self.config.moe_router_topk != 1:
                raise ValueError("config.moe_apply_probs_on_input needs moe_router_topk=1")
            tokens, scale = (tokens * probs[:, None]).to(tokens.dtype), probs.new_ones(probs.shape)
        first.counts = second.counts = tokens_per_expert
        output, _ = super().forward(tokens, scale)
        if second.bias is not None:
            counts = tokens_per_expert.to(tokens.device, non_blocking=True)
            biases = second.bias.repeat_interleave(counts, 0, output_size=len(tokens))
            output = (output + biases * scale[:, None]).to(output.dtype)
        return output, None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        return {
            key: value
            for name, layer in self.named_children()
            for key, value in layer.sharded_state_dict(f"{prefix}{name}.", sharded_offsets, metadata).items()
        }


class SharedExperts(SharedExpertMLP, FusedMLP):
    place_in_layer = "mlp.shared_experts"
