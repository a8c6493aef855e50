"""`distfp8.TransformerLayer`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.attention.dot_product import checked_mask_type
from distfp8.attention.dropout import add_dropped
from distfp8.attention.heads import Angles
from distfp8.nn.layernorm_mlp import LayerNormMLP
from distfp8.nn.module import copy_with_parts
from distfp8.nn.norms import LayerNorm, RMSNorm
from distfp8.nn.pre_norm import with_residual
from distfp8.nn.self_attention import Heads, SelfAttention
from distfp8.nn.tensor_parallel import InitMethod, TensorParallelModule
from distfp8.parallel.layout import checked_group
from distfp8.scaling.identity import next_default_name


def _checked_window(window: Any) -> tuple[int, int] | None:
    if window is None:
        return None
    if not isinstance(window, tuple | list) or len(window) != 2 or min(window) < -1:
        raise ValueError(
            f"window_size must be (tokens before, tokens after), with -1 for all, not {window!r}"
        )
    return window[0], window[1]


def _checked_heads(
    hidden_size: int, queries: int, groups: int | None, channels: int | None, ranks: int
) -> Heads:
    groups = queries if groups is None else groups
    if min(queries, groups) < 1 or queries % groups:
        raise ValueError(f"num_attention_heads ({queries}) must be a multiple of num_gqa_groups ({groups})")
    if channels is None and hidden_size % queries:
        raise ValueError(f"hidden_size ({hidden_size}) must be a multiple of num_attention_heads ({queries})")
    if groups % ranks:
        raise ValueError(f"the {groups} key heads must be divisible by the tensor-parallel size ({ranks})")
    return Heads(queries, groups, channels or hidden_size // queries)


class TransformerLayer(nn.Module):
    """h = x + dropout(attention(norm(x))), then h + dropout(mlp(norm(h))), by default."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        *,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        normalization: str = "LayerNorm",
        device: torch.device | str | int | None = None,
        attn_input_format: str = "sbhd",
        qk_norm_type: str | None = None,
        name: str | None = None,
        cache_quantized_input: bool = False,
        fp8_all_gather: bool = False,
        delay_wgrad_compute: bool = False,
    ) -> None:
        super().__init__()
        group = checked_group(tp_group, "tp_group")
        ranks = tp_size if group is None else group.size()
        post_norm = apply_residual_connection_post_layernorm
        for holds, problem in (
            (layer_type == "encoder", "layer_type must be 'encoder': there is no cross-attention"),
            (not drop_path_rate, "drop_path_rate is not supported"),
            (qk_norm_type is None, "qk_norm_type is not supported"),
            (attn_input_format in ("sbhd", "bshd"), "attn_input_format must be 'sbhd' or 'bshd'"),
            (0 <= hidden_dropout <= 1 and 0 <= attention_dropout <= 1, "a dropout must be from 0 to 1"),
            (
                set_parallel_mode or not sequence_parallel or ranks == 1,
                "sequence_parallel needs set_parallel_mode",
            ),
            (
                not (parallel_attention_mlp and (post_norm or output_layernorm)),
                "parallel_attention_mlp goes with neither output_layernorm nor a residual after the norm",
            ),
        ):
            if not holds:
                raise ValueError(f"{name or 'TransformerLayer'}: {problem}")
        self.layer_number, self.hidden_size, self.hidden_dropout = layer_number, hidden_size, hidden_dropout
        self.self_attn_mask_type = checked_mask_type(self_attn_mask_type)
        self.window_size = _checked_window(window_size)
        self.parallel_attention_mlp = parallel_attention_mlp
        default = None if name else next_default_name()
        shared: dict[str, Any] = {
            "sequence_parallel": sequence_parallel,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
            "name": name or default,
            "fp8_all_gather": fp8_all_gather,
            "delay_wgrad_compute": delay_wgrad_compute,
        }
        norm: dict[str, Any] = {"eps": layernorm_epsilon, "zero_centered_gamma": zero_centered_gamma}
        pre_norm: dict[str, Any] = dict(norm, normalization=normalization, return_layernorm_output=post_norm)
        head_ranks = ranks if set_parallel_mode else 1
        self.self_attention = SelfAttention(
            hidden_size,
            _checked_heads(hidden_size, num_attention_heads, num_gqa_groups, kv_channels, head_ranks),
            fused=fuse_qkv_params,
            interleaved=qkv_weight_interleaved,
            batch_first=attn_input_format == "bshd",
            parallel=set_parallel_mode,
            attention_dropout=attention_dropout,
            init_methods=(init_method, output_layer_init_method),
            norm=None if output_layernorm else pre_norm,
            shared=shared,
        )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            activation=activation,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
            set_parallel_mode=set_parallel_mode,
            cache_quantized_input=cache_quantized_input,
            **pre_norm,
            **shared,
        )
        self.layernorm: nn.Module | None = None
        if output_layernorm:
            last = RMSNorm if normalization == "RMSNorm" else LayerNorm
            split = self.layernorm_mlp.sequence_parallel
            self.layernorm = last(
                hidden_size, sequence_parallel=split, dtype=params_dtype, device=device, **norm
            )
        self._rename(name, default)

    __copy__ = copy_with_parts

    def _parts(self) -> dict[str, TensorParallelModule]:
        """By what they add to the layer's name."""
        attention = self.self_attention
        qkv = "layernorm_linear_qkv" if attention.has_norm else "linear_qkv"
        return {
            f".self_attention.{qkv}": attention.projection_in,
            ".self_attention.proj": attention.proj,
            ".layernorm_mlp": self.layernorm_mlp,
        }

    def _rename(self, name: str | None, default: str | None) -> None:
        for suffix, part in self._parts().items():
            part._rename(name and name + suffix, default and default + suffix)

    @property
    def name(self) -> str:
        return self.layernorm_mlp.name.removesuffix(".layernorm_mlp")

    @name.setter
    def name(self, name: str | None) -> None:
        self._rename(name, None if name else next_default_name())

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        for part in self._parts().values():
            part.set_tensor_parallel_group(tp_group)

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, the weight gradients of the oldest backward pass, in all four GEMMs."""
        for part in reversed(self._parts().values()):
            part.backward_dw()

    def reset_parameters(self) -> None:
        for part in (*self._parts().values(), self.layernorm):
            if part is not None:
                part.reset_parameters()  # type: ignore[operator]

    def _added(self, residual: Tensor, branch: Tensor) -> Tensor:
        mlp = self.layernorm_mlp
        probability = self.hidden_dropout if self.training else 0.0
        return add_dropped(residual, branch, probability, mlp.tp_group if mlp.sequence_parallel else None)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        *,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        rotary_pos_emb: Angles = None,
    ) -> Tensor:
        """True in `attention_mask` hides a position. `rotary_pos_emb` has angles for the whole sequence."""
        if hidden_states.dim() != 3:
            raise ValueError(f"{self.name}: hidden_states must have 3 dimensions, not {hidden_states.dim()}")
        attended, residual = self.self_attention(
            hidden_states,
            self.self_attn_mask_type
            if self_attn_mask_type is None
            else checked_mask_type(self_attn_mask_type),
            attention_mask,
            self.window_size if window_size is None else _checked_window(window_size),
            rotary_pos_emb,
            is_first_microbatch,
            checkpoint_core_attention,
        )
        if self.parallel_attention_mlp:
            return self._added(residual, attended + self.layernorm_mlp(hidden_states, is_first_microbatch))
        # Dropout's kernel adds the residual itself. Without dropout, the next norm does.
        drops = self.training and self.hidden_dropout > 0
        x, branch = (self._added(residual, attended), None) if drops else (residual, attended)
        mixed, residual = with_residual(self.layernorm_mlp, x, is_first_microbatch, branch)
        x = self._added(residual, mixed)
        return x if self.layernorm is None else self.layernorm(x)
