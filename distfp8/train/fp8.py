"""What the `fp8` and `debug` keys ask of the library."""

import dataclasses
from typing import Any

from distfp8.config_files import ConfigError
from distfp8.recipe import DelayedScaling, Float8CurrentScaling, Format
from distfp8.train.config import Config, Fp8Config

_KEYS_READ_BY = {
    "none": (),
    "current": ("format",),
    "delayed": ("format", "margin", "amax_history_len", "amax_compute_algo", "warm_start"),
}


def _logging(layers: str, feature: str, stats: list[str]) -> dict[str, Any]:
    settings = {"enabled": True, "tensors": ["activation", "weight", "gradient"], "stats": stats, "freq": 20}
    return {"enabled": True, "layers": {"layer_types": [layers]}, "transformer_engine": {feature: settings}}


def build_recipe(fp8: Fp8Config) -> DelayedScaling | Float8CurrentScaling | None:
    for field in dataclasses.fields(fp8):
        unread = field.name != "recipe" and field.name not in _KEYS_READ_BY[fp8.recipe]
        if unread and getattr(fp8, field.name) != field.default:
            raise ConfigError(f"fp8.{field.name} has no effect with fp8.recipe={fp8.recipe}; leave it out")
    fp8_format = Format[fp8.format.upper()]
    if fp8.recipe == "none":
        return None
    if fp8.recipe == "current":
        return Float8CurrentScaling(fp8_format=fp8_format)
    try:
        return DelayedScaling(
            margin=fp8.margin,
            fp8_format=fp8_format,
            amax_history_len=fp8.amax_history_len,
            amax_compute_algo=fp8.amax_compute_algo,
            warm_start=fp8.warm_start,
        )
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
