"""Times the candidates for each entry of `distfp8_kernels/gpu/tuning.py`, at Llama-3-8B's shapes.

    python benchmarks/sweep.py

A candidate wins only if it gives the result of the present choice and is clearly faster. To adopt the
winners, paste the column "adopt" into this GPU's entry of `BY_CAPABILITY`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import timing
from timing import Row, race, table, use_this_checkout

if __name__ == "__main__":
    use_this_checkout()

import distfp8_kernels as kernels
from distfp8_kernels import backend
from distfp8_kernels.gpu.matmul import matmul
from distfp8_kernels.gpu.tuning import GemmTile, Tile, tunings

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
POWER_OF_TWO = kernels.ScaleRule(power_of_two=True)
# A smaller gain may be noise.
LEAST_GAIN = 1.02
# Of the norm of a result, where only the order of sums may differ.
GEMM_ERROR, NORM_ERROR = 1e-3, 5e-3

# A tile with a transposed copy has at least 16 rows, so that it covers the padding.
SQUARISH = Tile(64, 64, 4), Tile(128, 64, 8), Tile(128, 128, 8)
WIDE = Tile(16, 256, 4), Tile(8, 1024, 8), Tile(32, 512, 16)
LARGE_SQUARE = Tile(128, 128, 8, 128), Tile(128, 128, 16)
SMALL_SQUARE = Tile(32, 256, 8), Tile(64, 128, 4)
GEMMS = GemmTile(256, 128, 8, 4, True), GemmTile(128, 128, 8, 4, True), GemmTile(128, 128, 8, 3)
BLOCK_GEMMS = GemmTile(64, 128, 4, 4, True), GemmTile(128, 64, 4, 4, True), GemmTile(256, 64, 8, 4, True)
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
    calls: int = 10
    rounds: int = 3


TOY = Sizes(16, 32, 32, 1, 1)


def _agree(actual: object, expected: object, error: float) -> bool:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(ours, Tensor):
            ours, theirs = ours.float(), theirs.float()
            if not (
                torch.dist(ours, theirs) <= error * theirs.norm() if error else torch.equal(ours, theirs)
            ):
                return False
    return True


def judge(trial: Trial, device: str, sizes: Sizes, shape: str = "") -> list[Row]:
    """A row for the present choice and for each candidate. The tunings are left as they were."""
    chosen = tunings(torch.device(device))
    present = chosen[trial.tuning]

    def under(candidate: Any, call: Callable[[], object]) -> object:
        chosen[trial.tuning] = candidate
        try:
            return call()
        finally:
            chosen[trial.tuning] = present

    named = {f"{trial.tuning}: {value}": value for value in (present, *trial.candidates)}
    runs = {name: partial(under, value, trial.run) for name, value in named.items()}
    seconds, result = race(runs, device, sizes.calls, sizes.rounds), trial.result or trial.run
    baseline = next(iter(seconds.values()))
    # A comparison takes gigabytes, which a rehearsal leaves to the tests.
    expected = None if math.isnan(baseline) or timing.rehearsing else result()
    rows: list[Row] = []
    for value, time in zip(named.values(), seconds.values(), strict=True):
        gain = baseline / time
        same = (
            expected is not None
            and not math.isnan(gain)
            and _agree(under(value, result), expected, trial.error)
        )
        rows.append(
            {"tuning": trial.tuning + shape, "candidate": value, "us": time * 1e6, "speed-up": gain}
            | {"same result": same, "winner": False, "adopt": ""}
        )
    better = [row for row in rows if row["same result"] and row["speed-up"] >= LEAST_GAIN]
    winner = max(better, key=lambda row: row["speed-up"], default=rows[0])
    winner["winner"] = True
    if better:
        winner["adopt"] = f'"{trial.tuning}": {winner["candidate"]},'
    return rows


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

    has_tma = backend.platform(out.device).capability >= (9, 0)
    tiles = ADA_GEMMS if not has_tma else GEMMS if job == "gemm" else BLOCK_GEMMS
    tuning, candidates = (f"{job} accumulates up to", (2**31, 0)) if routes else (job, tiles)
    return Trial(tuning, candidates, partial(add, out), GEMM_ERROR, lambda: add(torch.ones_like(out)))


def _routes(job: str, device: str, sizes: Sizes, lengths: Sequence[int]) -> list[Row]:
    """Ours accumulates up to the last length before cuBLAS and an add first win."""
    rows, up_to, lost = [], 0, False
    for tokens in lengths:
        trial = gemm_trial(job, device, sizes, tokens, routes=True)
        found = {row["candidate"]: row for row in judge(trial, device, sizes, f" ({tokens} tokens)")}
        ours, theirs = found[2**31], found[0]
        lost |= theirs["same result"] and not (ours["same result"] and ours["us"] <= theirs["us"])
        up_to = up_to if lost else tokens
        rows.append(ours | {"candidate": "our epilogue", "winner": not lost, "adopt": ""})
        rows.append(theirs | {"candidate": "cuBLAS, then add", "winner": lost, "adopt": ""})
    up_to = up_to if lost else 2**31
    if up_to != tunings(torch.device(device))[trial.tuning]:
        rows[-1]["adopt"] = f'"{trial.tuning}": {up_to},'
    return rows


def _gemms(job: str, device: str, sizes: Sizes) -> Iterator[Row]:
    rows = judge(gemm_trial(job, device, sizes, sizes.tokens, routes=False), device, sizes)
    yield from rows
    chosen = tunings(torch.device(device))
    present, chosen[job] = chosen[job], next(row["candidate"] for row in rows if row["winner"])
    try:
        lengths = [sizes.tokens] if sizes == TOY else [sizes.tokens // part for part in (16, 8, 4, 2, 1)]
        rows = _routes(job, device, sizes, lengths)
    finally:
        chosen[job] = present
    yield from rows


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
    rows = Tile(1, 4096, 4), Tile(1, 4096, 8), Tile(1, 16384, 16)
    yield Trial("norm statistics", rows, lambda: cast(norm(), columnwise=False), NORM_ERROR)
    backward = partial(kernels.norm_backward, dy, norm(rstd))
    yield Trial("norm backward programs", (132, 528, 1056), backward, NORM_ERROR)
    yield from each("amax", WIDE[1:], lambda source: kernels.amax(source).max(), "tensor activation gradient")
    yield from each("cast", WIDE[:2], partial(cast, columnwise=False), "tensor activation")
    yield from each("large square cast", LARGE_SQUARE, in_blocks(kernels.BLOCK_1X128), " ".join(sources))
    yield from each("block cast", WIDE[:2], in_blocks(kernels.BLOCK_1X128, False), "tensor activation")
    measure_rows = partial(kernels.block_amax, block=kernels.PER_ROW, columnwise=True)
    yield from each("block amax", (Tile(32, 256, 8), Tile(128, 128, 8)), measure_rows, "tensor gradient")
    yield from each("row and column cast", SQUARISH[:2], in_blocks(kernels.PER_ROW), "tensor gradient")
    yield Trial("whole row cast", rows[:2], partial(in_blocks(kernels.PER_ROW, False), x))
    yield Trial("transpose", SQUARISH[1:], partial(kernels.transpose, kernels.cast(x, E4M3, scale=scale)[0]))
    yield from each("values", WIDE[:2], kernels.materialize, "activation gradient")
    mx = in_blocks(kernels.BLOCK_1X32, rule=kernels.MX_RULE)
    yield from each("small square cast", SMALL_SQUARE, mx, "tensor gradient")


def _rows(device: str, toy: bool) -> Iterator[Row]:
    if toy:
        yield from _gemms("gemm", device, TOY)
        trial = next(trials(device, TOY))
        yield from judge(trial._replace(candidates=trial.candidates[:1]), device, TOY)
        return
    for job in ("gemm", "block gemm"):
        yield from _gemms(job, device, Sizes())
    for trial in trials(device, Sizes()):
        yield from judge(trial, device, Sizes())


def measure(device: str, toy: bool) -> Iterator[Row]:
    for row in _rows(device, toy):
        yield row | {"candidate": str(row["candidate"])}


if __name__ == "__main__":
    supported, reason = kernels.fp8_support()
    if not supported:
        raise SystemExit(f"sweep: {reason}")
    print(table(list(measure("cuda", toy=False))))
