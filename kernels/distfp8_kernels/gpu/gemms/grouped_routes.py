"""The grouped GEMMs: torch's where it fits, a loop of dense ones where that is faster, and otherwise ours."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from distfp8_kernels import devices
from distfp8_kernels._compat import foreach_zero_, scaled_grouped_mm
from distfp8_kernels.formats import PER_ROW
from distfp8_kernels.gpu.gemms import cublas
from distfp8_kernels.gpu.gemms.grouped_matmul import grouped_matmul, plain_matmul
from distfp8_kernels.gpu.gemms.matmul import job
from distfp8_kernels.gpu.gemms.routes import gemm
from distfp8_kernels.gpu.runtime.tuning import tunings
from distfp8_kernels.groups import Groups
from distfp8_kernels.matrix import QuantizedMatrix

Out = Tensor | Sequence[Tensor]


def _result(a: Tensor, b: Tensor, groups: Groups, kind: str, dtype: torch.dtype) -> Tensor:
    rows, cols = a.shape[0], b.shape[0]
    if kind == "fprop":
        cols //= len(groups)
    return a.new_empty(rows * len(groups) if kind == "wgrad" else rows, cols, dtype=dtype)


def _fill(multiply: Callable[[Out, bool], None], groups: Groups, out: Out, accumulate: bool) -> Out:
    """Calls `multiply(out, accumulate)`, and spares it what a kernel cannot take."""
    parts = [out] if isinstance(out, Tensor) else out
    if not (groups.rows and parts[0].numel()):
        if not accumulate:
            foreach_zero_(list(parts))
    elif len(set(map(Tensor.stride, parts))) == 1:
        multiply(out, accumulate)
    else:
        stacked = torch.cat(list(parts))
        multiply(stacked, accumulate)
        for part, values in zip(parts, stacked.chunk(len(parts)), strict=True):
            part.copy_(values)
    return out


def _torch_takes(a: Tensor, b: Tensor, groups: Groups, kind: str) -> bool:
    """Its kernels leave nobody's rows unwritten, and are not to be trusted with an empty group's wgrad."""
    if groups.counts is None or len(groups) >= 1024 or not (a.numel() and b.numel()):
        return False
    if kind == "wgrad" and min(groups.counts) == 0:
        return False
    # Every line of the operands and of the result starts 16-byte aligned, in each group.
    unit, cols = 16 // a.itemsize, b.shape[0] // (len(groups) if kind == "fprop" else 1)
    sizes = a.shape[0 if kind == "wgrad" else 1], cols, a.storage_offset(), b.storage_offset()
    return not any(size % unit for size in sizes)


def _experts(weight: Tensor, count: int, kind: str) -> Tensor:
    """A view as torch takes it: [E, depth, columns of the result]."""
    if kind == "fprop":
        return weight.unflatten(0, (count, -1)).transpose(1, 2)
    return weight.unflatten(1, (count, -1)).permute(1, 2, 0)


def _scaled_by_torch(
    a: QuantizedMatrix, b: QuantizedMatrix, groups: Groups, kind: str, fast_accum: bool
) -> Tensor | None:
    fits = (
        kind != "wgrad"
        and a.block == b.block == PER_ROW
        and a.dtype == b.dtype == torch.float8_e4m3fn
        and a.scale_inv.dtype == b.scale_inv.dtype == torch.float32
        and devices.platform(a.device).capability == (9, 0)
        and a.data.is_contiguous()
        and b.data.is_contiguous()
        and (kind == "dgrad" or a.shape[1] == b.shape[1])
        and _torch_takes(a.data, b.data, groups, kind)
    )
    if not fits:
        return None
    scales = b.scale_inv.reshape(len(groups), -1) if kind == "fprop" else b.scale_inv.t()
    weights = _experts(b.data, len(groups), kind)
    return scaled_grouped_mm(
        a.data, weights, a.scale_inv[:, 0].contiguous(), scales.contiguous(), groups.ends, fast_accum
    )


def _loop(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    groups: Groups,
    kind: str,
    bias: Tensor | None,
    fast_accum: bool,
    out: Out,
    accumulate: bool,
) -> None:
    if isinstance(out, Tensor):
        out = out.chunk(len(groups)) if kind == "wgrad" else out.split(list(groups.read_counts()))
    for i, (left, right, part) in enumerate(zip(a.split(), b.split(), out, strict=True)):
        gemm(left, right, part.dtype, None if bias is None else bias[i], fast_accum, part, accumulate)


def grouped_gemm(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    groups: Groups,
    kind: str,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast_accum: bool,
    out: Out | None,
    accumulate: bool,
) -> Out:
    multiply = partial(grouped_matmul, a, b, groups, kind, bias)
    if groups.counts is not None:
        limits, count = tunings(a.device), len(groups)
        weights = a.shape[0] * b.shape[0] if kind == "wgrad" else b.data.numel() // count
        # The FLOP of an average group.
        work = 2 * groups.rows * weights // count
        plain = bias is None and out is None and dtype == torch.bfloat16
        if plain and work > limits["grouped gemm beats torch up to"]:
            product = _scaled_by_torch(a, b, groups, kind, fast_accum)
            if product is not None:
                return product
        if work > limits[f"grouped {job(a, b)} {kind} beats a loop up to"] and cublas.route(a, b, dtype):
            multiply = partial(_loop, a, b, groups, kind, bias, fast_accum)
    return _fill(
        multiply, groups, _result(a.data, b.data, groups, kind, dtype) if out is None else out, accumulate
    )


def grouped_mm(
    a: Tensor,
    b: Tensor,
    groups: Groups,
    kind: str,
    dtype: torch.dtype,
    bias: Tensor | None,
    out: Out | None,
    accumulate: bool,
) -> Out:
    # Elsewhere, and for other types, torch's is a loop that waits for the device.
    fits = (
        bias is None
        and out is None
        and a.dtype == b.dtype == dtype == torch.bfloat16
        and devices.platform(a.device).capability in ((9, 0), (10, 0))
        and (a.stride() == (1, a.shape[0]) if kind == "wgrad" else a.stride() == (a.shape[1], 1))
        and (b.stride() == (b.shape[1], 1) if kind == "fprop" else b.stride() == (1, b.shape[0]))
        and _torch_takes(a, b, groups, kind)
    )
    if fits:
        right = b.t() if kind == "wgrad" else _experts(b, len(groups), kind)
        return torch.nn.functional.grouped_mm(a.detach(), right.detach(), offs=groups.ends).flatten(0, -2)
    out = _result(a, b, groups, kind, dtype) if out is None else out
    return _fill(partial(plain_matmul, a, b, groups, kind, bias), groups, out, accumulate)
