"""Counts what the product launches, sends and saves, and checks its GEMM calls."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _on_cuda(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


def checked_scaled_mm(scaled_mm):
    """Holds a call on CPU tensors to the rules of cuBLAS: as we read them, and as torch checks them."""

    def checked(a, b, scale_a, scale_b, *, bias=None, out_dtype, use_fast_accum, out=None):
        (rows, depth), cols = a.shape, b.shape[1]
        assert a.dtype in FP8 and b.dtype in FP8 and not a.dtype == b.dtype == torch.float8_e5m2
        assert b.shape[0] == depth and depth % 16 == cols % 16 == 0 and rows and depth and cols
        assert a.stride() == (depth, 1), "A must be row-major"
        assert b.stride() == (1, depth), "B must be column-major"
        assert out is None or (out.shape == (rows, cols) and out.is_contiguous() and out.dtype == out_dtype)
        assert all(scale.dtype == torch.float32 and scale.numel() == 1 for scale in (scale_a, scale_b))
        if bias is not None:
            assert bias.dtype == out_dtype != torch.float32 and bias.shape == (cols,) and bias.is_contiguous()
        assert all(t.data_ptr() % 16 == 0 for t in (a, b, scale_a, scale_b, out, bias) if t is not None)
        with _disable_current_modes(), FakeTensorMode():
            fakes = [_on_cuda(tensor) for tensor in (a, b, scale_a, scale_b)]
            scaled_mm(*fakes, bias=None if bias is None else _on_cuda(bias), out_dtype=out_dtype)
        checked.fast_accum.append(use_fast_accum)
        return scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype, out=out)

    checked.fast_accum = []
    return checked


class Collective(NamedTuple):
    name: str
    dtype: torch.dtype
    # Of the largest tensor in the call.
    numel: int


class Trace(TorchDispatchMode):
    """`work` lists the torch operations that launch something, `collectives` those that communicate."""

    def __init__(self):
        super().__init__()
        self.work, self.collectives = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.split(".")[0]
        if func.namespace == "c10d":
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            largest = max(tensors, key=torch.numel)
            self.collectives.append(Collective(name, largest.dtype, largest.numel()))
        elif not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.work.append(name)
        return func(*args, **(kwargs or {}))

    def gathers(self):
        return [call for call in self.collectives if "gather" in call.name]


@contextlib.contextmanager
def launches():
    """A Trace of the Triton back end. Its kernels are counted and not run, so results are garbage."""
    from triton.runtime.interpreter import InterpretedFunction

    trace = Trace()

    def note(kernel, *args, **kwargs):
        trace.work.append(kernel.fn.__name__)

    with mock.patch.object(InterpretedFunction, "run", note), trace:
        yield trace


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        yield saved
