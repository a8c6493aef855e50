"""The features that a config can name: those built in, and those that users register."""

import functools
import os
import runpy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from distfp8.config_files import ConfigError
from distfp8.debug.config.settings import Settings
from distfp8.debug.features import custom, precision, watching
from distfp8.debug.rules import Rule

Feature = Callable[[Settings], Iterable[Rule]]

NAMESPACE = "transformer_engine"
BUILT_IN: dict[str, Feature] = {
    "DisableFP8GEMM": precision.disable_gemms,
    "DisableQuantizationGEMM": precision.disable_gemms,
    "DisableFp8Gemm": precision.disable_gemms,
    "DisableFP8Layer": precision.disable_layer,
    "DisableQuantizationLayer": precision.disable_layer,
    "DisableFp8Layer": precision.disable_layer,
    "PerTensorScaling": precision.per_tensor_scaling,
    "FakeQuant": precision.fake_quant,
    "FakeQuantFp8": precision.fake_quant,
    "LogTensorStats": watching.log_tensor_stats,
    "LogFp8TensorStats": watching.log_fp8_tensor_stats,
    "DumpTensors": watching.dump_tensors,
}
_HOOKS = ("fp8_gemm_enabled", "modify_tensor", "inspect_tensor")
_UNSUPPORTED = ("inspect_tensor_postquantize", "parse_config_and_api")

# Users' classes, by namespace and name.
_registered: dict[str, dict[str, type]] = {NAMESPACE: {}}


def register_feature(feature: type | None = None, *, namespace: str = NAMESPACE) -> Any:
    """A class decorator: the class's name becomes a feature of `namespace` in debug configs."""
    if feature is None:
        return functools.partial(register_feature, namespace=namespace)
    if not isinstance(feature, type):
        raise TypeError(f"register_feature takes a class, not {feature!r}")
    name = feature.__name__
    if namespace == NAMESPACE and name in BUILT_IN:
        raise ValueError(f"{name} is a built-in feature; choose another name")
    if not any(hasattr(feature, hook) for hook in _HOOKS):
        raise ValueError(f"{name} defines none of {', '.join(_HOOKS)}")
    for hook in _UNSUPPORTED:
        if hasattr(feature, hook):
            raise ValueError(f"{name}.{hook} is not supported; the hooks are {', '.join(_HOOKS)}")
    _registered.setdefault(namespace, {})[name] = feature
    return feature


def load_directories(directories: Iterable[str | os.PathLike[str]]) -> None:
    """Runs every Python file below each directory, for it to register its features."""
    for directory in map(Path, directories):
        if not directory.is_dir():
            raise ConfigError(f"feature_dirs: {directory} is not a directory (built-in features need none)")
        for file in sorted(directory.rglob("*.py")):
            runpy.run_path(str(file), run_name=f"distfp8_feature_{file.stem}")


def available_features() -> dict[str, dict[str, Feature]]:
    """By namespace and name, for one config. Its sections share one instance of each user's class."""
    instance = functools.cache(lambda feature: feature())

    def adapted(feature: type) -> Feature:
        return lambda settings: custom.rules_of(instance(feature), settings)

    features = {
        namespace: {name: adapted(feature) for name, feature in classes.items()}
        for namespace, classes in _registered.items()
    }
    return features | {NAMESPACE: BUILT_IN | features[NAMESPACE]}
