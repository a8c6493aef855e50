"""Tells training from evaluation and recomputation.

A checkpointed region is known by the object that torch keeps for it: the autograd context of a
reentrant checkpoint, or the frame of a non-reentrant one. It is the same object in the first forward
and in the recomputation, however many forwards are in flight, and it dies with the graph.
"""

from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from distfp8 import _compat


class Phase(NamedTuple):
    training: bool
    # The checkpointed regions whose first forward this is.
    recording: tuple[Any, ...] = ()
    # The region that is being recomputed, and a value that differs between two of its recomputations.
    replaying: Any = None
    replay_id: object = None


_TRAINING, _EVALUATION = Phase(True), Phase(False)


def in_backward() -> bool:
    return _compat.backward_id() != -1


def _enclosing_functions() -> list[Any]:
    """The contexts of the autograd functions whose `forward` we are in."""
    contexts = []
    for frame in _compat.running_frames("forward"):
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            # A compiled graph is an autograd function too, but is never recomputed as one.
            if isinstance(context, BackwardCFunction) and type(context).__name__ != _compat.COMPILED_CONTEXT:
                contexts.append(context)
    return contexts


def current_phase(grad_enabled: bool) -> Phase:
    """A compiled graph runs with gradients off, so the caller says whether its code had them on."""
    training, task = grad_enabled, _compat.backward_id()
    # Forward-mode AD is off inside an autograd function, and on under `no_grad`.
    in_function = not _compat.is_forward_ad_enabled() and not torch.is_inference_mode_enabled()
    hooked = _compat.innermost_saved_tensors_hooks() is not None
    if not (in_function or hooked or task != -1):
        return _TRAINING if training else _EVALUATION

    recording = _enclosing_functions() if in_function else []
    # A reentrant checkpoint that is called in evaluation has no edges to go back along.
    training = training or any(context.next_functions for context in recording)
    for region, replay_id in _compat.open_checkpoints() if hooked else ():
        if replay_id is not None:
            return Phase(training, tuple(recording), region, replay_id)
        recording.append(region)
    node = _compat.running_node() if task != -1 else None
    return Phase(training, tuple(recording), node, task)
