"""Tensor-parallel ranks compare each input shape that is new to them, without waiting for the device.

NCCL does not check that ranks pass equal sizes: it hangs, or mixes up their bytes. No collective can
carry the comparison, because a rank whose shape is not new would take it for the layer's own.
"""

import warnings
import weakref

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.checks.compare import check_equal, check_same, has_no_peers
from distfp8.checks.store import Mailbox, name_run, run_name

# One store serves the whole job, so batches of ever new lengths must not go on loading it.
_MOST_COMPARISONS = 256


class _Agreed:
    """The same on all ranks of a group."""

    def __init__(self) -> None:
        self.comparisons = 0
        self.shapes: set[tuple[str | None, tuple[int, ...]]] = set()
        self.modes: set[str | None] = set()
        self.last_mailbox: Mailbox | None = None


_agreed: "weakref.WeakKeyDictionary[ProcessGroup, _Agreed]" = weakref.WeakKeyDictionary()


def note_shape(shape: torch.Size, mode: str | None, group: ProcessGroup) -> None:
    """For a shape that all ranks have just compared in a collective."""
    _agreed.setdefault(group, _Agreed()).shapes.add((mode, shape[:-1]))


def check_shape(shape: torch.Size, mode: str | None, who: str, group: ProcessGroup) -> None:
    agreed, key = _agreed.get(group), (mode, shape[:-1])
    if agreed is None or key in agreed.shapes or agreed.comparisons == _MOST_COMPARISONS:
        return
    agreed.comparisons += 1
    mailbox = Mailbox(group, f"{run_name(group)}/shape/{agreed.comparisons}")
    mailbox.post(str(tuple(shape)))
    notes = mailbox.read() if mailbox.fills_soon() else _read_late(mailbox, shape, who, group)
    check_equal([{"input shape": note} for note in notes], who, group)
    agreed.shapes.add(key)
    if agreed.last_mailbox is not None:  # All have read it, or they would not have posted again.
        agreed.last_mailbox.withdraw()
    agreed.last_mailbox = mailbox


def compare_shape(shape: torch.Size, mode: str, who: str, group: ProcessGroup, device: torch.device) -> None:
    """For a caller with nothing else to compare: in a collective at its first call, then as `check_shape`."""
    if group in _agreed and mode in _agreed[group].modes:
        check_shape(shape, mode, who, group)
    elif not has_no_peers(group, device):
        check_same({"input shape": str(tuple(shape))}, who, group, device)
        name_run(group, device)
        note_shape(shape, mode, group)
        _agreed[group].modes.add(mode)


def _read_late(mailbox: Mailbox, shape: torch.Size, who: str, group: ProcessGroup) -> list[str]:
    """The others may only be slow. Or they wait in the layer's collective, and cannot be told."""
    ranks = dist.get_process_group_ranks(group)
    silent = [ranks[place] for place in mailbox.silent()]
    problem = (
        f"{who} seem to differ in input shape: rank {dist.get_rank()} has the new shape {tuple(shape)}, "
        f"and ranks {silent} have reported none"
    )
    if silent:
        warnings.warn(f"{problem}. Waiting for them until the group's time-out.", stacklevel=1)
    try:
        return mailbox.read()
    except RuntimeError as error:
        raise RuntimeError(problem) from error
