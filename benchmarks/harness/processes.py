"""Starts the processes of a benchmark, and leaves none behind."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.timing import ROOT, SOURCES

# After an interrupt, pytest needs this long to write its report.
GRACE_SECONDS = 10
STOPPED = "stopped"
_running: set[subprocess.Popen[bytes]] = set()


def environment(**variables: str) -> dict[str, str]:
    """Makes this checkout importable, with nothing installed."""
    path = os.pathsep.join(filter(None, [*SOURCES, str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def run(
    command: Sequence[str], log: Path, seconds: float, errors: Path | None = None, **variables: str
) -> str:
    """Appends the output to `log`, or its stderr to `errors`. Returns what went wrong, if anything did."""
    if seconds < 1:
        return "no time was left"
    with log.open("a") as output, (errors or log).open("a") as error_output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment(PYTHONUNBUFFERED="1", **variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=error_output,
            start_new_session=True,
        )
    _running.add(process)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"{STOPPED} after {seconds:.0f} s"
    finally:
        _running.remove(process)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        # Takes its rank processes along.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return f"exit status {status}" if status else ""


def side_by_side(job: Callable[[Any], Any], items: Sequence[Any], at_once: int) -> list[Any]:
    """`map` for jobs that call `run`. Ctrl-C ends them, although they have sessions of their own."""
    with ThreadPoolExecutor(at_once) as pool:
        try:
            return list(pool.map(job, items))
        finally:
            for process in list(_running):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
