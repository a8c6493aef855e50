"""How much of a model's matrix products `convert` cannot reach, being no `nn.Linear` and no experts."""

import re
import sys
from collections import Counter

from torch import nn

from distfp8.nn.module import Fp8Module

_LARGE_SHARE = 0.25


def _matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    own = module.named_parameters(recurse=False)
    return {name: p for name, p in own if not nn.parameter.is_lazy(p) and p.dim() >= 2}


def is_hugging_face_experts(module: nn.Module) -> bool:
    """Whether it holds the weights of a layer's experts. This does not import transformers."""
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


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or "Embedding" in type(module).__name__


def unreached_weights(model: nn.Module) -> tuple[float, list[str]]:
    """Their share of the matrix weights and their names, the largest first; no names if the share is small.

    Embeddings are looked up, not multiplied, and do not count. Nor does a head that is tied to one.
    """
    total, unreached = 0, Counter[str]()
    lookups = (module for module in model.modules() if _is_embedding(module))
    tables = {id(parameter) for module in lookups for parameter in module.parameters(recurse=False)}
    for path, module in model.named_modules():
        for name, weight in _matrices(module).items():
            if id(weight) in tables:
                continue
            total += weight.numel()
            if not (isinstance(module, nn.Linear | Fp8Module) or is_hugging_face_experts(module)):
                place = re.sub(r"\b\d+\b", "*", f"{path}.{name}".lstrip("."))
                unreached[f"{place} ({type(module).__name__})"] += weight.numel()
    share = unreached.total() / max(total, 1)
    return share, [name for name, _ in unreached.most_common() if share > _LARGE_SHARE]
