"""Compares the settings of ranks, before a difference can hang a collective or mix up its bytes."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.parallel.collectives import gather_objects

Settings = dict[str, str]


def ranks_by_value(ranks: list[int], values: list[str]) -> str:
    """For messages: who has what."""
    holders = defaultdict(list)
    for rank, value in zip(ranks, values, strict=True):
        holders[value].append(rank)
    return "; ".join(f"ranks {group}: {value}" for value, group in holders.items())


def differences(ranks: list[int], settings: Sequence[Settings], absent: str = "none") -> list[str]:
    """Such as "dtype (ranks [0]: float32; ranks [1]: bfloat16)", for each setting that differs."""
    found = []
    for name in dict.fromkeys(name for theirs in settings for name in theirs):
        values = [theirs.get(name, absent) for theirs in settings]
        if len(set(values)) > 1:
            found.append(f"{name} ({ranks_by_value(ranks, values)})")
    return found


def check_equal(settings: Sequence[Settings], who: str, group: ProcessGroup) -> None:
    if found := differences(dist.get_process_group_ranks(group), settings):
        raise RuntimeError(f"{who} differ in {', and in '.join(found)}")


def is_simulated(group: ProcessGroup, device: torch.device) -> bool:
    """Whether no other rank would answer."""
    return device.type == "meta" or dist.get_backend(group) == "fake"


def check_same(settings: Settings, who: str, group: ProcessGroup, device: torch.device) -> None:
    """A collective that raises on every rank if `settings` differ. This waits for the device."""
    if is_simulated(group, device):
        return
    gathered = gather_objects(settings, group, device)
    if not all(isinstance(theirs, dict) for theirs in gathered):
        raise RuntimeError(f"{who} are at different points of the program")
    check_equal(gathered, who, group)
