"""The shapes of a kernel's work that a tuning can choose."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    # The most for each thread. An SM has 65,536, which decides how many programs share it.
    registers: int | None = None


class GemmTile(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int
    # Operands are fetched by the tensor memory accelerator, from sm_90 on.
    tma: bool = False
