"""Counts what the product launches, sends and saves, and checks its GEMM calls."""

import collections
import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import ScalingType
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import distfp8_kernels
from distfp8_kernels import devices

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_scaled_mm, _scaled_mm_v2 = torch._scaled_mm, torch._scaled_mm_v2
_scaled_grouped_mm = torch._scaled_grouped_mm


def _on_cuda(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")


def _check_operands(a, b, scales, bias, out_dtype, out):
    (rows, depth), cols = a.shape, b.shape[1]
    assert a.dtype in FP8 and b.dtype in FP8 and not a.dtype == b.dtype == torch.float8_e5m2
    assert b.shape[0] == depth and depth % 16 == cols % 16 == 0 and rows and depth and cols
    assert a.stride() == (depth, 1), "A must be row-major"
    assert b.stride() == (1, depth), "B must be column-major"
    assert out is None or (out.shape == (rows, cols) and out.is_contiguous() and out.dtype == out_dtype)
    if bias is not None:
        assert bias.dtype == out_dtype != torch.float32 and bias.shape == (cols,) and bias.is_contiguous()
    assert all(t.data_ptr() % 16 == 0 for t in (a, b, *scales, out, bias) if t is not None)


def _element_scales(scales, scaling, lines, depth):
    """The scale of each element of a [lines, depth] operand, from the address where cuBLAS looks for it."""
    line, k = torch.arange(lines)[:, None], torch.arange(depth)[None, :]
    if scaling == ScalingType.RowWise:
        address = line
    elif scaling == ScalingType.BlockWise1x128:
        address = k // 128 * lines + line
    elif scaling == ScalingType.BlockWise128x128:
        address = line // 128 * (-(-depth // 512) * 4) + k // 128
    else:
        patch = line // 128 * -(-depth // 128) + k // 128
        address = patch * 512 + line % 32 * 16 + line % 128 // 32 * 4 + k // 32 % 4
    return scales.as_strided((scales.numel(),), (1,)).float().double()[address]


def _block_product(a, b, scales, scalings, bias, out_dtype, out):
    """What cuBLAS computes. To a Trace it is the one operation that it is on a GPU."""
    with _disable_current_modes():
        left, right = (
            data.double() * _element_scales(*scaling, *data.shape)
            for data, *scaling in zip((a, b.t()), scales, scalings, strict=True)
        )
        product, one = left @ right.t() + (0 if bias is None else bias), torch.ones(1)
    with torch.autocast("cpu", enabled=False):
        result = _scaled_mm(a, b, one, one, out_dtype=out_dtype, out=out)
    with _disable_current_modes():
        return result.copy_(product)


def _scaling_of(scale_a, scale_b, rows, cols, b_dtype, out_dtype):
    capability, cuda = devices.platform(scale_a.device)
    assert scale_a.dtype == scale_b.dtype and scale_a.is_contiguous() and scale_b.is_contiguous()
    if scale_a.dtype == torch.float8_e8m0fnu:
        assert capability >= (10, 0) and cuda >= (12, 8)
        return ScalingType.BlockWise1x32
    assert scale_a.dtype == torch.float32
    if scale_a.numel() == scale_b.numel() == 1:
        return ScalingType.TensorWise
    assert capability and (scale_a.shape, scale_b.shape) == ((rows, 1), (1, cols))
    assert scale_a.stride(0) == scale_b.stride(1) == 1
    if not (capability == (9, 0) and cuda >= (12, 9)):
        assert b_dtype == torch.float8_e4m3fn and out_dtype == torch.bfloat16, "CUTLASS has no such kernel"
    return ScalingType.RowWise


def checked_scaled_mm(scaled_mm):
    """Holds a call on CPU tensors to the rules of cuBLAS: as we read them, and as torch checks them."""

    def checked(a, b, scale_a, scale_b, *, bias=None, out_dtype, use_fast_accum, out=None):
        _check_operands(a, b, (scale_a, scale_b), bias, out_dtype, out)
        scaling = _scaling_of(scale_a, scale_b, len(a), b.shape[1], b.dtype, out_dtype)
        with _disable_current_modes(), FakeTensorMode():
            fakes = [_on_cuda(tensor) for tensor in (a, b, scale_a, scale_b)]
            scaled_mm(*fakes, bias=None if bias is None else _on_cuda(bias), out_dtype=out_dtype)
        checked.fast_accum.append(use_fast_accum)
        if scaling == ScalingType.TensorWise:
            return scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype, out=out)
        assert scaling == ScalingType.RowWise or not use_fast_accum
        return _block_product(a, b, (scale_a, scale_b), (scaling, scaling), bias, out_dtype, out)

    checked.fast_accum = []
    return checked


