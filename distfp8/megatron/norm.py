"""A norm with Megatron's constructor."""

from typing import Any

import torch
from torch import Tensor

from distfp8.nn.norms import LayerNorm, RMSNorm


def device_of(config: Any) -> Any:
    return "cpu" if config.use_cpu_initialization else torch.cuda.current_device()


class _AsInMegatron(torch.nn.Module):
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # A checkpoint of the stock norms has no such key to load.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "_extra_state"]

    def forward(self, inp: Tensor) -> Tensor:
        # The residual stream may be in fp32, and the layers behind a norm are not.
        return super().forward(inp).to(self.weight.dtype)


class _LayerNorm(_AsInMegatron, LayerNorm):
    pass


class _RMSNorm(_AsInMegatron, RMSNorm):
    pass


class Norm:
    """Builds the LayerNorm or RMSNorm that `config` names. It works under sequence parallelism."""

    def __new__(
        cls,
        config: Any,
        hidden_size: int,
        eps: float = 1e-5,
        persist_layer_norm: bool = False,
        zero_centered_gamma: bool = False,
        normalization: str = "LayerNorm",
    ) -> Any:
        """As in Megatron's own norms, `config` decides what the last three arguments would."""
        kinds = {"LayerNorm": _LayerNorm, "RMSNorm": _RMSNorm}
        if config.normalization not in kinds:
            raise ValueError(f"distfp8 does not support config.normalization={config.normalization!r}")
        return kinds[config.normalization](
            hidden_size,
            eps,
            zero_centered_gamma=config.layernorm_zero_centered_gamma,
            sequence_parallel=config.sequence_parallel,
            dtype=config.params_dtype,
            device=device_of(config),
        )


class LatentQueryNorm:
    """The `q_layernorm` of multi-latent attention, which sees no heads."""

    def __new__(cls, config: Any, *args: Any, **options: Any) -> Any:
        norm: Any = Norm(config, *args, **options)
        for parameter in norm.parameters():
            # Megatron would sum whatever has that name over the ranks, although each has the whole gradient.
            parameter.average_gradients_across_tp_domain = not config.sequence_parallel
        return norm
