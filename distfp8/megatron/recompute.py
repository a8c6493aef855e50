"""Recompute under `config.fp8`, for which Megatron calls Transformer Engine whether or not it is there."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

# Those that hold `te_checkpoint` in some version of megatron-core.
_MODULES = (
    "megatron.core.extensions.transformer_engine",
    "megatron.core.recompute",
    "megatron.core.transformer.transformer_block",
)


def _checkpoint(
    function: Callable[..., Any],
    distribute_saved_activations: bool,
    tracker: Any,
    tp_group: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Megatron's own, which it uses in high precision. Our layers replay themselves under it."""
    # Only positional tensors get gradients, and only tensors can be saved.
    tensors = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
    others = {name: value for name, value in kwargs.items() if name not in tensors}
    count, names = len(args), list(tensors)

    def run(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)), **others)

    return tensor_parallel.checkpoint(run, distribute_saved_activations, *args, *tensors.values())


def provide_checkpoint(config: Any) -> None:
    """Fills in `te_checkpoint` if `config` will call it and that could only fail."""
    calls_it = getattr(config, "fp8", None) and getattr(config, "recompute_granularity", None)
    if calls_it and importlib.util.find_spec("transformer_engine") is None:
        importlib.import_module(_MODULES[0])
        for name in _MODULES:
            if name in sys.modules:
                vars(sys.modules[name])["te_checkpoint"] = _checkpoint
