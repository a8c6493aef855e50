"""Lets the ranks of a group find out which of their layers correspond."""

import warnings
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.checks.compare import ranks_by_value
from distfp8.parallel.collectives import gather_objects


class Entry(NamedTuple):
    """A layer. Those with the same description are told apart by the order in which they were built."""

    description: str
    has_run: bool
    is_copy: bool


# For each rank, its layers of one description, with their places in its list.
_Alike = list[list[tuple[int, Entry]]]


def _are_as_many(layers: _Alike) -> bool:
    return len({len(theirs) for theirs in layers}) == 1


def _paired(description: str, built: _Alike, ranks: list[int]) -> _Alike:
    """Leaves out layers that only some ranks have: first idle copies, such as an EMA, then all idle ones."""
    if _are_as_many(built):
        return built
    originals = [[(i, e) for i, e in theirs if e.has_run or not e.is_copy] for theirs in built]
    if _are_as_many(originals):
        return originals
    ran = [[(i, e) for i, e in theirs if e.has_run] for theirs in built]
    counts = ranks_by_value(ranks, [f"built {len(a)}, ran {len(b)}" for a, b in zip(built, ran, strict=True)])
    problem = f"the ranks of the amax_reduction_group disagree about layer {description} ({counts})"
    advice = "Naming the layers tells those of one shape apart."
    if not _are_as_many(ran):
        raise RuntimeError(
            f"{problem}. They must build the same layers, so the group cannot span pipeline stages. {advice}"
        )
    if 0 < len(ran[0]) < min(map(len, originals)):
        warnings.warn(f"{problem}. Those that ran are taken to be the same. {advice}", stacklevel=2)
    return ran


def match_layers(
    entries: list[Entry], recipe: str, group: ProcessGroup, device: torch.device
) -> list[tuple[int, bool]]:
    """The layers that all ranks have, in one order: (index into `entries`, whether any rank ran it).

    All ranks see the same answers, so a mismatch raises on all of them.
    """
    answers = gather_objects((recipe, entries), group, device)
    ranks = dist.get_process_group_ranks(group)
    recipes = [recipe for recipe, _ in answers]
    if len(set(recipes)) > 1:
        raise RuntimeError(f"the amax_reduction_group mixes recipes ({ranks_by_value(ranks, recipes)})")

    alike: dict[str, _Alike] = defaultdict(lambda: [[] for _ in ranks])
    for position, (_, theirs) in enumerate(answers):
        for index, entry in enumerate(theirs):
            alike[entry.description][position].append((index, entry))
    common = [
        (same[0][0], same[group.rank()][0], any(entry.has_run for _, entry in same))
        for description, built in alike.items()
        for same in zip(*_paired(description, built, ranks), strict=True)
    ]
    return [(index, has_run) for _, index, has_run in sorted(common)]
