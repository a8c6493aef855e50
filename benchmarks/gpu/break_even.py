"""A square Linear's forward and backward pass beside bf16's, by size: in eager mode, and as a CUDA graph."""

import functools
from collections.abc import Iterator

import torch

from baselines.contenders import our_linear_passes
from distfp8.bench.passes import Pass, both_passes, input_and_gradient, plain_linear
from harness.timing import Row, race

SIZES = (512, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
NAMES = ("delayed", "current", "rowwise", "blockwise")


def _replayed(run: Pass) -> Pass:
    """Captures on the first call, so that a failure is this contender's alone."""

    @functools.cache
    def graph() -> torch.cuda.CUDAGraph:
        captured, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The outer block restores the stream even if the capture fails.
        with torch.cuda.stream(stream):
            for _ in range(3):
                run()
            with torch.cuda.graph(captured, stream=stream):
                run()
        return captured

    return lambda: graph().replay()


def _row(mode: str, size: int, device: str, toy: bool) -> Row:
    x, dy = input_and_gradient((size,), (size, size), device)
    # An input of its own ties each contender's autograd nodes to its own stream.
    passes = {"bf16": both_passes(plain_linear(x, dy), x, dy)}
    passes |= {name: our_linear_passes(x.detach().requires_grad_(), dy, name) for name in NAMES}
    wrap = (lambda run: run) if mode == "eager" else _replayed
    calls = (1, 1) if toy else (50 if size <= 4096 else 10, 5)
    times = race({f"{name}, {mode}": wrap(run) for name, run in passes.items()}, device, *calls)
    seconds = dict(zip(passes, times.values(), strict=True))
    speedups = {name: seconds["bf16"] / seconds[name] for name in NAMES}
    return {"mode": mode, "tokens = in = out": size, "bf16 us": seconds["bf16"] * 1e6, **speedups}


def measure(device: str, toy: bool) -> Iterator[Row]:
    # Graphs come last: a capture that fails can spoil the process.
    for mode in ("eager", "CUDA graph") if device == "cuda" else ("eager",):
        for size in [16] if toy else SIZES:
            yield _row(mode, size, device, toy)
