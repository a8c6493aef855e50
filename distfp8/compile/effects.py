"""Operators that change Python state, and calls that dynamo does not trace.

Importing this module imports the compiler.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from distfp8 import _compat

# The replay of a CUDA graph would leave out what an operator does in Python.
TAGS = (torch.Tag.cudagraph_unsafe,)


def effect(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator that a graph runs exactly once, and in order with the other effects."""
    operator = torch.library.custom_op(f"distfp8::{name}_once", function, mutates_args=(), tags=TAGS)
    operator.register_fake(fake)
    operator.register_effect(_compat.ORDERED_EFFECT)

    def untagged(*args: Any) -> Any:
        # A checkpoint marks all its nodes for recomputation, effects too.
        mode: Any = get_proxy_mode()
        if mode is None:
            return operator(*args)
        if _compat.activation_memory_budget() == 0:
            raise ValueError("distfp8 layers need an activation_memory_budget above 0, or a checkpoint")
        before = next(iter(reversed(mode.tracer.graph.nodes)), None)
        result = operator(*args)
        for node in reversed(mode.tracer.graph.nodes):
            if node is before:
                break
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return result

    torch.library.define(f"distfp8::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"distfp8::{name}", "CompositeImplicitAutograd", untagged)
    return getattr(torch.ops.distfp8, name).default


@torch.compiler.assume_constant_result
def warn_now(text: str) -> bool:
    warnings.warn(text, stacklevel=1)
    return True


@torch.compiler.allow_in_graph
def call_method(tensor: torch.Tensor, method: str, *args: Any) -> Any:
    return getattr(tensor, method)(*args)
