"""Tells when any optimizer has stepped.

Optimizers may write through `.data`, or from master weights that we never see. Neither shows in a
weight's version, so every step counts as a change of every weight.
"""

import functools
import weakref
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfp8 import _compat
from distfp8.capture import is_capturing
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.scaling.weak_set import SharedWeakSet


class Listener(Protocol):
    def stepped(self, optimizer: Optimizer, parameters: set[int]) -> None:
        """`parameters` has the `id` of each that the optimizer holds."""


_listeners: SharedWeakSet[Listener] = SharedWeakSet()
_count = _sharded_count = 0
# Optimizers whose step is in a CUDA graph. Nothing tells when that is replayed.
captured: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def _stepped(optimizer: Optimizer, *_: object) -> None:
    global _count, _sharded_count
    _count += 1
    if is_capturing():
        captured.add(optimizer)
    # Ours shows in the versions, and has cast the shards already.
    if not getattr(optimizer, "writes_fp8_weights", False):
        _sharded_count += any(is_dtensor(p) for group in optimizer.param_groups for p in group["params"])
    if listeners := _listeners.members():
        parameters = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for listener in listeners:
            listener.stepped(optimizer, parameters)


@functools.cache
def watch() -> None:
    register_optimizer_step_post_hook(_compat.disable_dynamo(_stepped))


def count() -> int:
    """The steps since this module was first asked."""
    watch()
    return _count


def sharded_count() -> int:
    """Of those, the steps over DTensors, which all ranks take together."""
    watch()
    return _sharded_count


def tell(listener: Listener) -> None:
    """Of every later step, for as long as it lives."""
    watch()
    _listeners.add(listener)
