"""Times the candidates for each tuning. One wins if it gives the present result, and is clearly faster."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import _compat
from distfp8.bench import expert_trials, timing
from distfp8.bench.tables import Row
from distfp8.bench.timing import race
from distfp8.bench.trials import CUBLAS, OURS, TOY, Sizes, Trial, gemm_trial, trials
from distfp8_kernels.gpu.runtime.tuning import ALWAYS, tunings

# A smaller gain may be noise.
LEAST_GAIN = 1.02


class Outcome(NamedTuple):
    tuning: str
    winner: Any
    verdict: str
    # One for each candidate.
    rows: list[Row]


def _agree(actual: object, expected: object, error: float) -> bool:
    leaves = zip(_compat.tree_leaves(actual), _compat.tree_leaves(expected), strict=True)
    pairs = [(ours.float(), theirs.float()) for ours, theirs in leaves if isinstance(ours, Tensor)]
    if not pairs:
        return False
    if not error:
        return all(torch.equal(ours, theirs) for ours, theirs in pairs)
    return all(torch.dist(ours, theirs) <= error * theirs.norm() for ours, theirs in pairs)


def _table(device: str) -> dict[str, Any]:
    """The one that the kernels read. They ask by a tensor's device, which has an index."""
    return tunings(torch.empty(0, device=device).device)


@contextlib.contextmanager
def trying(tuning: str, candidate: Any, device: str) -> Iterator[None]:
    table = _table(device)
    present, table[tuning] = table[tuning], candidate
    try:
        yield
    finally:
        table[tuning] = present


def compare(trial: Trial, candidates: Sequence[Any], device: str, sizes: Sizes) -> list[Row]:
    """A row for each candidate, against the first."""

    def under(candidate: Any, call: Callable[[], object]) -> object:
        with trying(trial.tuning, candidate, device):
            return call()

    named = {f"{trial.tuning}: {value}": value for value in candidates}
    runs: dict[str, Callable[[], object]] = {
        name: partial(under, value, trial.run) for name, value in named.items()
    }
    seconds, result = race(runs, device, sizes.calls, sizes.rounds), trial.result or trial.run
    baseline = next(iter(seconds.values()))
    # A comparison takes gigabytes, which a rehearsal leaves to the tests.
    expected = None if math.isnan(baseline) or timing.rehearsing else under(candidates[0], result)
    rows: list[Row] = []
    for value, time in zip(named.values(), seconds.values(), strict=True):
        ran = expected is not None and not math.isnan(time)
        same = ran and (not rows or _agree(under(value, result), expected, trial.error))
        rows.append({"candidate": value, "us": time * 1e6, "speed-up": baseline / time, "same result": same})
    return rows


def judge(trial: Trial, device: str, sizes: Sizes) -> Outcome:
    present = _table(device)[trial.tuning]
    rows = compare(trial, (present, *trial.candidates[: sizes.most_candidates]), device, sizes)
    better = [row for row in rows if row["same result"] and row["speed-up"] >= LEAST_GAIN]
    if not better:
        return Outcome(trial.tuning, present, "built in", rows)
    best = max(better, key=lambda row: row["speed-up"])
    return Outcome(trial.tuning, best["candidate"], f"{best['speed-up']:.2f} times as fast", rows)


def accumulation_limit(job: str, device: str, sizes: Sizes) -> Outcome:
    """Ours adds into `main_grad` up to the last length before cuBLAS and an add first win."""
    rows, up_to, lost = [], 0, False
    for tokens in sizes.lengths:
        trial = gemm_trial(job, device, sizes, tokens, routes=True)
        theirs, ours = compare(trial, (CUBLAS, OURS), device, sizes)
        lost |= not (ours["same result"] and ours["speed-up"] >= 1)
        up_to = up_to if lost else tokens
        rows.append(theirs | {"candidate": f"cuBLAS, then add, {tokens} tokens"})
        rows.append(ours | {"candidate": f"our epilogue, {tokens} tokens"})
    return Outcome(trial.tuning, up_to, f"tokens, timed up to {sizes.lengths[-1]}", rows)


def route_limit(trial_at: Callable[[int], Trial], device: str, sizes: Sizes) -> Outcome:
    """Our grouped GEMM runs up to the last size at which the other route did not clearly win."""
    rows, up_to = [], 0
    for tokens in sizes.expert_tokens:
        trial = trial_at(tokens)
        ours, theirs = compare(trial, trial.candidates, device, sizes)
        if not (theirs["same result"] and theirs["speed-up"] >= LEAST_GAIN):
            up_to = ALWAYS if tokens == sizes.expert_tokens[-1] else expert_trials.work(sizes, tokens)
        rows.append(ours | {"candidate": f"ours, {tokens} tokens an expert"})
        rows.append(theirs | {"candidate": f"the other, {tokens} tokens an expert"})
    return Outcome(trial.tuning, up_to, "ours at any size" if up_to == ALWAYS else "FLOP an expert", rows)


def sweep(device: str, toy: bool) -> Iterator[Outcome]:
    """Leaves the tunings as they were."""
    sizes = TOY if toy else Sizes()
    for job in ("gemm", "block gemm"):
        tile = judge(gemm_trial(job, device, sizes, sizes.short_sum, routes=False), device, sizes)
        yield tile
        with trying(job, tile.winner, device):
            limit = accumulation_limit(job, device, sizes)
        yield limit
    for trial in trials(device, sizes):
        yield judge(trial, device, sizes)
    for job in expert_trials.BLOCKS:
        tile = judge(expert_trials.tile_trial(job, device, sizes), device, sizes)
        yield tile
        with trying(job, tile.winner, device):
            limits = [route_limit(at, device, sizes) for at in expert_trials.route_trials(job, device, sizes)]
        yield from limits
