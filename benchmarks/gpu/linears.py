"""`distfp8 bench` at Llama-3-8B's shapes, with a row for each layer."""

from collections.abc import Iterator

from baselines.contenders import LLAMA_LINEARS
from distfp8.bench import linears
from distfp8.bench.roofline import Shape
from harness.timing import Row


def rows(tokens: int, device: str, toy: bool) -> Iterator[Row]:
    shapes = {name: Shape(tokens, *features) for name, features in LLAMA_LINEARS.items()}
    shapes, effort = (linears.TOY_SHAPES, linears.TOY_EFFORT) if toy else (shapes, linears.Effort())
    return linears.measure(shapes, linears.native_recipes(device), device, effort)


def measure(device: str, toy: bool) -> Iterator[Row]:
    return rows(16384, device, toy)
