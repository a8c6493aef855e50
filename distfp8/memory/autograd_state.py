"""Tells training from evaluation and recomputation. All private autograd calls are in this file.

A checkpointed region is known by the object that torch keeps for it: the autograd context of a
reentrant checkpoint, or the frame of a non-reentrant one. It is the same object in the first forward
and in the recomputation, however many forwards are in flight, and it dies with the graph.
"""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

_hooks = torch._C._autograd


class Phase(NamedTuple):
    training: bool
    # The checkpointed regions whose first forward this is.
    recording: tuple[Any, ...] = ()
    # The region that is being recomputed, and a value that differs between two of its recomputations.
    replaying: Any = None
    replay_id: object = None


_TRAINING, _EVALUATION = Phase(True), Phase(False)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _pack_hooks() -> list[Callable[..., Any]]:
    """The active saved-tensor hooks, innermost first. torch shows only the top of the stack."""
    pairs = []
    while (pair := _hooks._top_saved_tensors_default_hooks(True)) is not None:
        pairs.append(pair)
        _hooks._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        _hooks._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in pairs]


def _captured_by_checkpoint(hook: Callable[..., Any]) -> dict[str, Any]:
    hook = inspect.unwrap(hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return {}
    cells = (cell.cell_contents for cell in hook.__closure__ or ())
    return dict(zip(hook.__code__.co_freevars, cells, strict=True))


def _enclosing_functions() -> list[Any]:
    """The contexts of the autograd functions whose `forward` we are in."""
    contexts = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            # A compiled graph is an autograd function too, but is never recomputed as one.
            if (
                isinstance(context, BackwardCFunction)
                and type(context).__name__ != "CompiledFunctionBackward"
            ):
                contexts.append(context)
        frame = frame.f_back
    return contexts


def current_phase(grad_enabled: bool) -> Phase:
    """A compiled graph runs with gradients off, so the caller says whether its code had them on."""
    training, task = grad_enabled, torch._C._current_graph_task_id()
    # Forward-mode AD is off inside an autograd function, and on under `no_grad`.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    hooked = _hooks._top_saved_tensors_default_hooks(True) is not None
    if not (in_function or hooked or task != -1):
        return _TRAINING if training else _EVALUATION

    recording = _enclosing_functions() if in_function else []
    # A reentrant checkpoint that is called in evaluation has no edges to go back along.
    training = training or any(context.next_functions for context in recording)
    for hook in _pack_hooks() if hooked else ():
        captured = _captured_by_checkpoint(hook)
        if "target_frame_ref" in captured:
            return Phase(training, tuple(recording), captured["target_frame_ref"](), captured["gid"])
        if "frame" in captured:
            recording.append(captured["frame"])
    node = torch._C._current_autograd_node() if task != -1 else None
    return Phase(training, tuple(recording), node, task)
