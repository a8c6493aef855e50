"""A Linear's forward and backward pass, casts and scale updates included, beside `nn.Linear` in bf16."""

from collections.abc import Callable, Iterator

import torch

import distfp8
from distfp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    MXFP8BlockScaling,
    Recipe,
)
from timing import Row, race

# (in, out) of Llama-3-8B.
LLAMA = {"qkv": (4096, 6144), "proj": (4096, 4096), "fc1": (4096, 28672), "fc2": (14336, 4096)}
VARIANTS = {
    "delayed": (DelayedScaling(), None),
    "delayed, cached weight": (DelayedScaling(), False),
    "current": (Float8CurrentScaling(), None),
    "rowwise": (Float8RowwiseScaling(), None),
    "rowwise, bf16 wgrad": (Float8RowwiseScaling(high_precision_wgrad=True), None),
    "blockwise": (Float8BlockScaling(), None),
    "mxfp8": (MXFP8BlockScaling(), None),
}


def _times(tokens: int, features: tuple[int, int], device: str, calls: int, rounds: int) -> dict[str, float]:
    x, dy = (torch.randn(tokens, width, dtype=torch.bfloat16, device=device) for width in features)
    x.requires_grad_()
    plain = torch.nn.Linear(*features, bias=False, dtype=torch.bfloat16, device=device)

    def in_fp8(recipe: Recipe, is_first_microbatch: bool | None) -> Callable[[], object]:
        layer = distfp8.Linear(*features, bias=False, params_dtype=torch.bfloat16, device=device)

        def run() -> object:
            with distfp8.autocast(recipe=recipe):
                y = layer(x, is_first_microbatch)
            return torch.autograd.grad(y, (x, layer.weight), dy)

        return run

    contenders: dict[str, Callable[[], object]] = {
        "bf16": lambda: torch.autograd.grad(plain(x), (x, plain.weight), dy)
    }
    contenders |= {name: in_fp8(*variant) for name, variant in VARIANTS.items()}
    return race(contenders, device, calls, rounds)


def _row(name: str, tokens: int, seconds: dict[str, float]) -> Row:
    speedups = {f"speed-up: {variant}": seconds["bf16"] / seconds[variant] for variant in VARIANTS}
    return {"layer": name, "tokens": tokens, "bf16 ms": seconds["bf16"] * 1e3, **speedups}


def measure(device: str, toy: bool) -> Iterator[Row]:
    shapes = {"toy": (32, 48)} if toy else LLAMA
    for tokens in [16] if toy else [16384, 4096]:
        times = []
        for name, features in shapes.items():
            times.append(_times(tokens, features, device, *((1, 1) if toy else (10, 5))))
            yield _row(f"{name} {features[0]}x{features[1]}", tokens, times[-1])
        yield _row("together", tokens, {key: sum(each[key] for each in times) for key in times[0]})
