"""The kernels' bandwidth, beside a device copy of the same tensor."""

from collections.abc import Iterator

import torch

import distfp8_kernels as kernels
from distfp8_kernels import tally
from timing import Row, race

E4M3 = torch.float8_e4m3fn


def _one_shape(shape: tuple[int, int], device: str, calls: int, rounds: int) -> Iterator[Row]:
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    target, counts = torch.empty_like(x), tally.blank(1, device)[0]
    scale, amax = torch.ones(1, device=device), torch.zeros(1, device=device)
    copy = kernels.cast(x, E4M3, scale=scale)[0]
    assert copy is not None
    # name: (bytes read and written for each element, the call)
    work = {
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
        "statistics": (2, lambda: kernels.statistics(x, counts)),
        "FP8 statistics": (3, lambda: kernels.fp8_statistics(x, copy, counts)),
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


def measure(device: str, toy: bool) -> Iterator[Row]:
    # Both inputs are larger than an H100's L2 cache.
    for shape in [(32, 64)] if toy else [(16384, 4096), (16384, 14336)]:
        yield from _one_shape(shape, device, *((1, 1) if toy else (30, 5)))
