"""Lets the ranks of a group find out which of their layers correspond."""

import contextlib
from collections import defaultdict
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

T = TypeVar("T")


class Entry(NamedTuple):
    """A layer. Those with the same description are told apart by the order in which they were built."""

    description: str
    has_run: bool


def gather_objects(value: T, group: ProcessGroup | None, device: torch.device) -> list[T]:
    """Every rank's `value`. This waits for the device, so it is for set-up only."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(values, value, group=group)
    return values


def ranks_by_value(ranks: list[int], values: list[str]) -> str:
    """For messages: who has what."""
    holders = defaultdict(list)
    for rank, value in zip(ranks, values, strict=True):
        holders[value].append(rank)
    return "; ".join(f"ranks {group}: {value}" for value, group in holders.items())


def roll_call(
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

    alike: dict[str, list[list[tuple[int, bool]]]] = defaultdict(lambda: [[] for _ in ranks])
    for position, (_, theirs) in enumerate(answers):
        for index, entry in enumerate(theirs):
            alike[entry.description][position].append((index, entry.has_run))

    common = []
    for description, built in alike.items():
        paired = built
        if len({len(layers) for layers in built}) > 1:
            # Some rank keeps layers of its own. Then only those that ran can be matched.
            paired = [[layer for layer in layers if layer[1]] for layers in built]
        if len({len(layers) for layers in paired}) > 1:
            counts = [f"built {len(a)}, ran {len(b)}" for a, b in zip(built, paired, strict=True)]
            raise RuntimeError(
                f"the ranks of the amax_reduction_group disagree about layer {description} "
                f"({ranks_by_value(ranks, counts)}). They must build the same layers, so the group "
                "cannot span pipeline stages. Naming the layers tells those of one shape apart."
            )
        for same in zip(*paired, strict=True):
            common.append((same[0][0], same[group.rank()][0], any(has_run for _, has_run in same)))
    return [(index, has_run) for _, index, has_run in sorted(common)]
