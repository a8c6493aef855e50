"""What a device offers."""

import functools
from typing import NamedTuple

import torch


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
