"""The main loop of our GEMMs: one tile's sum, in steps whose products are scaled and added in fp32.

On Hopper a program is one warp group, which waits for each product before it scales it. Two programs share
an SM, so one multiplies while the other scales. That hides the scaling as long as a step has fewer
instructions than its products take cycles: 512 for a 128x128 tile.
"""

import triton
import triton.language as tl

from distfp8_kernels.gpu.blocks import WHOLE, as_fp32
from distfp8_kernels.gpu.tiles import COMPILED


@triton.jit
def _operand(
    operand: tl.tuple,
    first: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    matrix, descriptor, first_line, first_step = operand
    if TMA:
        # Whatever lies outside the matrix arrives as 0.
        return descriptor.load([(first_line + first).to(tl.int32), tl.cast(first_step + start, tl.int32)])
    else:
        line, step = first + tl.arange(0, LINES), tl.arange(0, DEPTH)[None, :]
        inside = step < depth - start
        if matrix[0].dtype.element_ty.primitive_bitwidth != 16:
            # Lines past the end repeat the last one, which saves a mask. They are never stored.
            line = tl.minimum(line, lines - 1)
        else:
            # These tensor cores take transposed operands. A minimum would hide that lines are neighbours.
            inside &= (line < lines)[:, None]
        corner = matrix[0] + first_line * matrix[1] + first_step * matrix[2]
        pointer = corner + line[:, None] * matrix[1] + step.to(tl.int64) * matrix[2]
        return tl.load(pointer + tl.cast(start, tl.int64) * matrix[2], mask=inside, other=0.0)


@triton.jit
def load_scales(
    grid: tl.tuple,
    first: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    LINES: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """The scale of each line of a tile at step `start`, laid along `AXIS`, or the one that they share.

    `grid` is a pointer, the stride from line to line, and the stride along the sum.
    """
    pointer = grid[0]
    if BLOCK[1] != WHOLE:
        pointer += tl.cast(start // BLOCK[1], tl.int64) * grid[2]
    HEIGHT: tl.constexpr = tl.constexpr(BLOCK[0])
    if HEIGHT % LINES == 0:
        # Part of a tile may begin past the last line.
        return as_fp32(tl.load(pointer + tl.minimum(first, lines - 1) // HEIGHT * grid[1]))
    else:
        # A mask, not a clamp: the compiler must see that neighbouring lines have neighbouring scales.
        line = tl.arange(0, LINES)
        inside = line < tl.minimum(lines - first, LINES).to(tl.int32)
        pointer += first // HEIGHT * grid[1]
        scales = tl.load(pointer + (line // HEIGHT).to(tl.int64) * grid[1], mask=inside, other=0)
        return tl.expand_dims(as_fp32(scales), 1 - AXIS)


@triton.jit
def _add_scaled(
    total: tl.tensor, product: tl.tensor, row_scale: tl.tensor, col_scale: tl.tensor, PINNED: tl.constexpr
) -> tl.tensor:
    if len(col_scale.shape) == 0:
        row_scale *= col_scale
    else:
        product *= col_scale
    if PINNED:
        # Left free, the compiler moves these behind the next band's product, keeps both, and spills.
        return tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, row_scale, total], tl.float32, False, 1
        )
    else:
        return total + product * row_scale


@triton.jit
def _step(
    sums: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_grid: tl.tuple,
    b_grid: tl.tuple,
    row_scales: tl.tuple,
    place: tl.tuple,
    start: tl.tensor,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    TMA: tl.constexpr,
    BANDS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    upper, lower = sums
    top, left, rows, cols, depth = place
    BAND: tl.constexpr = upper.shape[0]
    COLS: tl.constexpr = upper.shape[1]
    PINNED: tl.constexpr = COMPILED and BANDS == 2
    middle = top + BAND
    right = _operand(b, left, cols, start, depth, COLS, DEPTH, TMA).T
    upper_left = _operand(a, top, rows, start, depth, BAND, DEPTH, TMA)
    if BANDS == 2:
        lower_left = _operand(a, middle, rows, start, depth, BAND, DEPTH, TMA)
    if a_grid[0] is None:
        upper = tl.dot(upper_left, right, upper, input_precision="ieee")
    else:
        if A_BLOCK[1] == WHOLE:
            upper_scale, lower_scale = row_scales
        else:
            upper_scale = load_scales(a_grid, top, rows, start, A_BLOCK, BAND, 0)
            lower_scale = load_scales(a_grid, middle, rows, start, A_BLOCK, BAND, 0)
        if B_BLOCK[1] == WHOLE:
            col_scale = tl.full((), 1.0, tl.float32)
        else:
            col_scale = load_scales(b_grid, left, cols, start, B_BLOCK, COLS, 1)
        upper = _add_scaled(upper, tl.dot(upper_left, right), upper_scale, col_scale, PINNED)
        # The branch also keeps ptxas from starting this product early, in registers that it lacks.
        if BANDS == 2 and middle < rows:
            lower = _add_scaled(lower, tl.dot(lower_left, right), lower_scale, col_scale, PINNED)
    return upper, lower


@triton.jit
def tile_sums(
    a: tl.tuple,
    b: tl.tuple,
    a_grid: tl.tuple,
    b_grid: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    TMA: tl.constexpr,
    BANDS: tl.constexpr,
    BAND: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    TAIL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The upper and the lower band of the tile of a @ b.T at (`top`, `left`).

    An operand is a pointer with its two strides, a descriptor for TMA, and the line and the depth at which
    its part of the matrix begins. With TAIL, a step that is cut short goes by the pointer, under a mask.
    Scales of `b` that hold for the whole sum are left to the caller. Decoded operands have no scales.
    """
    upper, lower = tl.zeros((BAND, COLS), tl.float32), tl.zeros((BAND, COLS), tl.float32)
    if a_grid[0] is not None and A_BLOCK[1] == WHOLE:
        scales = (
            load_scales(a_grid, top, rows, 0, A_BLOCK, BAND, 0),
            load_scales(a_grid, top + BAND, rows, 0, A_BLOCK, BAND, 0),
        )
    else:
        scales = None
    place, end = (top, left, rows, cols, depth), depth
    if TAIL:
        # It comes first, while the sums take no registers.
        end = depth // DEPTH * DEPTH
        if end < depth:
            upper, lower = _step(
                (upper, lower),
                a,
                b,
                a_grid,
                b_grid,
                scales,
                place,
                end,
                A_BLOCK,
                B_BLOCK,
                False,
                BANDS,
                DEPTH,
            )
    # With the stages given here, Triton fetches the scales ahead too.
    for start in tl.range(0, end, DEPTH, num_stages=STAGES):
        upper, lower = _step(
            (upper, lower), a, b, a_grid, b_grid, scales, place, start, A_BLOCK, B_BLOCK, TMA, BANDS, DEPTH
        )
    return upper, lower
