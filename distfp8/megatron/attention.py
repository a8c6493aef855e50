"""`distfp8.DotProductAttention` as Megatron's `core_attention`."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import dot_product_attention as unfused
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from distfp8.attention.dropout import Dropout
from distfp8.attention.sequences import is_readable
from distfp8.compile.compiler_state import warn
from distfp8.megatron.settings import report_slower_path
from distfp8.nn import dot_product_attention

# Only Megatron's own class computes these. Each comes with the value that asks for nothing.
_ONLY_UNFUSED = {"softmax_type": "vanilla", "attn_logit_softcapping": None}
_LENGTHS = (
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "cu_seqlens_q_padded",
    "cu_seqlens_kv_padded",
    "max_seqlen_q",
    "max_seqlen_kv",
)
_COSTLY_MASK = (
    "attention applies the attention_mask that it was given, which is slower and takes memory that grows "
    "with the square of the length. If it is only the causal mask, pass attention_mask=None, or give "
    "pretrain_gpt.py --no-create-attention-mask-in-dataloader."
)


class _Attention(dot_product_attention.DotProductAttention):
    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
    ) -> None:
        for option in ("qk_clip", "log_max_attention_logit"):
            if getattr(config, option, False):
                raise ValueError(f"distfp8 does not support config.{option}")
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups(required_pgs=["tp", "cp"])
        has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        is_split = config.context_parallel_size > 1
        if is_split and (layout := getattr(config, "attention_cp_layout", "zigzag")) != "zigzag":
            raise ValueError(f"distfp8 does not support config.attention_cp_layout={layout!r}")
        super().__init__(
            config.num_attention_heads,
            (k_channels or config.kv_channels, v_channels or config.kv_channels),
            # Multi-latent attention, which gives the sizes, has a key for every head.
            config.num_query_groups if k_channels is None else None,
            config.attention_dropout if attention_dropout is None else attention_dropout,
            attn_mask_type=attn_mask_type.name,
            window_size=config.window_size if has_window else None,
            softmax_scale=softmax_scale,
            attention_type=attention_type,
            layer_number=layer_number,
            tp_size=groups.tp.size(),
            # Under sequence parallelism, Megatron has forked the generator for the whole layer.
            get_rng_state_tracker=None if config.sequence_parallel else tensor_parallel.get_cuda_rng_tracker,
            cp_group=groups.cp if is_split else None,
            cp_comm_type=(is_split and cp_comm_type) or "all_gather",
        )
        # Megatron may pad the values of packed sequences.
        self.config, self._head_shapes = config, None

    def _dropout(self) -> Dropout:
        """Megatron's generators alone decide the masks, as they do in its other dropouts."""
        return Dropout(self.attention_dropout if self.training else 0.0, None)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A checkpoint of Megatron's own class has no `_extra_state` to load."""

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        if attention_bias is not None:
            raise ValueError("distfp8 does not support attention_bias")
        is_causal = "causal" in (self.attn_mask_type if attn_mask_type is None else attn_mask_type.name)
        mask, packing = attention_mask, self._packing(packed_seq_params)
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())]
            if self._is_plain_causal(mask, len(query), len(key)):
                mask, is_causal = None, True
            elif is_causal and mask.shape[-2] > 1:
                warn(_COSTLY_MASK)
                # As in Megatron's own class, a whole mask takes the place of the causal one.
                is_causal = bool(packing)
        # With cached keys, the queries are the last tokens.
        causal = "causal" if len(query) == len(key) else "causal_bottom_right"
        mask_type = causal if is_causal else "no_mask" if mask is None else "arbitrary"
        if packing.get("cu_seqlens_q") is not None:
            mask_type = f"padding_{causal}" if is_causal else "padding"
        # A view would keep all of Megatron's joint projection for backward, with another copy of the query.
        if torch.is_grad_enabled():
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        return super().forward(query, key, value, mask, attn_mask_type=mask_type, **packing)

    def _packing(self, params: Any) -> dict[str, Any]:
        if params is None:
            return {}
        if params.local_cp_size not in (None, self._cp.size):
            raise ValueError("distfp8 does not support a local_cp_size other than context_parallel_size")
        if self.cp_group is not None and params.cp_group not in (None, self.cp_group):
            raise ValueError("distfp8 does not support a cp_group other than the model's")
        return {name: getattr(params, name) for name in ("qkv_format", *_LENGTHS)}

    def _is_plain_causal(self, mask: Tensor, queries: int, keys: int) -> bool:
        """False for a mask on a GPU, because the answer would make the host wait.

        Context-parallel ranks must all choose the same exchange, but each sees only its own rows.
        """
        if (
            self._cp.size > 1
            or not is_readable(mask)
            or not mask.shape[-2:] == (keys, keys) == (queries, keys)
        ):
            return False
        places = torch.arange(keys)
        return bool((mask == (places > places[:, None])).all())


class DotProductAttention:
    """Builds our attention, or Megatron's own if `config` asks for a softmax that only that has."""

    def __new__(cls, config: Any, *args: Any, **options: Any) -> Any:
        for option, plain in _ONLY_UNFUSED.items():
            if (value := getattr(config, option, plain)) != plain:
                if config.context_parallel_size > 1 or config.multi_latent_attention:
                    raise ValueError(
                        f"distfp8 does not support config.{option}={value!r} together with context "
                        "parallelism or multi-latent attention"
                    )
                report_slower_path(
                    f"config.{option}={value!r} needs Megatron's unfused attention, which takes memory that "
                    "grows with the square of the length, and no packed sequences"
                )
                return unfused.DotProductAttention(config, *args, **options)
        return _Attention(config, *args, **options)
