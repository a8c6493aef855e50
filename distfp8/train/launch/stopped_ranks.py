"""Kills a rank that stays stopped. It does not answer torchrun's SIGTERM, and may have no peer to miss it."""

import contextlib
import os
import signal
import threading
import time
from typing import Self


class StoppedRankWatch:
    """Watches the children of this process. `killed` has the ids of those that it killed."""

    def __init__(self, seconds: float) -> None:
        self.killed: set[int] = set()
        self._seconds = seconds
        self._since: dict[int, float] = {}
        self._done = threading.Event()

    def __enter__(self) -> Self:
        if hasattr(os, "waitid"):
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(0.2):
            # Without WEXITED, this leaves exit statuses to torchrun.
            with contextlib.suppress(ChildProcessError):
                while change := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
                    if change.si_code == os.CLD_STOPPED:
                        self._since[change.si_pid] = time.monotonic()
                    else:
                        self._since.pop(change.si_pid, None)
            for pid in [
                pid for pid, since in self._since.items() if time.monotonic() - since > self._seconds
            ]:
                del self._since[pid]
                with contextlib.suppress(ChildProcessError, ProcessLookupError):
                    # Raises unless the id is still that of a child of ours.
                    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG)
                    self.killed.add(pid)
                    os.kill(pid, signal.SIGKILL)
