"""Megatron's MLP, run as the one fused function that `distfp8.LayerNormMLP` runs."""

import dataclasses
from typing import Any

import torch.nn.functional as F
from megatron.core import activations
from megatron.core.distributed import DistributedDataParallel
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from distfp8 import _compat
from distfp8.linear.fusion import fused
from distfp8.linear.steps import Activation
from distfp8.megatron.expert_layers import ExpertLinear
from distfp8.megatron.layers import ColumnParallelLinear, LayerNormColumnParallelLinear, RowParallelLinear
from distfp8.megatron.place import find_place
from distfp8.megatron.settings import report_slower_path

_FUNCTIONS = {
    F.silu: "silu",
    F.relu: "relu",
    activations.squared_relu: "srelu",
    activations.fast_gelu: "gelu",
    activations.quick_gelu: "qgelu",
    fused_bias_geglu.quick_gelu: "qgelu",
}
# Not every version of megatron-core has them all.
_CHANGE_THE_ACTIVATION = (
    "use_te_activation_func",
    "glu_linear_offset",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
)
_NOT_FUSED = (
    "distfp8 cannot fuse this config's activation, so the MLP keeps more for backward. It fuses silu, relu, "
    "squared_relu, quick_gelu and, with bias_activation_fusion, gelu, without a clamp or an offset."
)


def _activation(mlp: Any) -> Activation | None:
    """None if the fused function would compute something else than Megatron."""
    config, function = mlp.config, mlp.activation_func
    # `F.gelu` is the erf form, but under `bias_activation_fusion` Megatron computes the tanh form.
    is_tanh_gelu = function is F.gelu and config.bias_activation_fusion
    name = "gelu" if is_tanh_gelu else _FUNCTIONS.get(function)
    if name is None or any(getattr(config, option, None) for option in _CHANGE_THE_ACTIVATION):
        return None
    return Activation(name, config.gated_linear_unit, config.activation_func_fp8_input_store)


def _can_be_bypassed(layer: Any, *kinds: type) -> bool:
    """Whether nothing watches the layer's calls, except DDP, which waits for its parameters there."""
    hooks = _compat.lone_forward_pre_hooks(layer) if type(layer) in kinds else None
    return hooks is not None and all(
        getattr(hook, "__module__", None) == DistributedDataParallel.__module__ for hook in hooks
    )


class FusedMLP(MLP):
    """`linear_fc1` and `linear_fc2` hold the parameters and scales, and run by themselves where they must."""

    def __init__(self, config: Any, submodules: Any, **options: Any) -> None:
        # megatron-core 0.16 gives the group only to the classes that it knows.
        options.setdefault("tp_group", getattr(find_place(None).groups, "tp", None))
        if options.get("ffn_hidden_size") is None and not options.get("is_expert"):
            options["ffn_hidden_size"] = config.ffn_hidden_size
        super().__init__(config, submodules, **options)
        if _activation(self) is None:
            report_slower_path(_NOT_FUSED)

    def forward(
        self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        first, second, activation = self.linear_fc1, self.linear_fc2, _activation(self)
        if (
            activation is None
            or (per_token_scale is not None and type(first) is not ExpertLinear)
            or not _can_be_bypassed(first, LayerNormColumnParallelLinear, ColumnParallelLinear, ExpertLinear)
            or not _can_be_bypassed(second, RowParallelLinear, ExpertLinear)
        ):
            return super().forward(hidden_states, per_token_scale, **kwargs)
        for layer in (first, second):
            for hook in _compat.lone_forward_pre_hooks(layer) or ():
                hook(layer, ())
        output = fused(
            first._as_input(hidden_states),
            first._norm_step() if type(first) is LayerNormColumnParallelLinear else None,
            first._step(0, True, first._take_first_microbatch()),
            activation,
            second._step(0, False, second._take_first_microbatch()),
            probs=per_token_scale,
        )
        return output, second._returned_bias()


@dataclasses.dataclass
class MLPSpec:
    """Like a `ModuleSpec`, for which Megatron would log a warning in every layer."""

    module: Any
    submodules: Any
    params: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, **options: Any) -> Any:
        """megatron-core 0.16 reads the fields instead."""
        return self.module.as_mlp_submodule(submodules=self.submodules, **self.params, **options)
