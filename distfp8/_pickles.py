"""Keeps what `torch.save` wrote with earlier releases loadable: a pickle names the module of each class."""

import sys
import types
from typing import Any

from distfp8.linear.fsdp import shard
from distfp8.linear.state import LinearState
from distfp8.nn.dot_product_attention import DotProductAttention
from distfp8.nn.multihead_attention import MultiheadAttention
from distfp8.ops import lone_cast
from distfp8.parallel.overlap import Communication
from distfp8.quantization.quantizers import Quantizer
from distfp8.scaling import scope
from distfp8.scaling.recipe_state import RecipeState


class _RecipeQuantizer(Quantizer):
    """What `RecipeState` made for rows and for 32x32 blocks."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        cast = state.pop("_described", None)
        vars(self).update(state if cast is None else vars(cast.quantizer) | state)


_OLD_NAMES: dict[str, dict[str, object]] = {
    "distfp8.functional": {},
    "distfp8.functional.site": {"LinearSite": LinearState},
    "distfp8.nn.fsdp": {},
    "distfp8.nn.fsdp.shard": {"ShardableWeight": shard.ShardableWeight, "_restored": shard._restored},
    "distfp8.nn.self_attention": {"SelfAttention": MultiheadAttention, "CoreAttention": DotProductAttention},
    "distfp8.ops.lone_cast": {"CastSite": lone_cast.CastState},
    "distfp8.parallel.pipeline": {"Communication": Communication},
    "distfp8.quantization.quantizers": {"RecipeState": RecipeState, "_RecipeQuantizer": _RecipeQuantizer},
    "distfp8.quantization.scope": {"ConvertedScope": scope.ConvertedScope},
}


def add_old_names() -> None:
    for path, names in _OLD_NAMES.items():
        vars(sys.modules.setdefault(path, types.ModuleType(path))).update(names)
