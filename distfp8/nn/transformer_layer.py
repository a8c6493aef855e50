"""`distfp8.TransformerLayer`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import te_arguments
from distfp8.attention.dropout import add_dropped
from distfp8.attention.heads import Angles
from distfp8.attention.masks import checked_mask_type, checked_window_size
from distfp8.nn.dot_product_attention import checked_format
from distfp8.nn.layernorm_mlp import LayerNormMLP
from distfp8.nn.module import copy_with_parts
from distfp8.nn.multihead_attention import MultiheadAttention
from distfp8.nn.norms import LayerNorm, RMSNorm
from distfp8.nn.pre_norm import with_residual
from distfp8.nn.tensor_parallel import InitMethod
from distfp8.scaling.identity import next_default_name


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
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        rotary_pos_interleaved: bool = False,
        name: str | None = None,
        cache_quantized_input: bool = False,
        fp8_all_gather: bool = False,
        delay_wgrad_compute: bool = False,
        **te_options: Any,
    ) -> None:
        super().__init__()
        # Here the kinds of overlap, which are on by default, count only with `ub_tp_comm_overlap`.
        te_arguments.check(self, {k: v for k, v in te_options.items() if k not in te_arguments.OVERLAP_KINDS})
        post_norm = apply_residual_connection_post_layernorm
        for holds, problem in (
            (layer_type == "encoder", "layer_type must be 'encoder': there is no cross-attention"),
            (not drop_path_rate, "drop_path_rate is not supported"),
            (0 <= hidden_dropout <= 1 and 0 <= attention_dropout <= 1, "a dropout must be from 0 to 1"),
            (
                not (parallel_attention_mlp and (post_norm or output_layernorm)),
                "parallel_attention_mlp goes with neither output_layernorm nor a residual after the norm",
            ),
        ):
            if not holds:
                raise ValueError(f"{name or 'TransformerLayer'}: {problem}")
        self.layer_number, self.hidden_size, self.hidden_dropout = layer_number, hidden_size, hidden_dropout
        self.self_attn_mask_type = checked_mask_type(self_attn_mask_type)
        self.window_size = checked_window_size(window_size)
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
        self.self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            num_gqa_groups=num_gqa_groups,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            qkv_format=checked_format(attn_input_format, "attn_input_format"),
            input_layernorm=not output_layernorm,
            normalization=normalization,
            zero_centered_gamma=zero_centered_gamma,
            return_layernorm_output=post_norm and not output_layernorm,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            rotary_pos_interleaved=rotary_pos_interleaved,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
            set_parallel_mode=set_parallel_mode,
            **shared,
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

    def _rename(self, name: str | None, default: str | None) -> None:
        for attribute in ("self_attention", "layernorm_mlp"):
            getattr(self, attribute)._rename(
                name and f"{name}.{attribute}", default and f"{default}.{attribute}"
            )

    @property
    def name(self) -> str:
        return self.layernorm_mlp.name.removesuffix(".layernorm_mlp")

    @name.setter
    def name(self, name: str | None) -> None:
        self._rename(name, None if name else next_default_name())

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        self.self_attention.set_tensor_parallel_group(tp_group)
        self.layernorm_mlp.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: ProcessGroup | None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        self.self_attention.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, the weight gradients of the oldest backward pass, in all four GEMMs."""
        self.layernorm_mlp.backward_dw()
        self.self_attention.backward_dw()

    def reset_parameters(self) -> None:
        for part in self.children():
            part.reset_parameters()  # type: ignore[operator]

    def _added(self, residual: Tensor, branch: Tensor) -> Tensor:
        mlp, cp = self.layernorm_mlp, self.self_attention.core_attention.cp_group
        groups = [
            group for group in (mlp.tp_group if mlp.sequence_parallel else None, cp) if group is not None
        ]
        return add_dropped(residual, branch, self.hidden_dropout if self.training else 0.0, groups)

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
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        **te_options: Any,
    ) -> Tensor:
        """True in `attention_mask` hides a position. `rotary_pos_emb` has angles for the whole sequence."""
        te_arguments.check(self, te_options)
        attended, residual = self.self_attention(
            hidden_states,
            attention_mask,
            attn_mask_type=self.self_attn_mask_type if self_attn_mask_type is None else self_attn_mask_type,
            window_size=(self.window_size or (-1, -1)) if window_size is None else window_size,
            is_first_microbatch=is_first_microbatch,
            checkpoint_core_attention=checkpoint_core_attention,
            rotary_pos_emb=rotary_pos_emb,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            _returns_residual=True,
        )
        if self.parallel_attention_mlp:
            return self._added(residual, attended + self.layernorm_mlp(hidden_states, is_first_microbatch))
        # Dropout's kernel adds the residual itself. Without dropout, the next norm does.
        drops = self.training and self.hidden_dropout > 0
        x, branch = (self._added(residual, attended), None) if drops else (residual, attended)
        mixed, residual = with_residual(self.layernorm_mlp, x, is_first_microbatch, branch)
        x = self._added(residual, mixed)
        return x if self.layernorm is None else self.layernorm(x)
