"""Finds the sections that select no layer on any rank."""

import itertools

import torch.distributed as dist

from distfp8.debug.config import Section
from distfp8.debug.reduction import world

_checks = itertools.count()


def unmatched_sections(sections: list[Section], names: set[str]) -> list[Section]:
    """All ranks call this; rank 0 gets the answer.

    Another pipeline stage may have the layer. Ranks answer through the store, so that a step which logs
    nothing still takes no collective.
    """
    matched = [any(map(section.selects, names)) for section in sections]
    rank, size = world()
    if size > 1:
        store = dist.PrefixStore(
            f"distfp8/sections/{next(_checks)}", dist.distributed_c10d._get_default_store()
        )
        for index in itertools.compress(itertools.count(), matched):
            store.add(str(index), 1)
        if store.add("answers", 1) == size:
            store.set("complete", "")
        if rank != 0:
            return []
        store.wait(["complete"])
        matched = [store.add(str(index), 0) > 0 for index in range(len(sections))]
    return [section for section, found in zip(sections, matched, strict=True) if not found]
