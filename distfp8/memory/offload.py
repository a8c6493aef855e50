"""Moves marked activations to the host between forward and backward."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.function import BackwardCFunction

from distfp8._compat import base_of_view, never_compile_alone
from distfp8.capture import refuse_capture
from distfp8.memory import autograd_state

# How many copies backward fetches beyond the one that it needs: about what one fused MLP saves.
_AHEAD = 4
# Kernels are chosen by the alignment of their operands, and another kernel may sum in another order.
_ALIGNMENT = 256


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _transfer(target: Tensor, source: Tensor, on_device: Tensor) -> torch.cuda.Event | None:
    """Copies after all work that is queued now. `on_device` is one of the two, and may be dropped at once."""
    if not on_device.is_cuda:
        target.copy_(source)
        return None
    stream = _side_stream(on_device.device)
    stream.wait_stream(torch.cuda.current_stream(on_device.device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    on_device.record_stream(stream)
    return stream.record_event()


class _HostCopy:
    """The bytes of a storage from `start` to `end`. Every saved tensor that is made of them shares it."""

    def __init__(self, storage: UntypedStorage, start: int, end: int) -> None:
        self.device, self.start = storage.device, start - start % _ALIGNMENT
        source = torch.empty(0, dtype=torch.uint8, device=self.device)
        source.set_(storage, self.start, (end - self.start,), (1,))  # type: ignore[call-overload]
        self.host = torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=source.is_cuda)
        _transfer(self.host, source, source)
        self.fetched: tuple[Tensor, torch.cuda.Event | None] | None = None
        self.users = self.uses = 0
        self.earlier = tuple(_state.newest)
        _state.newest.appendleft(weakref.ref(self))

    def fetch(self) -> tuple[Tensor, torch.cuda.Event | None]:
        if self.fetched is None:
            # One side stream carries both directions, so this waits for the copy to the host.
            target = torch.empty(len(self.host), dtype=torch.uint8, device=self.device)
            self.fetched = target, _transfer(target, self.host, target)
        return self.fetched

    def take(self) -> UntypedStorage:
        data, arrival = self.fetch()
        for reference in self.earlier:
            earlier = reference()
            if earlier is not None and not earlier.uses:
                earlier.fetch()
        if arrival is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(arrival)
            data.record_stream(stream)
        self.uses += 1
        if self.uses % self.users == 0:
            self.fetched = None  # A retained graph keeps only the host's copy.
        return data.untyped_storage()


class _Saved:
    """A saved tensor. Under hooks, autograd leaves it to them to notice a change in place."""

    def __init__(self, tensor: Tensor, copy: _HostCopy | None) -> None:
        self.tensor, self.version, self.copy = tensor.detach(), tensor._version, copy
        self.shape = tensor.shape
        if copy is not None:
            copy.users += 1
            self.view = tensor.storage_offset() - copy.start // tensor.itemsize, tensor.shape, tensor.stride()
            # Lets the memory go, and still shares the version counter with `tensor`.
            self.tensor.data = tensor.new_empty(0)

    @never_compile_alone
    def unpack(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                f"a {self.tensor.dtype} tensor of shape {tuple(self.shape)} that backward needs has been "
                f"modified by an inplace operation: it is at version {self.tensor._version}, and was saved "
                f"at version {self.version}"
            )
        if self.copy is None:
            return self.tensor
        return self.tensor.new_empty(0).set_(self.copy.take(), *self.view)  # type: ignore[call-overload]


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(base_of_view(tensor), nn.Parameter)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its bytes, shape and strides say all about it."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


class _Offloader:
    def __init__(self) -> None:
        # Memory is freed only if all who save it let go, so a mark covers every view of a storage.
        self.marked: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()
        self.said: set[str] = set()

    def say(self, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            warnings.warn(text, stacklevel=1)

    def mark(self, tensor: Tensor) -> None:
        if _is_parameter(tensor):
            return
        if _is_plain(tensor):
            self.marked.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
        else:
            self.say("a marked tensor is not offloaded: only plain, dense CUDA and CPU tensors are")

    @never_compile_alone
    def pack(self, tensor: Tensor) -> _Saved:
        # A lone scale is not worth a transfer, and what a recomputation saves is needed at once.
        moves = _is_plain(tensor) and tensor.numel() > 1 and not autograd_state.in_backward()
        copies = self.marked.get(tensor.untyped_storage()) if moves and not _is_parameter(tensor) else None
        if copies is None:
            return _Saved(tensor, None)
        extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        start = int(tensor.storage_offset()) * tensor.itemsize
        end = start + extent * tensor.itemsize
        key = start, end, tensor._version
        copy = copies.get(key)
        if copy is None:
            copy = copies[key] = _HostCopy(tensor.untyped_storage(), start, end)
        return _Saved(tensor, copy)


class _ThreadState(threading.local):
    offloader: _Offloader | None = None

    def __init__(self) -> None:
        # For each open block: the offloader around it, and its own hooks.
        self.open: list[tuple[_Offloader | None, Any]] = []
        # Across blocks, so that a model may have one around each of its layers.
        self.newest: deque[weakref.ref[_HostCopy]] = deque(maxlen=_AHEAD)


_state = _ThreadState()


def _is_checkpointed() -> bool:
    """A checkpoint keeps nothing, and hooks inside it would take tensors away from it."""
    phase = autograd_state.current_phase(True)
    by_hooks = any(not isinstance(region, BackwardCFunction) for region in phase.recording)
    return by_hooks or phase.replaying is not None


class _Offloading(contextlib.ContextDecorator):
    @never_compile_alone
    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError("offload_activations cannot be entered inside a compiled graph")
        refuse_capture("activation offload", "Recompute the activations instead.")
        outer, hooks = _state.offloader, None
        if not _is_checkpointed():
            offloader = outer or _Offloader()
            hooks = torch.autograd.graph.saved_tensors_hooks(offloader.pack, _Saved.unpack)
            hooks.__enter__()
            _state.offloader = offloader
        _state.open.append((outer, hooks))

    @never_compile_alone
    def __exit__(self, *error: Any) -> None:
        _state.offloader, hooks = _state.open.pop()
        if hooks is not None:
            hooks.__exit__(*error)


def offload_activations() -> _Offloading:
    """Keeps the marked tensors that the code inside saves for backward in host memory.

    Wrap the forward pass, or some of its layers. Backward brings them back by itself.
    """
    return _Offloading()


def is_cpu_offload_enabled() -> bool:
    """Whether this code runs eagerly inside `offload_activations`."""
    return not torch.compiler.is_dynamo_compiling() and _state.offloader is not None


def mark_activation_offload(*tensors: Tensor | None) -> None:
    """Lets `tensors`, and views of their memory, be offloaded when they are saved for backward."""
    if torch.compiler.is_dynamo_compiling() or _state.offloader is None:
        return
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            _state.offloader.mark(tensor)
        elif tensor is not None:
            raise TypeError(f"mark_activation_offload takes tensors or None, not {type(tensor).__name__}")


def note_compiled_layer() -> None:
    if _state.offloader is not None:
        _state.offloader.say(
            "compiled layers offload nothing: run the layers inside offload_activations eagerly"
        )
