"""The functions that `device_map` and transformers' tensor parallelism put in place of a layer's `forward`.

Each holds the method that it found, so a layer's new class alone would never be asked.
"""

import functools
import inspect
from typing import Any

from torch import nn

from distfp8 import _compat
from distfp8.nn.converted import OWN_FORWARD
from distfp8.parallel.distributed_tensors import is_dtensor

# By exact name: their subclasses split the weight in other ways.
_SPLITTING_STYLES = ("ColwiseParallel", "RowwiseParallel")


def _is_plain_forward(function: Any, module: nn.Module) -> bool:
    return inspect.ismethod(function) and function == type(module).forward.__get__(module)


def _has_device_hook(module: nn.Module) -> bool:
    forward = vars(module)["forward"]
    return isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks"


def _style_variables(module: nn.Module) -> dict[str, Any] | None:
    """What a style's `install_forward` was given. transformers keeps it nowhere else."""
    forward = vars(module)["forward"]
    if not (inspect.isfunction(forward) and forward.__module__.startswith("transformers.")):
        return None
    variables = dict(inspect.getclosurevars(forward).nonlocals)
    return variables if {"self", "mesh", "original_forward"} <= variables.keys() else None


def obstacle(module: nn.Module) -> str | None:
    """Why `redirect` could not make the module run its class's `forward`."""
    if "forward" not in vars(module):
        return None
    if _has_device_hook(module):
        return None if _is_plain_forward(module._old_forward, module) else OWN_FORWARD
    variables = _style_variables(module)
    if variables is None or not _is_plain_forward(variables["original_forward"], module):
        return OWN_FORWARD
    is_whole = not any(map(is_dtensor, module.parameters())) or _compat.is_split_only_by_fsdp(module)
    if is_whole or _splits(variables["self"]):
        return None
    return f"transformers splits them with {type(variables['self']).__name__}"


def _splits(style: object) -> bool:
    return type(style).__name__ in _SPLITTING_STYLES


def redirect(module: nn.Module) -> None:
    """For a module that has just got its new class."""
    if _has_device_hook(module):
        module._old_forward = type(module).forward.__get__(module)
        return
    variables = _style_variables(module)
    assert variables is not None
    style, mesh = variables["self"], variables["mesh"]
    if _splits(style):
        from distfp8.huggingface.tensor_parallel import split_forward

        module.forward = functools.partial(split_forward, module, style, mesh)
    else:
        del module.forward
        style.install_forward(module, mesh, **{key: variables[key] for key in variables.keys() & {"config"}})
