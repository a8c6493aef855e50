"""The same at 4,096 tokens, where our own GEMM adds into `main_grad`."""

from collections.abc import Iterator
from itertools import islice

from gpu import linears
from harness.timing import Row


def measure(device: str, toy: bool) -> Iterator[Row]:
    # Toy sizes are those of `linears`, so one recipe shows enough.
    return islice(linears.rows(4096, device, toy), 4 if toy else None)
