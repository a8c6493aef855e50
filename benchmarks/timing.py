"""Timing and tables for the benchmarks."""

import contextlib
import importlib.metadata
import math
import os
import platform
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT), str(ROOT / "kernels")]

Row = dict[str, Any]


def use_this_checkout() -> None:
    """Benchmarks run with nothing installed."""
    sys.path[:0] = SOURCES


@dataclass
class Mishaps:
    """The contenders that raised, for a run that goes on without them."""

    errors: dict[str, str] = field(default_factory=dict)
    # After these the device refused all work, so a new process must leave them out.
    fatal: list[str] = field(default_factory=list)


# gpu_check.py sets these. A rehearsal only compiles: it calls each contender once, and times nothing.
mishaps: Mishaps | None = None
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
        traceback.print_exc()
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
    import torch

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
    import torch

    if device != "cuda" or rehearsing:
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = re.search(r"model name\s*: (.*)", text)
    return (found[1] if found else platform.machine()) + " with AVX-512 BF16" * ("avx512_bf16" in text)


def machine(device: str) -> Row:
    import torch

    row = {"GPU": torch.cuda.get_device_name()} if device == "cuda" else {}
    row |= {"CPU": _processor(), "cores": os.cpu_count(), "python": platform.python_version()}
    row["torch"] = torch.__version__
    for package in ("triton", "torchao"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            row[package] = importlib.metadata.version(package)
    return row


def cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".removesuffix(".")
    return f"{value:,}" if type(value) is int and value >= 10**4 else str(value)


def table(rows: Sequence[Row]) -> str:
    """Markdown, with a column for each key."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
