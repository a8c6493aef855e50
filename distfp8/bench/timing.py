"""Times contenders against each other."""

import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch


@dataclass
class Failures:
    """The contenders that raised, for a run that goes on without them."""

    errors: dict[str, str] = field(default_factory=dict)
    # After these the device refused all work, so a new process must leave them out.
    fatal: list[str] = field(default_factory=list)


log = logging.getLogger(__name__)
_failures: ContextVar[Failures | None] = ContextVar("failures", default=None)
# Set in a process that is only there to compile: it calls each contender once, and times nothing.
rehearsing = False


@contextlib.contextmanager
def recording(failures: Failures) -> Iterator[None]:
    """Inside, a contender that raises gets NaN, and its traceback is logged at the level INFO."""
    token = _failures.set(failures)
    try:
        yield
    finally:
        _failures.reset(token)


def _works(name: str, run: Callable[[], object], wait: Callable[[], None]) -> bool:
    failures = _failures.get()
    if failures is None:
        run()
        return True
    if name in failures.fatal:
        return False
    try:
        run()
        wait()
    except Exception as error:
        log.info("%s did not run", name, exc_info=True)
        failures.errors[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        failures.fatal.append(name)
        wait()  # Raises again if the device is spoiled.
        failures.fatal.remove(name)
        return False
    return True


def race(
    contenders: dict[str, Callable[[], object]], device: str, calls: int, rounds: int
) -> dict[str, float]:
    """Median seconds a call, host time included. Contenders take turns, so that drift hits all alike."""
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
