"""FP8 training for tensor- and sequence-parallel transformers."""

from distfp8 import debug, recipe
from distfp8.nn.linear import Linear
from distfp8.parallel.gradients import reduce_sequence_parallel_grads
from distfp8.quantization.context import autocast, fp8_autocast, is_fp8_available
from distfp8.quantization.quantizers import Float8CurrentScalingQuantizer, Float8Quantizer, RecipeState
from distfp8.quantization.tensor import Float8Tensor

__all__ = [
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "Linear",
    "RecipeState",
    "autocast",
    "debug",
    "fp8_autocast",
    "is_fp8_available",
    "recipe",
    "reduce_sequence_parallel_grads",
]
