"""Moves marked activations to the host between forward and backward."""

import threading

from torch import Tensor


class _ThreadState(threading.local):
    # While offloading: the marked tensors that autograd has not saved yet.
    marked: list[Tensor] | None = None


_state = _ThreadState()


def is_cpu_offload_enabled() -> bool:
    return _state.marked is not None


def mark_activation_offload(*tensors: Tensor | None) -> None:
    """Lets `tensors` be offloaded when they are saved for backward."""
    if _state.marked is not None:
        _state.marked += [tensor for tensor in tensors if tensor is not None]
