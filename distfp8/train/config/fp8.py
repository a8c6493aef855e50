"""What the `fp8` and `debug` keys ask of the library."""

import dataclasses
from collections.abc import Callable
from typing import Any

from distfp8 import recipe
from distfp8.config_files import ConfigError
from distfp8.train.config.schema import Config, Fp8Config

_HISTORY = ("margin", "amax_history_len", "amax_compute_algo", "warm_start")
# Each recipe's class, and the keys that it takes under their own names.
_RECIPES: dict[str, tuple[Callable[..., recipe.Recipe], tuple[str, ...]]] = {
    "delayed": (recipe.DelayedScaling, _HISTORY),
    "current": (recipe.Float8CurrentScaling, ()),
    "rowwise": (recipe.Float8RowwiseScaling, ("high_precision_wgrad",)),
    "blockwise": (recipe.Float8BlockScaling, ()),
    "mxfp8": (recipe.MXFP8BlockScaling, ()),
}
_READ_BY_ALL = ("format", "power_of_two_scales", "stochastic_wgrad", "all_gather", "cache_quantized_input")


def _logging(layers: str, feature: str, stats: list[str]) -> dict[str, Any]:
    settings = {"enabled": True, "tensors": ["activation", "weight", "gradient"], "stats": stats, "freq": 20}
    return {"enabled": True, "layers": {"layer_types": [layers]}, "transformer_engine": {feature: settings}}


def _scale_options(fp8: Fp8Config) -> dict[str, bool]:
    if fp8.power_of_two_scales is None:
        return {}
    if fp8.recipe == "mxfp8":
        if not fp8.power_of_two_scales:
            raise ConfigError("fp8.power_of_two_scales cannot be false: MXFP8 has no other scales")
        return {}
    if fp8.recipe == "blockwise":
        return {"use_f32_scales": not fp8.power_of_two_scales}
    return {"use_power_2_scales": fp8.power_of_two_scales}


def build_recipe(fp8: Fp8Config) -> recipe.Recipe | None:
    read = () if fp8.recipe == "none" else (*_READ_BY_ALL, *_RECIPES[fp8.recipe][1])
    for field in dataclasses.fields(fp8):
        if field.name not in ("recipe", *read) and getattr(fp8, field.name) != field.default:
            raise ConfigError(f"fp8.{field.name} has no effect with fp8.recipe={fp8.recipe}; leave it out")
    if fp8.recipe == "none":
        return None
    build, keys = _RECIPES[fp8.recipe]
    options = {key: getattr(fp8, key) for key in (*keys, "stochastic_wgrad")} | _scale_options(fp8)
    if fp8.format != "auto":
        options["fp8_format"] = recipe.Format[fp8.format.upper()]
    try:
        return build(**options)
    except ValueError as error:
        raise ConfigError(f"fp8: {error}") from None


def debug_source(config: Config) -> str | dict[str, Any] | None:
    """What `debug.initialize` gets as its config; None if the debugger stays off."""
    if config.debug.config != "default":
        return config.debug.config
    sections = {"statistics": _logging("all", "LogTensorStats", ["min", "max", "mean", "std", "cur_amax"])}
    if config.fp8.recipe != "none":
        stats = ["underflows%", "overflows%", "mse", "scale_inv_max"]
        sections["fp8_statistics"] = _logging("layers.", "LogFp8TensorStats", stats)
    return sections
