"""Our Linear in eager mode beside torchao's, compiled, under the recipes that both have."""

import math
from collections.abc import Iterator

import torch

from baselines.contenders import (
    IN_TORCHAO,
    LLAMA_LINEARS,
    compiled,
    has_torchao,
    in_torchao,
    our_linear_passes,
)
from distfp8.bench.passes import both_passes, input_and_gradient, plain_linear
from harness.timing import Row, peak_megabytes, race

# (tokens, in, out). The smallest is the hardest for eager mode.
SHAPES = [(size,) * 3 for size in (2048, 4096, 8192)] + [(16384, *pair) for pair in LLAMA_LINEARS.values()]


def _row(name: str, shape: tuple[int, ...], device: str, toy: bool) -> Row:
    # Otherwise the shapes add up to dynamo's limit on recompilations.
    torch.compiler.reset()
    x, dy = input_and_gradient(shape[:1], (shape[1], shape[2]), device)
    theirs = f"torchao {IN_TORCHAO[name]}"
    passes = {
        "bf16": both_passes(plain_linear(x, dy), x, dy),
        name: our_linear_passes(x, dy, name),
        theirs: both_passes(compiled(in_torchao(plain_linear(x, dy), name, device), toy), x, dy),
    }
    seconds = race(passes, device, *((1, 1) if toy else (50 if shape[0] <= 4096 else 5, 5)))
    peaks = {
        key: math.nan if math.isnan(seconds[key]) else peak_megabytes(run, device)
        for key, run in passes.items()
    }
    return {
        "recipe": name,
        "tokens x in x out": " x ".join(map(str, shape)),
        "ms": seconds[name] * 1e3,
        "over torchao": seconds[theirs] / seconds[name],
        "over bf16": seconds["bf16"] / seconds[name],
        "peak MiB": peaks[name],
        "torchao's": peaks[theirs],
        "bf16's": peaks["bf16"],
    }


def measure(device: str, toy: bool) -> Iterator[Row]:
    if not has_torchao():
        return
    for name in ["rowwise"] if toy else IN_TORCHAO:
        for shape in [(16, 32, 48)] if toy else SHAPES:
            yield _row(name, shape, device, toy)
