"""Kills a rank that stays stopped. It does not answer torchrun's SIGTERM, and may have no peer to miss it."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator


def _watch(seconds: float, killed: set[int], done: threading.Event) -> None:
    deadlines: dict[int, float] = {}
    while not done.wait(0.2):
        # Without WEXITED, this leaves exit statuses to torchrun.
        with contextlib.suppress(ChildProcessError):
            while change := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
                if change.si_code == os.CLD_STOPPED:
                    deadlines[change.si_pid] = time.monotonic() + seconds
                else:
                    deadlines.pop(change.si_pid, None)
        for pid in [pid for pid, deadline in deadlines.items() if time.monotonic() > deadline]:
            del deadlines[pid]
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                # Raises unless the id is still that of a child of ours.
                os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG)
                killed.add(pid)
                os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def killing_stopped_ranks(seconds: float) -> Iterator[set[int]]:
    """Watches the children of this process. Yields a set that gets the ids of those that it kills."""
    killed, done = set[int](), threading.Event()
    if hasattr(os, "waitid"):
        threading.Thread(target=_watch, args=(seconds, killed, done), daemon=True).start()
    try:
        yield killed
    finally:
        done.set()
