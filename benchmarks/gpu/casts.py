"""The kernels' bandwidth, beside a device copy of the same tensor, and the GEMMs' speed, beside bf16."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import distfp8_kernels as kernels
from distfp8_kernels import cross_entropy, dropout, partial_exchange, rotary, statistics_buffer
from harness.timing import Row, race

E4M3 = torch.float8_e4m3fn
BLOCKS = {
    "tensor": (kernels.PER_TENSOR, kernels.PLAIN_RULE),
    "row": (kernels.PER_ROW, kernels.ScaleRule(power_of_two=True)),
    "1x128": (kernels.BLOCK_1X128, kernels.ScaleRule(power_of_two=True)),
    "128x128": (kernels.BLOCK_128X128, kernels.ScaleRule(power_of_two=True)),
    "1x32": (kernels.BLOCK_1X32, kernels.MX_RULE),
    "32x32": (kernels.BLOCK_32X32, kernels.MX_RULE),
}
# name: (bytes read and written for each element of the input, the call)
Work = dict[str, tuple[float, Callable[[], object]]]
PAIRS = [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128"), ("1x128", "1x128"), ("1x32", "1x32")]


def _cast_blocks(x: kernels.Source, name: str, columnwise: bool = False) -> kernels.QuantizedMatrix:
    block, rule = BLOCKS[name]
    copy = kernels.cast_blocks(x, E4M3, block, rule=rule, columnwise=columnwise)[0]
    assert copy is not None
    return copy


def _producers(x: torch.Tensor) -> Work:
    """Each call makes its producer anew, because a producer keeps what it has computed."""
    gain, rstd = torch.ones_like(x[0]), torch.ones(len(x), device=x.device)
    dy, other, half_dy = torch.randn_like(x), torch.randn_like(x), torch.randn_like(x[:, ::2])
    scale, amax = torch.ones(1, device=x.device), torch.zeros(1, device=x.device)
    saved = _cast_blocks(x, "1x32")

    def norm(rms: bool = True, rstd: torch.Tensor | None = None) -> kernels.Normalized:
        return kernels.Normalized(x, gain, None if rms else gain, 1e-5, rms, False, x.dtype, None, rstd)

    def of_a_sum() -> kernels.Normalized:
        return kernels.Normalized(
            torch.empty_like(x), gain, None, 1e-5, True, False, x.dtype, terms=(x, other)
        )

    def delayed(source: kernels.Source, rowwise: bool = True, columnwise: bool = True) -> object:
        return kernels.cast(
            source, E4M3, scale=scale, rowwise=rowwise, columnwise=columnwise, record_amax=amax
        )

    def current(source: kernels.Source, columnwise: bool = True) -> object:
        return kernels.cast(source, E4M3, columnwise=columnwise)

    measured = kernels.Normalized(x, gain, gain, 1e-5, False, False, x.dtype, torch.zeros_like(rstd), rstd)
    gelu, swiglu = partial(kernels.Activated, x, "gelu", False), partial(kernels.Activated, x, "silu", True)
    dgelu = partial(kernels.ActivationGradient, dy, x, "gelu", False, sums_columns=True)
    dswiglu = partial(kernels.ActivationGradient, half_dy, function="silu", gated=True)
    return {
        "RMSNorm": (4, lambda: kernels.materialize(norm())),
        "RMSNorm + cast": (3, lambda: delayed(norm(), columnwise=False)),
        "residual + RMSNorm + cast": (7, lambda: delayed(of_a_sum(), columnwise=False)),
        "LayerNorm + cast": (3, lambda: delayed(norm(rms=False), columnwise=False)),
        "RMSNorm + amax, then cast": (5, lambda: current(norm(), columnwise=False)),
        "RMSNorm + 1x128 cast": (3, lambda: _cast_blocks(norm(), "1x128")),
        "RMSNorm again + transposed cast": (3, lambda: delayed(norm(rstd=rstd), rowwise=False)),
        "RMSNorm backward": (6, lambda: kernels.norm_backward(dy, norm(rstd=rstd))),
        "RMSNorm + row cast": (3, lambda: _cast_blocks(norm(), "row")),
        "RMSNorm backward + residual": (
            8,
            lambda: kernels.norm_backward(dy, norm(rstd=rstd), residual=other),
        ),
        "LayerNorm backward": (6, partial(kernels.norm_backward, dy, measured)),
        "SwiGLU": (3, lambda: kernels.materialize(swiglu())),
        "SwiGLU backward": (5, lambda: kernels.materialize(dswiglu(x))),
        "SwiGLU + amax, then cast + transpose": (5, lambda: current(swiglu())),
        "SwiGLU backward + amax, then cast + transpose": (8, lambda: current(dswiglu(x))),
        "SwiGLU + amax, then row and column casts": (5, lambda: _cast_blocks(swiglu(), "row", True)),
        "GELU + cast + transpose": (4, lambda: delayed(gelu())),
        "GELU backward + bias + cast + transpose": (6, lambda: delayed(dgelu())),
        "SwiGLU + cast + transpose": (3, lambda: delayed(swiglu())),
        "SwiGLU + 1x128 cast, both copies": (3, lambda: _cast_blocks(swiglu(), "1x128", True)),
        "SwiGLU backward + cast + transpose": (5, lambda: delayed(dswiglu(x))),
        "SwiGLU backward from FP8 + cast + transpose": (4, lambda: delayed(dswiglu(saved))),
        "SwiGLU backward + 1x128 cast, both copies": (5, lambda: _cast_blocks(dswiglu(x), "1x128", True)),
    }


def _around_the_gemms(x: torch.Tensor) -> Work:
    (rows, cols), seed, residual = x.shape, torch.ones((), dtype=torch.int64, device=x.device), x.clone()
    channels = min(cols // 4, 128)
    packing, angles = (
        rotary.Packing(2, channels, True, False),
        torch.rand(rows // 2, 1, 1, channels).to(x.device),
    )
    packed = x.new_zeros((rows, partial_exchange.packed_width(cols)), dtype=torch.uint8)
    target, line = torch.zeros(rows, dtype=torch.int64, device=x.device), torch.ones(rows, device=x.device)
    return {
        "loss": (2, partial(cross_entropy.row_statistics, x, target, 0, False)),
        "loss backward": (
            4,
            partial(cross_entropy.logits_gradient, x, target, 0, line, line, -100, 1.0, 0.0),
        ),
        "rotary positions": (4, partial(rotary.unpack, x.view(-1, 2, cols), packing, angles, angles)),
        "dropout + residual": (6, partial(dropout.dropout, x, 0.1, seed, 0, residual)),
        "partial sums to FP8": (3, partial(partial_exchange.pack_partial, x, packed)),
        "sum of 2 ranks' partial sums": (
            2.5,
            partial(partial_exchange.sum_partials, packed, x[: rows // 2], 0, 2),
        ),
    }


def _one_shape(shape: tuple[int, int], device: str, calls: int, rounds: int) -> Iterator[Row]:
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    target, counts = torch.empty_like(x), statistics_buffer.blank(1, device)[0]
    scale, amax = torch.ones(1, device=device), torch.zeros(1, device=device)
    copy = kernels.cast(x, E4M3, scale=scale)[0]
    assert copy is not None
    work: Work = {
        "device copy": (4, lambda: target.copy_(x)),
        "amax": (2, lambda: kernels.amax(x)),
        "cast + amax": (3, lambda: kernels.cast(x, E4M3, scale=scale, record_amax=amax)),
        "cast + transpose + amax": (
            4,
            lambda: kernels.cast(x, E4M3, scale=scale, columnwise=True, record_amax=amax),
        ),
        "amax, then cast + transpose": (
            6,
            lambda: kernels.cast(x, E4M3, amax=kernels.amax(x), columnwise=True),
        ),
        "FP8 transpose": (2, lambda: kernels.transpose(copy)),
        "amax of rows and columns": (2, lambda: kernels.block_amax(x, kernels.PER_ROW, columnwise=True)),
        "amax, then row and column casts": (6, partial(_cast_blocks, x, "row", True)),
        "row cast": (3, partial(_cast_blocks, x, "row")),
        "1x128 cast": (3, partial(_cast_blocks, x, "1x128")),
        **{
            f"{name} cast, both copies": (4, partial(_cast_blocks, x, name, True))
            for name in ("1x128", "128x128", "1x32", "32x32")
        },
        "statistics": (2, lambda: kernels.statistics(x, counts)),
        "FP8 statistics": (3, lambda: kernels.fp8_statistics(x, copy, counts)),
        **_producers(x),
        **_around_the_gemms(x),
    }
    seconds = race({name: call for name, (_, call) in work.items()}, device, calls, rounds)
    speeds = {name: traffic * x.numel() / seconds[name] / 1e9 for name, (traffic, _) in work.items()}
    for name, speed in speeds.items():
        yield {
            "kernel": name,
            "bf16 input": "x".join(map(str, shape)),
            "us": seconds[name] * 1e6,
            "GB/s": speed,
            "of a copy": speed / speeds["device copy"],
        }


def _gemms(shape: tuple[int, int, int], device: str, calls: int, rounds: int) -> Iterator[Row]:
    from distfp8_kernels.gpu.gemms import cublas
    from distfp8_kernels.gpu.gemms.matmul import matmul

    rows, depth, cols = shape
    x, weight = (torch.randn(lines, depth, dtype=torch.bfloat16, device=device) for lines in (rows, cols))
    out = x.new_empty(rows, cols)
    work: dict[str, Callable[[], object]] = {"bf16 GEMM": lambda: torch.mm(x, weight.t(), out=out)}
    for left, right in PAIRS:
        a, b = _cast_blocks(x, left), _cast_blocks(weight, right)
        if cublas.route(a, b, out.dtype):
            multiply = partial(kernels.gemm, a, b, out.dtype, out=out)
            work[f"{left} by {right} GEMM, cuBLAS"] = multiply
            # Block scales have no such thing.
            if a.block.cols is None:
                work[f"{left} by {right} GEMM, cuBLAS, fast accumulation"] = partial(
                    multiply, fast_accum=True
                )
        work[f"{left} by {right} GEMM, Triton"] = partial(matmul, a, b, None, out)
    seconds = race(work, device, calls, rounds)
    for name, time in seconds.items():
        yield {
            "kernel": name,
            "bf16 input": f"{rows}x{depth} by {cols}x{depth}",
            "us": time * 1e6,
            "GB/s": ((rows + cols) * depth * (2 if name == "bf16 GEMM" else 1) + out.nbytes) / time / 1e9,
            "TFLOP/s": 2 * rows * depth * cols / time / 1e12,
            "of bf16": seconds["bf16 GEMM"] / time,
        }


def measure(device: str, toy: bool) -> Iterator[Row]:
    # Both inputs are larger than an H100's L2 cache.
    for shape in [(32, 64)] if toy else [(16384, 4096), (16384, 14336)]:
        yield from _one_shape(shape, device, *((1, 1) if toy else (30, 5)))
    for sizes in [(32, 64, 48)] if toy else [(16384, 4096, 4096), (4096, 16384, 14336)]:
        yield from _gemms(sizes, device, *((1, 1) if toy else (10, 5)))
