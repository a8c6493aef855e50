"""Ranks compare their settings once, before a difference can hang a collective or mix up its bytes."""

import os
import weakref

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.checks.layer_matching import ranks_by_value
from distfp8.checks.store import Mailbox, holds_soon
from distfp8.parallel.collectives import gather_objects

Settings = dict[str, str]

# A schedule of static scales has no end of recipes. All ranks forget at the same time.
_RECIPES_REMEMBERED = 64
_recipes: "weakref.WeakKeyDictionary[ProcessGroup, set[str]]" = weakref.WeakKeyDictionary()
_amax_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


def has_no_peers(group: ProcessGroup, device: torch.device) -> bool:
    return device.type == "meta" or dist.get_backend(group) == "fake"


def check_same(settings: Settings, who: str, group: ProcessGroup, device: torch.device) -> None:
    """Raises on every rank if `settings` differ. This waits for the device."""
    if has_no_peers(group, device):
        return
    answers = gather_objects(settings, group, device)
    if not all(isinstance(answer, dict) for answer in answers):
        raise RuntimeError(f"{who} are at different points of the program")
    check_equal(answers, who, group)


def check_equal(answers: list[Settings], who: str, group: ProcessGroup) -> None:
    ranks = dist.get_process_group_ranks(group)
    differences = [
        f"{name} ({ranks_by_value(ranks, values)})"
        for name in dict.fromkeys(name for answer in answers for name in answer)
        if len(set(values := [answer.get(name, "none") for answer in answers])) > 1
    ]
    if differences:
        raise RuntimeError(f"{who} differ in {', and in '.join(differences)}")


def has_agreed_on(recipe: str, group: ProcessGroup) -> bool:
    return recipe in _recipes.get(group, ())


def note_agreement(recipe: str, group: ProcessGroup) -> None:
    known = _recipes.setdefault(group, set())
    if len(known) == _RECIPES_REMEMBERED:
        known.clear()
    known.add(recipe)


def is_new_amax_group(group: ProcessGroup) -> bool:
    return group not in _amax_groups


def check_amax_group(recipe: str, reduces: bool, group: ProcessGroup, device: torch.device) -> None:
    """Once for each group, because its ranks may skip layers and so meet later recipes in any order.

    Unless the recipe `reduces` over the group, the others may be pipeline stages that wait for this rank.
    """
    if has_no_peers(group, device):
        return
    mailbox = Mailbox(group, "recipe")
    mailbox.post(recipe)
    if reduces or mailbox.fills_soon():
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")):
            # torchrun keeps its store over a restart, so a note may be that of a rank's predecessor.
            holds_soon(lambda: len(set(mailbox.read())) == 1)
        answers = [{"recipe": note} for note in mailbox.read()]
        check_equal(answers, "the ranks of the amax_reduction_group", group)
    _amax_groups.add(group)
