"""What eager code must know of torch.compile, without the second that importing it takes."""

import warnings
from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "_distfp8_payload"


def is_traced() -> bool:
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()


def warn(text: str) -> None:
    """Also while a graph is traced, which a plain warning would break."""
    if torch.compiler.is_dynamo_compiling():
        from distfp8.compile.effects import warn_now

        warn_now(text)
    else:
        warnings.warn(text, stacklevel=2)


def call_whole(tensor: Tensor, method: str, *args: Any) -> Any:
    """Calls a method of a tensor subclass. Dynamo records the call, and does not look inside."""
    if torch.compiler.is_dynamo_compiling():
        from distfp8.compile.effects import call_method

        return call_method(tensor, method, *args)
    return getattr(tensor, method)(*args)


def handle_to(
    payload: object, device: torch.device | str = "cpu", dtype: torch.dtype = torch.uint8
) -> Tensor:
    """A tensor that carries a Python object through a graph, and keeps it alive as long as itself.

    On the CPU it stays out of CUDA graphs, which would copy its byte and lose the object. Inductor overlooks
    `cudagraph_unsafe` on an operator with effects, and goes by the device of its tensors.
    """
    handle = torch.empty(1, dtype=dtype, device=device)
    setattr(handle.untyped_storage(), _ATTRIBUTE, payload)
    return handle


def object_of(handle: Tensor) -> Any:
    """What `handle_to` was given, or None for any other tensor."""
    return getattr(handle.untyped_storage(), _ATTRIBUTE, None)
