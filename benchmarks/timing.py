"""Timing and tables for the benchmarks."""

import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT), str(ROOT / "kernels")]

Row = dict[str, Any]


def use_this_checkout() -> None:
    """Benchmarks run with nothing installed."""
    sys.path[:0] = SOURCES


def race(
    contenders: dict[str, Callable[[], object]], device: str, calls: int, rounds: int
) -> dict[str, float]:
    """Median seconds a call, host time included. Contenders take turns, so that drift hits all alike."""
    import torch

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            wait()
            started = time.perf_counter()
            for _ in range(calls):
                run()
            wait()
            seconds[name].append((time.perf_counter() - started) / calls)
    # The first round compiles and warms up.
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def machine(device: str) -> Row:
    import torch
    import triton

    name = torch.cuda.get_device_name() if device == "cuda" else f"CPU ({platform.machine()})"
    return {
        "device": name,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "python": platform.python_version(),
    }


def table(rows: Sequence[Row]) -> str:
    """Markdown, with a column for each key."""
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value: object) -> str:
        return (
            (f"{value:.0f}" if value >= 1000 else f"{value:.3g}") if isinstance(value, float) else str(value)
        )

    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
