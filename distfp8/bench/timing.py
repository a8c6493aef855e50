"""Times contenders against each other."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass
class Mishaps:
    """The contenders that raised, for a run that goes on without them."""

    errors: dict[str, str] = field(default_factory=dict)
    # After these the device refused all work, so a new process must leave them out.
    fatal: list[str] = field(default_factory=list)


# Set by whoever goes on past failures, whose tracebacks are logged at the level INFO.
mishaps: Mishaps | None = None
log = logging.getLogger(__name__)
# A rehearsal only compiles: it calls each contender once, and times nothing.
rehearsing = False


def _works(name: str, run: Callable[[], object], wait: Callable[[], None]) -> bool:
    if mishaps is None:
        run()
        return True
    if name in mishaps.fatal:
        return False
    try:
        run()
        wait()
    except Exception as error:
        log.info("%s did not run", name, exc_info=True)
        mishaps.errors[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        mishaps.fatal.append(name)
        wait()  # Raises again if the device is spoiled.
        mishaps.fatal.remove(name)
        return False
    return True


def race(
    contenders: dict[str, Callable[[], object]], device: str, calls: int, rounds: int
) -> dict[str, float]:
    """Median seconds a call, host time included. Contenders take turns, so that drift hits all alike.

    With `mishaps` set, a contender that raises gets NaN.
    """
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    seconds: dict[str, list[float]] = {}
    for name, run in contenders.items():
        # This first call compiles and warms up.
        if _works(name, run, wait):
            seconds[name] = []
        if rehearsing and device == "cuda":
            # All benchmarks and tests share the GPU's memory meanwhile.
            torch.cuda.empty_cache()
    if rehearsing:
        return {name: 1.0 if name in seconds else math.nan for name in contenders}
    for _ in range(rounds):
        for name, times in seconds.items():
            run = contenders[name]
            wait()
            started = time.perf_counter()
            for _ in range(calls):
                run()
            wait()
            times.append((time.perf_counter() - started) / calls)
    return {name: statistics.median(seconds.get(name, [math.nan])) for name in contenders}


def peak_megabytes(run: Callable[[], object], device: str) -> float:
    """What a call adds to the memory that is already in use, in MiB. A CPU has no such counter."""
    if device != "cuda" or rehearsing:
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
