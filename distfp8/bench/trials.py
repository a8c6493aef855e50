"""For each tuning: the candidates, and the work that shows their speed, at Llama-3-8B's shapes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8_kernels import cross_entropy, devices
from distfp8_kernels.gpu.gemms.matmul import matmul
from distfp8_kernels.gpu.runtime.tile_shapes import GemmTile, Tile

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
POWER_OF_TWO = kernels.ScaleRule(power_of_two=True)
# The limits that leave every sum into `main_grad` to one route.
CUBLAS, OURS = 0, 2**31
# Of the norm of a result, where only the order of sums may differ.
GEMM_ERROR, NORM_ERROR, LOSS_ERROR = 1e-3, 5e-3, 1e-5

# A tile with a transposed copy has at least 16 rows, so that it covers the padding.
SQUARISH = Tile(64, 64, 4), Tile(128, 64, 8), Tile(128, 128, 8)
WIDE = Tile(16, 256, 4), Tile(16, 512, 8), Tile(32, 512, 16)
LARGE_SQUARE = Tile(128, 128, 8, 128), Tile(128, 128, 16)
SMALL_SQUARE = Tile(32, 256, 8), Tile(64, 128, 4)
GEMMS = GemmTile(256, 128, 8, 4, True), GemmTile(128, 128, 8, 4, True), GemmTile(128, 128, 8, 3)
BLOCK_GEMMS = GemmTile(64, 128, 4, 4, True), GemmTile(256, 128, 8, 4, True), GemmTile(128, 128, 8, 4, True)
ADA_GEMMS = GemmTile(128, 64, 4, 3), GemmTile(128, 128, 8, 3)


class Trial(NamedTuple):
    tuning: str
    candidates: Sequence[Any]
    run: Callable[[], object]
    error: float = 0.0
    # What to compare, if `run` changes its own input.
    result: Callable[[], object] | None = None


class Sizes(NamedTuple):
    tokens: int = 16384
    hidden: int = 4096
    ffn: int = 14336
    vocabulary: int = 32064
    # The sums, in tokens, at which the two routes into `main_grad` are timed.
    lengths: tuple[int, ...] = (1024, 2048, 4096, 8192, 16384, 32768)
    calls: int = 10
    rounds: int = 3
    most_candidates: int | None = None
    # Our GEMM's tiles are judged where it runs. On a long sum, one that cannot hide its epilogue might win.
    short_sum: int = 4096
    experts: int = 8
    expert_inputs: int = 7168
    expert_outputs: int = 4096
    # An expert's tokens, at which the routes of the grouped GEMMs are timed.
    expert_tokens: tuple[int, ...] = (256, 1024, 4096, 8192)


TOY = Sizes(16, 32, 32, 64, (16,), 1, 1, 1, 16, 2, 16, 16, (16,))


def _random(rows: int, cols: int, device: str) -> Tensor:
    return torch.randn(rows, cols, dtype=torch.bfloat16, device=device)


def gemm_trial(job: str, device: str, sizes: Sizes, tokens: int, routes: bool) -> Trial:
    """A weight gradient that is added into `main_grad`: our tiles, or with `routes` ours against cuBLAS."""
    block = kernels.PER_TENSOR if job == "gemm" else kernels.BLOCK_1X128
    a = kernels.cast_blocks(_random(sizes.hidden, tokens, device), E5M2 if job == "gemm" else E4M3, block)[0]
    b = kernels.cast_blocks(_random(sizes.ffn, tokens, device), E4M3, block)[0]
    assert a is not None and b is not None
    out = torch.zeros(sizes.hidden, sizes.ffn, device=device)

    def add(out: Tensor) -> Tensor:
        if routes:
            return kernels.gemm(a, b, out.dtype, out=out, accumulate=True)
        return matmul(a, b, None, out, accumulate=True)

    has_tma = devices.platform(out.device).capability >= (9, 0)
    tiles = ADA_GEMMS if not has_tma else GEMMS if job == "gemm" else BLOCK_GEMMS
    tuning, candidates = (f"{job} accumulates up to", (CUBLAS, OURS)) if routes else (job, tiles)
    return Trial(tuning, candidates, partial(add, out), GEMM_ERROR, lambda: add(torch.ones_like(out)))


def _loss_trials(device: str, sizes: Sizes) -> Iterator[Trial]:
    logits = _random(sizes.tokens // 4, sizes.vocabulary, device)
    target, line = torch.randint(sizes.vocabulary, logits.shape[:1], device=device), logits[:, 0].float()
    tiles = Tile(1, 8192, 8), Tile(1, 2048, 4)
    statistics = partial(cross_entropy.row_statistics, logits, target, 0, False)
    yield Trial("loss statistics", tiles, statistics, LOSS_ERROR)
    gradient = partial(cross_entropy.logits_gradient, logits, target, 0, line, line, -100, 1.0, 0.0)
    yield Trial("loss gradient", tiles, gradient)


def trials(device: str, sizes: Sizes) -> Iterator[Trial]:
    """Those of the most used recipes come first."""
    x, dy = (_random(sizes.tokens, sizes.hidden, device) for _ in range(2))
    hidden, dh = (_random(sizes.tokens, sizes.ffn * halves, device) for halves in (2, 1))
    gain, rstd = _random(1, sizes.hidden, device)[0], torch.rand(sizes.tokens, device=device)
    scale, record = torch.full((1,), 20.0, device=device), torch.zeros(1, device=device)
    # A producer keeps what it has computed, so each call makes a new one.
    norm = partial(kernels.Normalized, x, gain, None, 1e-5, True, False, x.dtype, None)
    sources: dict[str, Callable[[], kernels.Source]] = {
        "tensor": lambda: x,
        "activation": partial(kernels.Activated, hidden, "silu", True),
        "gradient": partial(kernels.ActivationGradient, dh, hidden, "silu", True),
        "norm": partial(norm, rstd),
    }

    def cast(source: kernels.Source, columnwise: bool = True) -> object:
        return kernels.cast(source, E4M3, scale=scale, columnwise=columnwise, record_amax=record)

    def in_blocks(block: kernels.Block, columnwise: bool = True, rule: Any = POWER_OF_TWO) -> Any:
        return partial(kernels.cast_blocks, dtype=E4M3, block=block, rule=rule, columnwise=columnwise)

    def each(job: str, tiles: Sequence[Tile], use: Any, kinds: str) -> Iterator[Trial]:
        for kind in kinds.split():
            yield Trial(f"{job} of {kind}", tiles, lambda kind=kind: use(sources[kind]()))  # type: ignore[misc]

    yield from each("cast and transpose", SQUARISH, cast, "tensor activation gradient norm")
    rows = Tile(1, 4096, 4), Tile(1, 8192, 8), Tile(1, 4096, 8)
    yield Trial("norm statistics", rows, lambda: cast(norm(), columnwise=False), NORM_ERROR)
    backward = partial(kernels.norm_backward, dy, norm(rstd))
    yield Trial("norm backward programs", (132, 528, 1056), backward, NORM_ERROR)
    yield from _loss_trials(device, sizes)
    yield from each("amax", WIDE[1:], lambda source: kernels.amax(source).max(), "tensor activation gradient")
    yield from each("cast", WIDE[:2], partial(cast, columnwise=False), "tensor activation")
    yield from each("large square cast", LARGE_SQUARE, in_blocks(kernels.BLOCK_1X128), " ".join(sources))
    yield from each("block cast", WIDE[:2], in_blocks(kernels.BLOCK_1X128, False), "tensor activation")
    measure_rows = partial(kernels.block_amax, block=kernels.PER_ROW, columnwise=True)
    yield from each("block amax", (Tile(32, 256, 8), Tile(128, 128, 8)), measure_rows, "tensor gradient")
    yield from each("row and column cast", SQUARISH[:2], in_blocks(kernels.PER_ROW), "tensor gradient")
    yield Trial("whole row cast", rows[::2], partial(in_blocks(kernels.PER_ROW, False), x))
    copy = kernels.cast(x, E4M3, scale=scale)[0]
    assert copy is not None
    yield Trial("transpose", SQUARISH[1:], partial(kernels.transpose, copy))
    yield from each("values", WIDE[:2], kernels.materialize, "activation gradient")
    mx = in_blocks(kernels.BLOCK_1X32, rule=kernels.MX_RULE)
    yield from each("small square cast", SMALL_SQUARE, mx, "tensor gradient")