def _checked_scaled_mm_v2(
    a, b, scales_a, kinds_a, swizzle_a, scales_b, kinds_b, swizzle_b, bias, dtype, out=None
):
    """The same for blocks of 128."""
    scales, scalings = (*scales_a, *scales_b), [ScalingType(kind) for kind in (*kinds_a, *kinds_b)]
    _check_operands(a, b, scales, bias, dtype, out)
    capability, cuda = devices.platform(a.device)
    assert capability == (9, 0) and cuda >= (12, 9) and len(a) % 8 == 0
    assert a.dtype == b.dtype == torch.float8_e4m3fn, "torch calls this an invalid scaling configuration"
    # On a GPU, torch counts the blocks that are cut short. Its check of fake tensors leaves them out.
    depth = -(-a.shape[1] // 128) * 128
    rows, cols = (
        -(-lines // 128) * 128 if scaling == ScalingType.BlockWise128x128 else lines
        for lines, scaling in zip((len(a), b.shape[1]), scalings, strict=True)
    )
    with _disable_current_modes(), FakeTensorMode():
        left, right = (torch.empty(lines, depth, dtype=a.dtype, device="cuda:0") for lines in (rows, cols))
        scale_a, scale_b = map(_on_cuda, scales)
        _scaled_mm_v2(
            left, right.t(), [scale_a], kinds_a, swizzle_a, [scale_b], kinds_b, swizzle_b, None, dtype
        )
    return _block_product(a, b, scales, scalings, bias, dtype, out)


def _checked_scaled_grouped_mm(a, b, a_scales, b_scales, *, offs, **options):
    """There is no CPU kernel. Fake tensors hold the call to torch's rules."""
    assert devices.platform(a.device).capability == (9, 0) and offs[-1] == len(a)
    assert b.shape[1] % 16 == b.shape[2] % 16 == a.data_ptr() % 16 == b.data_ptr() % 16 == 0
    with _disable_current_modes():
        with FakeTensorMode():
            _scaled_grouped_mm(*map(_on_cuda, (a, b, a_scales, b_scales)), offs=_on_cuda(offs), **options)
        rows = (a.double() * a_scales[:, None]).tensor_split(offs[:-1].tolist())
        products = [
            part @ weight.double() * line for part, weight, line in zip(rows, b, b_scales, strict=True)
        ]
        return torch.cat(products).to(options["out_dtype"])


@contextlib.contextmanager
def gemms_of(capability, cuda=(13, 0)):
    """Under the interpreter, GEMMs take the routes that they would on this GPU and CUDA version."""
    with (
        mock.patch.object(devices, "platform", lambda device: devices.Platform(capability, cuda)),
        mock.patch.object(torch, "_scaled_mm_v2", _checked_scaled_mm_v2),
        mock.patch.object(torch, "_scaled_grouped_mm", _checked_scaled_grouped_mm),
    ):
        yield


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
        elif not (func.is_view or "empty" in name or name in ("_unsafe_view", "resize_")):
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
def kernel_calls():
    """How often casts and FP8 GEMMs run, on any back end."""
    calls = collections.Counter()

    def counting(name, function):
        return lambda *args, **kwargs: calls.update([name]) or function(*args, **kwargs)

    names = ("cast", "cast_blocks", "cast_groups", "gemm", "update_scales")
    with mock.patch.multiple(
        distfp8_kernels, **{name: counting(name, getattr(distfp8_kernels, name)) for name in names}
    ):
        yield calls


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        yield saved
