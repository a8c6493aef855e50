"""A CUDA graph for CPU tensors. A replay runs the same operations on the same memory, and no other Python."""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction


def _frozen(values):
    """Other tensors on the same memory, so that a replay moves no version counter."""

    def alias(t):
        return torch.empty(0, dtype=t.dtype).set_(
            t.untyped_storage(), t.storage_offset(), t.shape, t.stride()
        )

    return tree_map_only(torch.Tensor, alias, values)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _repeat(func, args, kwargs, results):
    for result, new in zip(results, _tensors(func(*args, **kwargs)), strict=False):
        result.copy_(new)


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.before = [], {}

    def _remember(self, values, is_new):
        for storage in (tensor.untyped_storage() for tensor in _tensors(values)):
            self.before.setdefault(storage, None if is_new or storage in self.before else storage.clone())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__.split(".")[0]
        assert name not in ("_local_scalar_dense", "nonzero", "equal"), "a capture cannot wait for the device"
        self._remember((args, kwargs), is_new=False)
        result = func(*args, **kwargs)
        self._remember(result, is_new=True)
        if not (func.is_view or "empty" in name or name == "_unsafe_view" or func.namespace == "profiler"):
            self.nodes.append(functools.partial(_repeat, func, *_frozen((args, kwargs, _tensors(result)))))
        return result

    def _launch(self, run, kernel, *args, **kwargs):
        from distfp8_kernels.gpu.runtime.interpreter import one_launch

        with _disable_current_modes():
            self.nodes.append(one_launch()(functools.partial(run, kernel, *_frozen(args), **kwargs)))

    @contextlib.contextmanager
    def capture(self):
        """As on a GPU, it leaves old memory as it was, and garbage in what it allocates."""
        run, state = InterpretedFunction.run, torch.get_rng_state()
        try:
            with (
                mock.patch.object(InterpretedFunction, "run", lambda *a, **k: self._launch(run, *a, **k)),
                mock.patch("torch.cuda.is_initialized", lambda: True),
                mock.patch("torch.cuda.is_current_stream_capturing", lambda: True),
                self,
            ):
                yield
        finally:
            torch.set_rng_state(state)
            for storage, old in self.before.items():
                storage.fill_(255) if old is None else storage.copy_(old)

    @torch.no_grad()
    def replay(self):
        for node in self.nodes:
            node()
