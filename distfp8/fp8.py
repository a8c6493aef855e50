"""The names that scripts import from `transformer_engine.pytorch.fp8`."""

from distfp8.nn.model_init import fp8_model_init, quantized_model_init
from distfp8.recipe import DelayedScaling, Format, Recipe
from distfp8.scaling.autocast import (
    fp8_autocast,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
)
from distfp8.scaling.recipe_state import RecipeState

__all__ = [
    "DelayedScaling",
    "Format",
    "Recipe",
    "RecipeState",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
    "quantized_model_init",
]


def check_fp8_support() -> tuple[bool, str]:
    return is_fp8_available(return_reason=True)


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    return is_fp8_block_scaling_available(return_reason=True)


def check_mxfp8_support() -> tuple[bool, str]:
    return is_mxfp8_available(return_reason=True)


def check_nvfp4_support() -> tuple[bool, str]:
    return False, "distfp8 has no NVFP4 recipe"


def get_default_fp8_recipe() -> Recipe:
    return DelayedScaling()
