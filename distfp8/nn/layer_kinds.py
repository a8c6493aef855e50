"""Tells the layers of other packages apart, without importing those packages."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from distfp8 import _compat
from distfp8.nn.module import Fp8Module

# No layer of this width is thin. Below it, a layer is thin beside one that is `_THIN_RATIO` times as wide.
_WIDE, _THIN_RATIO = 128, 16


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """By the paths that they have without torch.compile and activation checkpointing."""
    for path, module in model.named_modules():
        yield ".".join(part for part in path.split(".") if part not in _compat.WRAPPED_CHILDREN), module


def derives_from(module: nn.Module, package: str, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith(package) for base in type(module).__mro__)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [in, out]."""
    return derives_from(module, "transformers", "Conv1D")


def is_hugging_face_experts(module: nn.Module) -> bool:
    """Whether it holds the weights of a layer's experts."""
    if "transformers" not in sys.modules:
        return False
    # The decorator of transformers' interface for experts leaves these.
    if hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module):
        return True
    is_theirs = any(
        base.__module__.startswith("transformers") and base.__name__.endswith("Experts")
        for base in type(module).__mro__
    )
    return is_theirs and not any(isinstance(part, nn.Linear) for part in module.modules())


def is_layer(module: nn.Module) -> bool:
    """Whether it is of a kind that `convert` takes."""
    return isinstance(module, nn.Linear | Fp8Module) or is_conv1d(module) or is_hugging_face_experts(module)


def features(module: Any) -> tuple[int, int] | None:
    """Those that go into and out of an `nn.Linear` or a `Conv1D`."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return (module.nx, module.nf) if is_conv1d(module) else None


def thin_layers(model: nn.Module) -> set[nn.Module]:
    """Those whose casts cost more than their GEMMs can gain: PEFT's adapters, gates and the like."""
    widths = {module: min(sizes) for module in model.modules() if (sizes := features(module))}
    widest = max(widths.values(), default=0)
    thin = {module for module, width in widths.items() if width < _WIDE and width * _THIN_RATIO <= widest}
    return thin | (widths.keys() & _adapters(model))


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if derives_from(module, "peft", "BaseTunerLayer"):
            for name, child in module.named_children():
                if name in getattr(module, "adapter_layer_names", ()):
                    yield from child.modules()
