"""This process among all ranks. The debugger also runs without a process group, and before there is one."""

import os
from typing import TypeVar

import torch
import torch.distributed as dist

from distfp8.parallel.collectives import gather_objects

T = TypeVar("T")


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def size() -> int:
    return dist.get_world_size() if _has_group() else 1


def rank() -> int:
    return dist.get_rank() if _has_group() else 0


def global_rank() -> int:
    """Also before the process group exists, so that only one process writes the log."""
    return dist.get_rank() if _has_group() else int(os.environ.get("RANK", 0))


def gather(value: T, device: torch.device) -> list[T]:
    return gather_objects(value, None, device) if size() > 1 else [value]
