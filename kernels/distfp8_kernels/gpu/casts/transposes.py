"""Device functions that store a tile of FP8 bytes transposed."""

import triton
import triton.language as tl

from distfp8_kernels.gpu.tiles import COMPILED, window


@triton.jit
def _quarters(x: tl.tensor) -> tl.tuple:
    """Every fourth column of a tile, from the first, second, third and fourth on."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _pick_bytes(a: tl.tensor, b: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """Each hexadecimal digit of PLACES picks a byte of the result: 0 to 3 from `a`, and 4 to 7 from `b`."""
    if COMPILED:
        # Written with shifts, this takes three instructions.
        places = tl.full((), PLACES, tl.uint32)
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, places], tl.uint32, True, 1
        )
    else:
        word = a & 0
        for digit in tl.static_range(4):
            place = PLACES >> 4 * digit & 7
            word |= ((a if place < 4 else b) >> 8 * (place % 4) & 255) << 8 * digit
        return word


@triton.jit
def _transposed_words(values: tl.tensor) -> tl.tensor:
    """The transpose in words of four bytes. Its rows are the tile's `_quarters`, one after the other."""
    a, b, c, d = _quarters(values.to(tl.uint8, bitcast=True).to(tl.uint32))
    a, b, c, d = _quarters(tl.trans(a | b << 8 | c << 16 | d << 24))
    low_ab, low_cd = _pick_bytes(a, b, 0x5140), _pick_bytes(c, d, 0x5140)
    high_ab, high_cd = _pick_bytes(a, b, 0x7362), _pick_bytes(c, d, 0x7362)
    low = tl.join(_pick_bytes(low_ab, low_cd, 0x5410), _pick_bytes(low_ab, low_cd, 0x7632))
    high = tl.join(_pick_bytes(high_ab, high_cd, 0x5410), _pick_bytes(high_ab, high_cd, 0x7632))
    return tl.reshape(tl.permute(tl.join(low, high), (3, 2, 0, 1)), (values.shape[1], values.shape[0] // 4))


@triton.jit
def store_transposed(
    pointer: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    stride: tl.tensor,
    IN_WORDS: tl.constexpr,
) -> None:
    """Stores the tile at (`top`, `left`) in the transpose of its matrix. 16 divides `rows` and `stride`.

    With IN_WORDS, bytes cross shared memory four at a time, and each thread then transposes squares of 4x4.
    That pays if it has loaded runs of neighbouring columns.
    """
    if IN_WORDS:
        HEIGHT: tl.constexpr = values.shape[0]
        WIDTH: tl.constexpr = values.shape[1]
        place, word = tl.arange(0, WIDTH)[:, None], tl.arange(0, HEIGHT // 4)[None, :]
        col = place % (WIDTH // 4) * 4 + place // (WIDTH // 4)
        height = tl.minimum(rows - top, HEIGHT).to(tl.int32)
        inside = (col < tl.minimum(cols - left, WIDTH).to(tl.int32)) & (word < height // 4)
        corner = (pointer + left * stride + top).to(tl.pointer_type(tl.uint32))
        tl.store(corner + col.to(tl.int64) * (stride // 4) + word, _transposed_words(values), mask=inside)
    else:
        addresses, inside = window(
            pointer, left, top, cols, rows, stride, 1, values.shape[1], values.shape[0]
        )
        tl.store(addresses, tl.trans(values), mask=inside)


def loads_runs(cols: int, row_stride: int, col_stride: int) -> bool:
    """Whether Triton gives each thread neighbouring columns of such a matrix."""
    return col_stride == 1 and not (cols | row_stride) % 16
