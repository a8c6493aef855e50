"""Tells when any optimizer has stepped.

Optimizers may write through `.data`, or from master weights that we never see. Neither shows in a
weight's version, so every step counts as a change of every weight.
"""

import functools
import warnings
import weakref
from typing import Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfp8.capture import is_capturing
from distfp8.parallel.distributed_tensors import is_dtensor


class Cache(Protocol):
    def clear(self) -> None: ...


_STEPS_BEFORE_REMINDER = 3
_filled: "weakref.WeakSet[Cache]" = weakref.WeakSet()
_count = _sharded_count = 0
# Optimizers whose step is in a CUDA graph. Nothing tells when that is replayed.
captured: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def _stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
    global _count, _sharded_count
    _count += 1
    if is_capturing():
        captured.add(optimizer)
    _sharded_count += any(is_dtensor(p) for group in optimizer.param_groups for p in group["params"])
    while _filled:
        _filled.pop().clear()


@functools.cache
def watch() -> None:
    register_optimizer_step_post_hook(torch._disable_dynamo(_stepped))


def count() -> int:
    """The steps since this module was first asked."""
    watch()
    return _count


def sharded_count() -> int:
    """Of those, the steps over DTensors, which all ranks take together."""
    watch()
    return _sharded_count


class Reminder:
    """Warns once forward passes have used the same delayed scales across several steps."""

    def __init__(self, remedy: str) -> None:
        self._remedy, self._counts = remedy, set[int]()

    def note_use(self) -> None:
        if _count not in self._counts and len(self._counts) <= _STEPS_BEFORE_REMINDER:
            self._counts.add(count())
            if len(self._counts) > _STEPS_BEFORE_REMINDER:
                problem = f"delayed scales have not moved for {_STEPS_BEFORE_REMINDER} optimizer steps"
                warnings.warn(f"{problem}: {self._remedy}", stacklevel=1)


def clear_after_next(cache: Cache) -> None:
    watch()
    _filled.add(cache)
