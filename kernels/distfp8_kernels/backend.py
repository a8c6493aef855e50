"""Chooses between the Triton kernels and their PyTorch references."""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

from distfp8_kernels import reference
from distfp8_kernels.devices import fp8_support
from distfp8_kernels.environment import backend_variable, tuning_variable
from distfp8_kernels.producers import Producer, Source


def backend_for(tensor: Source) -> ModuleType:
    # An exported program must run wherever torch does.
    if torch.compiler.is_exporting():
        return reference
    return _backend(backend_variable(), tensor.device)


def float64_backend(x: torch.Tensor) -> ModuleType:
    """As `backend_for`, for operations whose reference also takes float64 on a CPU."""
    return reference if x.dtype == torch.float64 and x.is_cpu else backend_for(x)


def producer_backend(producer: Producer, *more: torch.dtype) -> ModuleType:
    """What computes a producer, with operands of `more` dtypes. Only the reference has float64."""
    backend = backend_for(producer)
    if backend is reference:
        return reference
    if not (producer.has_float64 or torch.float64 in more):
        return backend
    if producer.device.type != "cpu":
        raise TypeError("On a GPU, norms and activations take float32, bfloat16 or float16, not float64")
    return reference


@functools.cache
def _backend(variable: bytes, device: torch.device) -> ModuleType:
    choice = os.fsdecode(variable)
    if choice not in ("", "triton", "reference"):
        raise ValueError(f"DISTFP8_BACKEND must be 'triton' or 'reference', not {choice!r}")
    if choice == "reference" or (not choice and device.type in ("cpu", "meta")):
        # A job on a GPU may well have some tensors on the CPU.
        if tuning_variable() and (choice or not torch.cuda.is_available()):
            warnings.warn("DISTFP8_TUNING has no effect on the reference back end", stacklevel=1)
        return reference
    emulate = "Set DISTFP8_BACKEND=reference to emulate FP8 in PyTorch, which is slow."
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"distfp8 has no kernels for {device.type} devices. {emulate}")
    if device.type == "cuda" and torch.cuda.is_available():
        supported, reason = fp8_support(device)
        if not supported:
            raise RuntimeError(f"{reason}. {emulate}")
    try:
        gpu = importlib.import_module("distfp8_kernels.gpu")
    except ModuleNotFoundError as error:
        raise RuntimeError(f"The Triton kernels need the {error.name} package. {emulate}") from error
    if device.type == "cpu" and not gpu.INTERPRETED:
        raise RuntimeError("DISTFP8_BACKEND=triton on CPU tensors needs TRITON_INTERPRET=1 from the start")
    return gpu
