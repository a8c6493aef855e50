"""Keeps delayed scales out of what `save_pretrained` writes, because `from_pretrained` has no place for them.

`state_dict` keeps them, since the checkpoints of Accelerate and Lightning are made from it. Weights that
exist only in FP8 are written as their values.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from distfp8.nn.layer_kinds import derives_from, named_modules
from distfp8.nn.module import ModuleWithScales
from distfp8.quantization.weight import Float8Weight


def save_without_scales(model: nn.Module) -> None:
    for module in model.modules():
        if derives_from(module, "transformers", "PreTrainedModel"):
            vars(module).setdefault("save_pretrained", functools.partial(_save_pretrained, module))


def _decoded(state: dict[str, Any]) -> dict[str, Tensor]:
    """On the host, because the device may have no room for them."""
    weights = {key: weight for key, weight in state.items() if isinstance(weight, Float8Weight)}
    return {key: weight.clone().contiguous().cpu() for key, weight in weights.items()}


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Not `_keys_to_ignore_on_save`: a save under FSDP2 ignores it, and merging adapters renames keys."""
    paths = [path for path, module in named_modules(model) if isinstance(module, ModuleWithScales)]
    scales = {f"{path}._extra_state" for path in paths}

    def leave_out(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for key in scales:
            state.pop(prefix + key, None)
        state.update(_decoded(state))

    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **kwargs)
    if given := call.arguments.get("state_dict"):
        call.arguments["state_dict"] = {key: value for key, value in given.items() if key not in scales}
        call.arguments["state_dict"].update(_decoded(given))
    with model.register_state_dict_post_hook(leave_out):
        return save(*call.args, **call.kwargs)
