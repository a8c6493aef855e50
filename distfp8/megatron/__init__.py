"""Layers and specs for megatron-core. Importing this changes nothing in Megatron or torch."""

import importlib.util

if importlib.util.find_spec("megatron") is None:
    raise ModuleNotFoundError(
        "distfp8.megatron needs megatron-core: install distfp8[megatron]", name="megatron"
    )

from distfp8.megatron.attention import DotProductAttention
from distfp8.megatron.cpu import run_on_cpu
from distfp8.megatron.layers import ColumnParallelLinear, LayerNormColumnParallelLinear, RowParallelLinear
from distfp8.megatron.norm import Norm
from distfp8.megatron.patches import apply_patches
from distfp8.megatron.specs import (
    SpecProvider,
    get_gpt_decoder_block_spec,
    get_gpt_layer_spec,
    get_gpt_mtp_block_spec,
    get_hybrid_stack_spec,
    gpt_layer_spec,
    mla_layer_spec,
    moe_layer_spec,
)

__all__ = [
    "ColumnParallelLinear",
    "DotProductAttention",
    "LayerNormColumnParallelLinear",
    "Norm",
    "RowParallelLinear",
    "SpecProvider",
    "apply_patches",
    "get_gpt_decoder_block_spec",
    "get_gpt_layer_spec",
    "get_gpt_mtp_block_spec",
    "get_hybrid_stack_spec",
    "gpt_layer_spec",
    "mla_layer_spec",
    "moe_layer_spec",
    "run_on_cpu",
]
