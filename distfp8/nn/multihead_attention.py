"""`distfp8.MultiheadAttention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import te_arguments
from distfp8.attention import sequences
from distfp8.attention.heads import Angles, angles_at, rotate, split_heads
from distfp8.nn.dot_product_attention import DotProductAttention, checked_format, checked_groups
from distfp8.nn.layernorm_linear import LayerNormLinear
from distfp8.nn.linear import Linear
from distfp8.nn.module import copy_with_parts
from distfp8.nn.pre_norm import with_residual
from distfp8.nn.qk_norm import make_qk_norm
from distfp8.nn.tensor_parallel import InitMethod, TensorParallelModule, skip_init
from distfp8.parallel.layout import checked_group
from distfp8.scaling.identity import next_default_name
from distfp8_kernels.rotary import Packing


class MultiheadAttention(nn.Module):
    """proj(attention(qkv(x))), with a norm in front if `input_layernorm`. The two projections run in FP8."""

    qk_norm_type: str | None = None
    qk_norm_before_rope = rotary_pos_interleaved = return_bias = return_layernorm_output = False

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        *,
        num_gqa_groups: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        qkv_format: str = "sbhd",
        attention_type: str = "self",
        input_layernorm: bool = False,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        rotary_pos_interleaved: bool = False,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        name: str | None = None,
        fp8_all_gather: bool = False,
        **te_options: Any,
    ) -> None:
        super().__init__()
        te_arguments.check(self, te_options)
        group = checked_group(tp_group, "tp_group")
        ranks = tp_size if group is None else group.size()
        for holds, problem in (
            (attention_type == "self", "attention_type must be 'self': there is no cross-attention"),
            (
                set_parallel_mode or not sequence_parallel or ranks == 1,
                "sequence_parallel needs set_parallel_mode",
            ),
            (input_layernorm or not return_layernorm_output, "return_layernorm_output needs input_layernorm"),
            (
                kv_channels or not hidden_size % max(num_attention_heads, 1),
                f"hidden_size ({hidden_size}) must be a multiple of the {num_attention_heads} heads",
            ),
        ):
            if not holds:
                raise ValueError(f"{name or 'MultiheadAttention'}: {problem}")
        head_ranks = ranks if set_parallel_mode else 1
        groups = checked_groups(num_attention_heads, num_gqa_groups, head_ranks)
        channels, default = (
            kv_channels or hidden_size // num_attention_heads,
            None if name else next_default_name(),
        )
        self.layer_number, self.qkv_format, self.has_norm = (
            layer_number,
            checked_format(qkv_format),
            input_layernorm,
        )
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.qk_norm_type, self.qk_norm_before_rope = qk_norm_type, qk_norm_before_rope
        self.rotary_pos_interleaved = rotary_pos_interleaved
        interleaved = fuse_qkv_params and qkv_weight_interleaved
        self.packing = Packing(num_attention_heads // groups, channels, interleaved, qkv_format == "bshd")

        shared: dict[str, Any] = {
            "sequence_parallel": sequence_parallel,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "delay_wgrad_compute": delay_wgrad_compute,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
            "name": name or default,
            "fp8_all_gather": fp8_all_gather,
        }
        sizes = {
            "query": num_attention_heads * channels,
            "key": groups * channels,
            "value": groups * channels,
        }
        in_sections = fuse_qkv_params and not qkv_weight_interleaved
        options: dict[str, Any] = dict(shared, init_method=skip_init if in_sections else init_method)
        options["parallel_mode"] = "column" if set_parallel_mode else None
        options["parameters_split"] = None if fuse_qkv_params else sizes
        if input_layernorm:
            options.update(normalization=normalization, zero_centered_gamma=zero_centered_gamma)
            self.layernorm_qkv = LayerNormLinear(
                hidden_size,
                sum(sizes.values()),
                layernorm_epsilon,
                return_layernorm_output=return_layernorm_output,
                **options,
            )
        else:
            self.qkv = Linear(hidden_size, sum(sizes.values()), **options)
        if in_sections:
            self.projection_in._reinitialize(init_method, tuple(sizes.values()))
        if qk_norm_type is not None:
            norm = qk_norm_type, channels, qk_norm_eps, params_dtype, device
            self.q_norm, self.k_norm = make_qk_norm(*norm), make_qk_norm(*norm)
        self.core_attention = DotProductAttention(
            num_attention_heads,
            channels,
            groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            tp_size=head_ranks,
        )
        self.proj = Linear(
            sizes["query"],
            hidden_size,
            parallel_mode="row" if set_parallel_mode else None,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            **shared,
        )
        self.core_attention.set_tensor_parallel_group(self._heads_split_over)
        self._rename(name, default)

    __copy__ = copy_with_parts

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of the first release have only the packing.
        super().__setstate__({"qkv_format": "bshd" if state["packing"].batch_first else "sbhd"} | state)

    @property
    def projection_in(self) -> Linear | LayerNormLinear:
        return self.layernorm_qkv if self.has_norm else self.qkv

    @property
    def _heads_split_over(self) -> ProcessGroup | None:
        return self.proj.tp_group if self.proj.parallel_mode is not None else None

    def _parts(self) -> dict[str, TensorParallelModule]:
        """By what they add to the module's name."""
        return {
            ".layernorm_linear_qkv" if self.has_norm else ".linear_qkv": self.projection_in,
            ".proj": self.proj,
        }

    def _rename(self, name: str | None, default: str | None) -> None:
        for suffix, part in self._parts().items():
            part._rename(name and name + suffix, default and default + suffix)

    @property
    def name(self) -> str:
        return self.proj.name.removesuffix(".proj")

    @name.setter
    def name(self, name: str | None) -> None:
        self._rename(name, None if name else next_default_name())

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        for part in self._parts().values():
            part.set_tensor_parallel_group(tp_group)
        self.core_attention.set_tensor_parallel_group(self._heads_split_over)

    def set_context_parallel_group(
        self,
        cp_group: ProcessGroup | None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        self.core_attention.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def backward_dw(self) -> None:
        self.proj.backward_dw()
        self.projection_in.backward_dw()

    def reset_parameters(self) -> None:
        for part in self.children():
            if (reset := getattr(part, "reset_parameters", None)) is not None:
                reset()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        rotary_pos_emb: Angles = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        _returns_residual: bool = False,
        **te_options: Any,
    ) -> Any:
        """Returns the output, followed by the bias and the norm's output if those were asked for."""
        te_arguments.check(self, te_options)
        is_packed = self.qkv_format == "thd"
        if hidden_states.shape[1:-1] not in ((), (1,)) if is_packed else hidden_states.dim() != 3:
            wanted = "the shape [tokens, hidden]" if is_packed else "3 dimensions"
            raise ValueError(
                f"{self.name}: hidden_states must have {wanted}, not {tuple(hidden_states.shape)}"
            )
        residual: Tensor | None
        if _returns_residual:
            mixed, residual = with_residual(self.projection_in, hidden_states, is_first_microbatch)
        else:
            result = self.projection_in(hidden_states, is_first_microbatch)
            mixed, residual = result if self.return_layernorm_output else (result, None)
        shape = mixed.shape[:-1]
        mixed = mixed[:, None] if mixed.dim() == 2 else mixed
        if rotary_pos_emb is not None and (is_packed or self.core_attention.cp_group is not None):
            rotary_pos_emb = self._own_angles(rotary_pos_emb, mixed, cu_seqlens_q, cu_seqlens_q_padded)
        query, key, value = (part[:, 0] if is_packed else part for part in self._heads(mixed, rotary_pos_emb))
        context = self.core_attention(
            query,
            key,
            value,
            attention_mask,
            self.qkv_format,
            cu_seqlens_q,
            cu_seqlens_kv,
            cu_seqlens_q_padded,
            cu_seqlens_kv_padded,
            max_seqlen_q,
            max_seqlen_kv,
            attn_mask_type,
            window_size,
            checkpoint_core_attention=checkpoint_core_attention,
        )
        output = self.proj(context.unflatten(0, shape) if is_packed else context, is_first_microbatch)
        if residual is None:
            return output
        return *(output if self.return_bias else (output,)), residual

    def _own_angles(
        self, angles: Angles, mixed: Tensor, cu_seqlens: Tensor | None, padded: Tensor | None
    ) -> Angles:
        """Those of this rank's tokens. Positions start at 0 in each sequence."""
        core, rows = self.core_attention, mixed.transpose(0, int(self.packing.batch_first))
        rank, ranks = core._cp.rank, core._cp.size
        found = (
            core.sequences(rows, "thd", "q", cu_seqlens, padded, None) if self.qkv_format == "thd" else None
        )
        found = found or sequences.batched(1, ranks * len(rows), rows.device)
        return angles_at(angles, sequences.positions(found, len(rows), ranks)[0][rank], found.lengths)

    def _heads(self, mixed: Tensor, angles: Angles) -> list[Tensor]:
        """Queries, keys and values, with their positions and norms."""
        normalizes = self.qk_norm_type is not None
        # The fused kernel turns halves, and has no norm before it.
        turns_later = angles is not None and (
            self.rotary_pos_interleaved or (normalizes and self.qk_norm_before_rope)
        )
        query, key, value = split_heads(mixed, self.packing, None if turns_later else angles)
        if normalizes and self.qk_norm_before_rope:
            query, key = self._normalized(query, key)
        if turns_later:
            query, key = rotate((query, key), angles, mixed, self.packing, self.rotary_pos_interleaved)
        if normalizes and not self.qk_norm_before_rope:
            query, key = self._normalized(query, key)
        return [query, key, value]

    def _normalized(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return self.q_norm(query, self._heads_split_over), self.k_norm(key, self._heads_split_over)
