"""FP8 training for tensor- and sequence-parallel transformers."""

from typing import TYPE_CHECKING, Any

from distfp8 import _pickles, debug, distributed, fp8, ops, optim, recipe
from distfp8.loss.cross_entropy import parallel_cross_entropy
from distfp8.memory.offload import offload_activations
from distfp8.memory.recompute import checkpoint
from distfp8.nn.classic import ColumnParallelLinear, RowParallelLinear
from distfp8.nn.communication import set_tp_communication
from distfp8.nn.convert import convert, update_scales
from distfp8.nn.coverage import coverage
from distfp8.nn.dot_product_attention import DotProductAttention
from distfp8.nn.grouped_linear import GroupedLinear
from distfp8.nn.layernorm_linear import LayerNormLinear
from distfp8.nn.layernorm_mlp import LayerNormMLP
from distfp8.nn.linear import Linear
from distfp8.nn.model_init import fp8_model_init, quantized_model_init
from distfp8.nn.module import clear_weight_caches, reset_scales
from distfp8.nn.multihead_attention import MultiheadAttention
from distfp8.nn.norms import LayerNorm, RMSNorm
from distfp8.nn.padding import Fp8Padding, Fp8Unpadding
from distfp8.nn.rotary import RotaryPositionEmbedding
from distfp8.nn.sequence_parallel import reduce_sequence_parallel_grads
from distfp8.nn.transformer_layer import TransformerLayer
from distfp8.optim.clipping import clip_grad_norm_
from distfp8.persistence import CheckpointError, load_checkpoint, save_checkpoint
from distfp8.quantization.quantizers import (
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    MXFP8Quantizer,
    Quantizer,
)
from distfp8.quantization.tensor import Float8Tensor
from distfp8.scaling.autocast import (
    autocast,
    fp8_autocast,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
)
from distfp8.scaling.recipe_state import RecipeState
from distfp8.serving import export_fp8, import_fp8, matching_recipe

if TYPE_CHECKING:
    from distfp8.nn.styles import ColwiseParallel, RowwiseParallel

_pickles.add_old_names()

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "ColumnParallelLinear",
    "ColwiseParallel",
    "DotProductAttention",
    "Float8BlockQuantizer",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Quantizer",
    "MultiheadAttention",
    "Quantizer",
    "RMSNorm",
    "RecipeState",
    "RotaryPositionEmbedding",
    "RowParallelLinear",
    "RowwiseParallel",
    "TransformerLayer",
    "autocast",
    "checkpoint",
    "clear_weight_caches",
    "clip_grad_norm_",
    "convert",
    "coverage",
    "debug",
    "distributed",
    "export_fp8",
    "fp8",
    "fp8_autocast",
    "fp8_model_init",
    "import_fp8",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "load_checkpoint",
    "matching_recipe",
    "offload_activations",
    "ops",
    "optim",
    "parallel_cross_entropy",
    "quantized_model_init",
    "recipe",
    "reduce_sequence_parallel_grads",
    "reset_scales",
    "save_checkpoint",
    "set_tp_communication",
    "update_scales",
]


def __getattr__(name: str) -> Any:
    # These import DTensor, which takes most of a second.
    if name in ("ColwiseParallel", "RowwiseParallel"):
        from distfp8.nn import styles

        return getattr(styles, name)
    raise AttributeError(f"module 'distfp8' has no attribute {name!r}")
