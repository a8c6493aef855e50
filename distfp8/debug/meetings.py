"""Lets ranks compare notes through the process group's store.

Unlike a collective, that needs no device, cannot be mistaken for another collective by a rank that is
elsewhere, and can tell who is missing.
"""

import contextlib
import datetime
import json
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from distfp8.debug.reduction import world

PATIENCE = datetime.timedelta(seconds=60)
_FAREWELL = datetime.timedelta(seconds=5)

_held: Counter[str] = Counter()


class Meeting:
    """All of `ranks` must hold the same meetings in the same order. `occasion` is for messages."""

    def __init__(self, occasion: str, ranks: list[int]) -> None:
        self.occasion, self.ranks = occasion, ranks
        name = f"distfp8/{occasion}/{hash(tuple(ranks))}"
        _held[name] += 1
        self._store = dist.PrefixStore(f"{name}/{_held[name]}", dist.distributed_c10d._get_default_store())

    def decide(self, note: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """The first rank judges everyone's notes, and all get its verdict. Both must fit in JSON."""
        self._store.set(str(world()[0]), json.dumps(note))
        if world()[0] == self.ranks[0]:
            keys = list(map(str, self.ranks))
            self._wait(keys)
            self._store.set("verdict", json.dumps(judge([json.loads(self._store.get(key)) for key in keys])))
        self._wait(["verdict"])
        return json.loads(self._store.get("verdict"))

    def part(self) -> None:
        """Before raising: the store may live in a rank's process, and the others need the verdict first."""
        with contextlib.suppress(RuntimeError):
            self._store.set(f"left/{world()[0]}", "")
            if world()[0] == 0:
                self._store.wait([f"left/{rank}" for rank in self.ranks], _FAREWELL)

    def _arrives(self, keys: list[str], timeout: datetime.timedelta) -> bool:
        with contextlib.suppress(RuntimeError):
            self._store.wait(keys, timeout)
            return True
        # If it was the connection that failed, this raises.
        return self._store.check(keys)

    def _absence(self) -> str:
        missing = [rank for rank in self.ranks if not self._store.check([str(rank)])]
        return f"ranks {missing} have not come to {self.occasion}, which all ranks must call"

    def _wait(self, keys: list[str]) -> None:
        limit = self._store.timeout  # type: ignore[attr-defined]
        if self._arrives(keys, min(PATIENCE, limit)):
            return
        if limit > PATIENCE:
            if world()[0] in self.ranks[:2]:
                print(f"distfp8: waiting: {self._absence()}", file=sys.stderr, flush=True)
            if self._arrives(keys, limit - PATIENCE):
                return
        raise RuntimeError(f"after {limit.total_seconds():g} s, {self._absence()}")
