"""`distfp8 bench --experts`."""

from collections.abc import Iterator

from distfp8.bench import experts, linears
from harness.timing import Row


def measure(device: str, toy: bool) -> Iterator[Row]:
    if toy:
        return experts.measure(
            experts.TOY_SHAPES, {"blockwise": linears.RECIPES["blockwise"]}, device, linears.TOY_EFFORT
        )
    return experts.measure(experts.SHAPES, linears.native_recipes(device), device, linears.Effort())
