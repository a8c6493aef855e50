"""Device functions that read `Groups.table`. A `table` is its pointer and the number of groups.

Tiles start anew in each group, as blocks do, so within a group a kernel does what the dense one does.
"""

import triton
import triton.language as tl

from distfp8_kernels.gpu.blocks import WHOLE
from distfp8_kernels.groups import Groups


def row_tiles(groups: Groups, tile_rows: int) -> int:
    """Enough tiles for all groups, and for nobody's rows."""
    return groups.blocks(tile_rows) + (groups.counts is None)


@triton.constexpr_function
def _line(step: int) -> int:
    return step.bit_length() - 1


@triton.jit
def first_block(table: tl.tuple, group: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """How many blocks of STEP rows come before the group, in 64 bits."""
    if STEP == WHOLE:
        return group.to(tl.int64)
    else:
        return tl.load(table[0] + _line(STEP) * (table[1] + 2) + group).to(tl.int64)


@triton.jit
def span(table: tl.tuple, group: tl.tensor, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the group starts and ends, if all are padded to multiples of STEP, which the compiler sees."""
    return first_block(table, group, STEP) * STEP, first_block(table, group + 1, STEP) * STEP


@triton.jit
def find_group(
    table: tl.tuple, top: tl.tensor, TILE_ROWS: tl.constexpr, SPARE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The group of the tile that a dense matrix has at `top`, and the tile's first row within the group.

    With SPARE = 1 each group has one more tile, so an empty one has a program too. The last tiles are of the
    group `table[1]`, which is nobody's rows.
    """
    # Every thread searches for itself, in lines that stay in L1: no barrier, and any number of groups.
    tile, low, high = top // TILE_ROWS, tl.zeros((), tl.int32), table[1]
    while low < high:
        middle = (low + high + 1) >> 1
        reached = first_block(table, middle, TILE_ROWS) + middle * SPARE <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low, (tile - first_block(table, low, TILE_ROWS) - low * SPARE) * TILE_ROWS
