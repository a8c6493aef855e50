"""Ranks leave each other notes in their group's store. Unlike a collective, it can be walked away from."""

import time
import uuid
import weakref
from collections.abc import Callable

import torch
from torch.distributed import ProcessGroup

from distfp8.parallel.collectives import gather_objects

# Seconds after which a missing note is no longer taken for ordinary lateness.
PATIENCE = 10.0
_runs: "weakref.WeakKeyDictionary[ProcessGroup, str]" = weakref.WeakKeyDictionary()


def name_run(group: ProcessGroup, device: torch.device) -> None:
    """A collective, once. A store outlives a restart, and then holds the notes of an earlier run."""
    if group not in _runs:
        _runs[group] = gather_objects(uuid.uuid4().hex, group, device)[0]


def run_name(group: ProcessGroup) -> str:
    return _runs[group]


def holds_soon(condition: Callable[[], bool]) -> bool:
    deadline, pause = time.monotonic() + PATIENCE, 1e-4
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return True


class Mailbox:
    """One note from each rank on `subject`."""

    def __init__(self, group: ProcessGroup, subject: str) -> None:
        self._store = group.get_group_store()
        self._keys = [f"distfp8/{subject}/{rank}" for rank in range(group.size())]
        self._own = self._keys[group.rank()]

    def post(self, note: str) -> None:
        self._store.set(self._own, note)

    def withdraw(self) -> None:
        self._store.delete_key(self._own)

    def fills_soon(self) -> bool:
        return holds_soon(lambda: self._store.check(self._keys))

    def silent(self) -> list[int]:
        """The places in the group of those who have posted nothing."""
        return [place for place, key in enumerate(self._keys) if not self._store.check([key])]

    def read(self) -> list[str]:
        """Waits for all notes, up to the store's time-out."""
        self._store.wait(self._keys)
        return [note.decode() for note in self._store.multi_get(self._keys)]
