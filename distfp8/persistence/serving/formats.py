"""The serving formats: their blocks, the keys of their scales, and their entry in config.json."""

from collections.abc import Callable
from typing import Any, NamedTuple

from distfp8.quantization.plan import E4M3, Cast, Plan
from distfp8_kernels import BLOCK_128X128, PER_ROW, Block, ScaleRule


class Fp8Format(NamedTuple):
    """E4M3 weights with fp32 scales that multiply them. Servers cast the activations as they go."""

    block: Block
    # What follows the weight's key in that of its scales.
    scale_suffix: str
    # From the names of the modules that stay in high precision.
    quantization_config: Callable[[list[str]], dict[str, Any]]

    def rule_of(self, plan: Plan) -> ScaleRule | None:
        """How a layer's forward pass scales its weight, if it does so in this format's blocks."""
        cast = plan.fprop.right
        if isinstance(cast, Cast) and (cast.dtype, cast.source, cast.block) == (E4M3, "current", self.block):
            return cast.rule
        return None


def _fine_grained(kept: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK_128X128),
        "modules_to_not_convert": kept,
    }


def _compressed_tensors(kept: list[str]) -> dict[str, Any]:
    e4m3 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": e4m3 | {"strategy": "channel", "dynamic": False},
        "input_activations": e4m3 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": kept,
    }


FP8_FORMATS = {
    "fine-grained": Fp8Format(BLOCK_128X128, "_scale_inv", _fine_grained),
    "compressed-tensors": Fp8Format(PER_ROW, "_scale", _compressed_tensors),
}
FORMATS = ("bf16", *FP8_FORMATS)


def misreading(shape: tuple[int, ...], block: Block) -> str | None:
    """What transformers does wrong in decoding this weight. It takes a block for size / number of scales."""
    sides = zip(shape, block, block.grid(*shape), strict=True)
    ragged = [(size, count) for size, side, count in sides if side and count > 1 and size % side]
    if not ragged:
        return None
    return "refuses" if any(size % count for size, count in ragged) else "silently misreads"
