"""A Linear's forward and backward pass, casts and scale updates included, beside `nn.Linear` in bf16."""

from collections.abc import Iterator

from contenders import (
    LLAMA_LINEARS,
    RECIPES,
    both_passes,
    input_and_gradient,
    our_linear_passes,
    plain_linear,
)
from timing import Row, race


def _times(tokens: int, features: tuple[int, int], device: str, toy: bool) -> dict[str, float]:
    x, dy = input_and_gradient((tokens,), features, device)
    passes = {"bf16": both_passes(plain_linear(x, dy), x, dy)}
    passes |= {name: our_linear_passes(x, dy, name) for name in RECIPES}
    passes["delayed, cached weight"] = our_linear_passes(x, dy, "delayed", is_first_microbatch=False)
    return race(passes, device, *((1, 1) if toy else (10, 5)))


def _row(name: str, tokens: int, seconds: dict[str, float]) -> Row:
    speedups = {variant: seconds["bf16"] / time for variant, time in seconds.items() if variant != "bf16"}
    return {"layer": name, "tokens": tokens, "bf16 ms": seconds["bf16"] * 1e3, **speedups}


def measure(device: str, toy: bool) -> Iterator[Row]:
    shapes = {"toy": (32, 48)} if toy else LLAMA_LINEARS
    for tokens in [16] if toy else [16384, 4096]:
        times = []
        for name, features in shapes.items():
            times.append(_times(tokens, features, device, toy))
            yield _row(f"{name} {features[0]}x{features[1]}", tokens, times[-1])
        yield _row("together", tokens, {key: sum(each[key] for each in times) for key in times[0]})
