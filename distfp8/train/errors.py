"""Failures that are the user's to fix get one line and an exit status, and no traceback."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from distfp8.config_files import ConfigError
from distfp8.train.console import complain

T = TypeVar("T")
# The exit status of a rank that is not the cause: another one is dead or silent.
LOST_CONTACT = 3
# gloo raises plain RuntimeErrors, which begin with the place in its source.
_GLOO_TRANSPORT = re.compile(r"\[[^]]*gloo/transport/[^]]*\] *")
# What it says, with no such prefix, to other collectives that are in flight when one times out.
_GLOO_CLOSED = "Application timeout caused pair closure"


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


@contextlib.contextmanager
def naming_lost_contact(timeout: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if not (isinstance(error, dist.DistError) or _GLOO_TRANSPORT.search(cause) or _GLOO_CLOSED in cause):
            raise
        if isinstance(error, dist.DistBackendError):
            # NCCL says what went wrong in its last lines.
            cause = " ".join(str(error).split())
        cause = _GLOO_TRANSPORT.sub("", cause).partition(". This is typically")[0]
        if cause.startswith(("Timed out", _GLOO_CLOSED)):
            cause = f"no answer for parallel.timeout={timeout:g} seconds"
        rank = os.environ.get("RANK", 0)
        raise RunFailed(f"rank {rank} lost contact with the others: {cause}", LOST_CONTACT) from None


def exit_status(action: Callable[[], object]) -> int:
    try:
        action()
    except (ConfigError, RunFailed) as error:
        complain(str(error))
        return error.status if isinstance(error, RunFailed) else 2
    return 0
