"""All that this process remembers about a process group. It ends with the group."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed import ProcessGroup


@dataclass
class GroupState:
    # Prefixes the group's keys in its store, which outlives a restart with the keys of the earlier run.
    run_id: str = ""
    # How many values the ranks have exchanged through the store, by topic.
    exchanges: Counter[str] = field(default_factory=Counter)
    # What tensor-parallel ranks have found equal: recipes, and token dimensions by parallel mode.
    recipes: set[str] = field(default_factory=set)
    shapes: dict[str | None, set[torch.Size]] = field(default_factory=dict)
    # A `checks.replicas.Replicas`.
    replicas: Any = None
    # As an amax_reduction_group.
    amax_recipe_checked: bool = False
    checks_amax_passes: bool = True
    # Why symmetric memory does not apply on a device, or "".
    obstacles: dict[torch.device, str] = field(default_factory=dict)
    # For FSDP2's gather in FP8: how many weights take part, and those that share a reduction of their amax.
    gathered_weights: int = 0
    amax_buckets: dict[object, Any] = field(default_factory=dict)


GROUP_STATES: "weakref.WeakKeyDictionary[ProcessGroup, GroupState]" = weakref.WeakKeyDictionary()


def group_state(group: ProcessGroup) -> GroupState:
    try:
        return GROUP_STATES[group]
    except KeyError:
        return GROUP_STATES.setdefault(group, GroupState())
