"""Failures that are the user's to fix get one line and an exit status, and no traceback."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from distfp8.config_files import ConfigError

T = TypeVar("T")


class RunFailed(RuntimeError):
    """A run that started and cannot go on. The message is one line."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def on_rank_0(action: Callable[[], T]) -> T:
    """Collective. Every rank returns what `action` returned on rank 0, or raises the same error."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except (ConfigError, RunFailed) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def exit_status(action: Callable[[], object]) -> int:
    try:
        action()
    except (ConfigError, RunFailed) as error:
        # One write, so that the lines of several ranks do not interleave.
        sys.stderr.write(f"distfp8 train: {error}\n")
        return error.status if isinstance(error, RunFailed) else 2
    return 0
