"""Lets ranks compare notes through a store.

Unlike a collective, that needs no device, cannot be mistaken for another collective by a rank that is
elsewhere, and can tell who is missing.
"""

import contextlib
import functools
import json
import sys
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from distfp8.debug.stats.reduction import world

PATIENCE = timedelta(seconds=60)
_FAREWELL = timedelta(seconds=5)


class AbsentRanks(RuntimeError):
    pass


class Meeting:
    """All of `ranks` must hold the same meetings in the same order. `occasion` is for messages.

    torchrun keeps its store over a restart, with all that the dead ranks wrote, and each machine counts
    restarts for itself. So each guest takes a random name, and the first rank invites it to a random `room`.
    Without a `store` and a `rank`, they are the process group's.
    """

    def __init__(
        self, occasion: str, ranks: list[int], store: dist.Store | None = None, rank: int | None = None
    ) -> None:
        self.occasion, self.ranks, self.rank = occasion, ranks, world()[0] if rank is None else rank
        store = dist.distributed_c10d._get_default_store() if store is None else store
        self._lobby = dist.PrefixStore(f"distfp8/{occasion}/{hash(tuple(ranks))}", store)
        self._name = uuid.uuid4().hex
        self.room = dist.PrefixStore(self._name, self._lobby)

    def decide(self, note: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """The first rank judges everyone's notes, and all get its verdict. Both must fit in JSON."""
        if self.rank != self.ranks[0]:
            self._enter()
        self.room.set(str(self.rank), json.dumps(note))
        if self.rank == self.ranks[0]:
            self._wait(self._invite_all, self._missing)
            notes = [json.loads(self.room.get(str(rank))) for rank in self.ranks]
            self.room.set("verdict", json.dumps(judge(notes)))
        self._wait(functools.partial(_arrives, self.room, "verdict"), self._missing)
        return json.loads(self.room.get("verdict"))

    def part(self) -> None:
        """Before raising: the store may live in a rank's process, and the others need the verdict first."""
        with contextlib.suppress(RuntimeError):
            self.room.set(f"left/{self.rank}", "")
            if self.rank == 0:
                self.room.wait([f"left/{rank}" for rank in self.ranks], _FAREWELL)

    def _enter(self) -> None:
        invitation = f"invitation/{self._name}"
        self._lobby.set(f"name/{self.rank}", self._name)
        self._wait(functools.partial(_arrives, self._lobby, invitation), lambda: self.ranks[:1])
        self.room = dist.PrefixStore(self._lobby.get(invitation).decode(), self._lobby)

    def _missing(self) -> list[int]:
        return [rank for rank in self.ranks if not self.room.check([str(rank)])]

    def _invite_all(self, timeout: timedelta) -> bool:
        started = time.monotonic()
        while missing := self._missing():
            waited = time.monotonic() - started
            if waited > timeout.total_seconds():
                return False
            for rank in missing:
                # The name may be an earlier one, until the rank replaces it.
                if self._lobby.check([f"name/{rank}"]):
                    self._lobby.set(f"invitation/{self._lobby.get(f'name/{rank}').decode()}", self._name)
            time.sleep(min(0.001 + waited / 10, 0.1))
        return True

    def _wait(self, happens_within: Callable[[timedelta], bool], missing: Callable[[], list[int]]) -> None:
        def absence() -> str:
            return f"ranks {missing()} have not come to {self.occasion}, which all ranks must reach"

        limit = self._lobby.timeout  # type: ignore[attr-defined]
        if happens_within(min(PATIENCE, limit)):
            return
        if limit > PATIENCE:
            if self.rank in self.ranks[:2]:
                print(f"distfp8: waiting: {absence()}", file=sys.stderr, flush=True)
            if happens_within(limit - PATIENCE):
                return
        raise AbsentRanks(f"after {limit.total_seconds():g} s, {absence()}")


def _arrives(store: dist.Store, key: str, timeout: timedelta) -> bool:
    with contextlib.suppress(RuntimeError):
        store.wait([key], timeout)
        return True
    # If it was the connection that failed, this raises.
    return store.check([key])
