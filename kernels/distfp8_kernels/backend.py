"""Chooses between the Triton kernels and their PyTorch references."""

import functools
import importlib
import os
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from distfp8_kernels import reference
from distfp8_kernels.producers import Producer, Source


class Platform(NamedTuple):
    """What decides which GEMMs a device offers. A CPU has neither version."""

    capability: tuple[int, ...] = ()
    cuda: tuple[int, ...] = ()


@functools.cache
def platform(device: torch.device) -> Platform:
    if device.type != "cuda" or torch.version.cuda is None or not torch.cuda.is_available():
        return Platform()
    return Platform(torch.cuda.get_device_capability(device), tuple(map(int, torch.version.cuda.split("."))))


def fp8_support(device: torch.device | None = None) -> tuple[bool, str]:
    """Whether a GPU has FP8 tensor cores for our formats, and if not, why."""
    if not torch.cuda.is_available():
        return False, "there is no CUDA device; on a CPU, FP8 is emulated exactly"
    if device is not None and torch.device(device).type != "cuda":
        return False, f"{device} is not a CUDA device; on a CPU, FP8 is emulated exactly"
    if torch.version.hip is not None:
        return False, "AMD GPUs are not supported"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        name = torch.cuda.get_device_name(device)
        return False, f"{name} (sm_{major}{minor}) has no FP8 tensor cores, which start at sm_89"
    return True, ""


def block_scaling_support(device: torch.device | None = None) -> tuple[bool, str]:
    """As `fp8_support`, for 1x128 and 128x128 blocks. Where cuBLAS has no such GEMM, ours runs."""
    return fp8_support(device)


def mxfp8_support(device: torch.device | None = None) -> tuple[bool, str]:
    """Whether a GPU's tensor cores apply MXFP8 scales, and if not, why. Elsewhere they are emulated."""
    if device is None:
        device = torch.device(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
    capability, cuda = platform(torch.device(device))
    if not capability:
        return False, "MXFP8 tensor cores need an NVIDIA Blackwell GPU"
    if not (10, 0) <= capability < (12, 0):
        return False, "MXFP8 GEMMs need sm_100 to sm_11x (Blackwell), not sm_{}{}".format(*capability)
    if cuda < (12, 8):
        return False, "MXFP8 GEMMs need a torch built for CUDA 12.8 or later"
    return True, ""


# `os.environ.get` raises and catches an exception for a variable that is not set, which takes microseconds.
_variables, _CHOICE = os.environ._data, os.environ.encodekey("DISTFP8_BACKEND")  # type: ignore[attr-defined]
_TUNING = os.environ.encodekey("DISTFP8_TUNING")


def tuning_variable() -> bytes | None:
    return _variables.get(_TUNING)


def backend_for(tensor: Source) -> ModuleType:
    # An exported program must run wherever torch does.
    if torch.compiler.is_exporting():
        return reference
    return _backend(_variables.get(_CHOICE, ""), tensor.device)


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
def _backend(variable: str | bytes, device: torch.device) -> ModuleType:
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
