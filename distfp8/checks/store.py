"""An all-gather of small values through a key-value store.

Unlike a collective, it needs no device, cannot be mistaken for another collective by a rank that is
elsewhere, can be given up, and can tell which ranks are missing.
"""

import contextlib
import json
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.parallel.collectives import gather_objects
from distfp8.parallel.group_state import group_state

# Seconds after which a missing rank is no longer taken to be merely slow.
PATIENCE = 10.0
START_UP_PATIENCE = 60.0


class MissingRanks(RuntimeError):
    pass


def poll(condition: Callable[[], bool], seconds: float) -> bool:
    """Whether `condition` holds within `seconds`."""
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(min(1e-4 + waited / 4, 0.2))
    return True


class StoreGather:
    """One value from each of `ranks`, which must fit in JSON."""

    def __init__(self, store: dist.Store, name: str, ranks: list[int], rank: int) -> None:
        self.ranks, self._store = ranks, store
        self.keys = [f"distfp8/{name}/{other}" for other in ranks]
        self.own_key = self.keys[ranks.index(rank)]

    @classmethod
    def in_group(cls, group: ProcessGroup, name: str) -> "StoreGather":
        return cls(group.get_group_store(), name, dist.get_process_group_ranks(group), dist.get_rank())

    def put(self, value: Any) -> None:
        self._store.set(self.own_key, json.dumps(value))

    def is_complete(self) -> bool:
        return self._store.check(self.keys)

    def missing_ranks(self) -> list[int]:
        return [rank for rank, key in zip(self.ranks, self.keys, strict=True) if not self._store.check([key])]

    def late_ranks(self) -> list[int]:
        """Those that are still missing after `PATIENCE`."""
        return [] if poll(self.is_complete, PATIENCE) else self.missing_ranks()

    def wait(self, problem: str) -> None:
        """Raises `problem` at the store's time-out."""
        try:
            self._store.wait(self.keys)
        except RuntimeError as error:
            raise MissingRanks(problem) from error

    def values(self) -> list[Any]:
        return [json.loads(value) for value in self._store.multi_get(self.keys)]


def agree_on_run_id(group: ProcessGroup, device: torch.device) -> None:
    """A collective, once for each group."""
    state = group_state(group)
    if not state.run_id:
        state.run_id = gather_objects(uuid.uuid4().hex, group, device)[0]


def start_gather(topic: str, value: Any, group: ProcessGroup) -> StoreGather:
    """The next in a series on `topic`, in which each rank reads one gather before it starts another."""
    state = group_state(group)
    state.exchanges[topic] += 1
    series, number = f"{state.run_id}/{topic}", state.exchanges[topic]
    # All ranks took part in the last one, so all have read the one before it.
    group.get_group_store().delete_key(StoreGather.in_group(group, f"{series}/{number - 2}").own_key)
    gather = StoreGather.in_group(group, f"{series}/{number}")
    gather.put(value)
    return gather


def store_all_reduce(
    value: Any,
    reduce: Callable[[list[Any]], Any],
    where: str,
    ranks: list[int],
    store: dist.Store | None = None,
    rank: int | None = None,
) -> Any:
    """All of `ranks` get what the first makes of their values. `where` names the caller in messages.

    It needs no run id, although torchrun keeps its store over a restart: the first rank deletes all values
    that it finds, ranks that are alive put theirs back, and each gets the result under a random key.
    Without a `store` and a `rank`, they are the default process group's.
    """
    if store is None or rank is None:
        assert dist.group.WORLD is not None
        store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
    gather = StoreGather(store, f"{where}/{hash(tuple(ranks))}", ranks, rank)
    reply_key = f"distfp8/reply/{uuid.uuid4().hex}"

    def has_reply() -> bool:
        # In this order, or a rank could put its value into the next reduction.
        was_deleted, replied = not store.check([gather.own_key]), store.check([reply_key])
        if was_deleted and not replied:
            gather.put([reply_key, value])
        return replied

    def absence() -> str:
        missing = gather.missing_ranks() or ranks[:1]
        return f"ranks {missing} have not come to {where}, which all ranks must reach"

    def wait_for(condition: Callable[[], bool]) -> None:
        limit = store.timeout.total_seconds()  # type: ignore[attr-defined]
        if poll(condition, min(limit, START_UP_PATIENCE)):
            return
        if limit > START_UP_PATIENCE and rank in ranks[:2]:
            print(f"distfp8: waiting: {absence()}", file=sys.stderr, flush=True)
        if not poll(condition, limit - START_UP_PATIENCE):
            raise MissingRanks(f"after {limit:g} s, {absence()}")

    if rank != ranks[0]:
        gather.put([reply_key, value])
        wait_for(has_reply)
        result = json.loads(store.get(reply_key))
        with contextlib.suppress(RuntimeError):  # The store may end as soon as it has heard this.
            store.delete_key(reply_key)
        return result

    for key in gather.keys:
        store.delete_key(key)
    gather.put([reply_key, value])
    wait_for(gather.is_complete)
    reply_keys, values = zip(*gather.values(), strict=True)
    result = reduce(list(values))
    for key in reply_keys[1:]:
        store.set(key, json.dumps(result))
    # The store may live in this process, which may be about to raise. The others need the result first.
    with contextlib.suppress(RuntimeError):
        poll(lambda: not any(store.check([key]) for key in reply_keys), PATIENCE)
    return result
