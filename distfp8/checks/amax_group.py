"""On the CPU, the ranks of an amax group make sure that all have come to the same reduction.

gloo ends the process if they have not. On a GPU the host runs ahead, and must not wait for other hosts.
"""

import contextlib
import warnings
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.checks.compare import has_no_peers
from distfp8.checks.layer_matching import ranks_by_value
from distfp8.checks.store import Mailbox, name_run, run_name

ALL_RANKS_RUN_IT = (
    "Every rank of an amax_reduction_group must run each pass that has gradients on, so validate under "
    "torch.no_grad()."
)
# The number of reductions so far, and the mailbox of the last.
_last: "weakref.WeakKeyDictionary[ProcessGroup, tuple[int, Mailbox | None]]" = weakref.WeakKeyDictionary()
_unchecked: list[ProcessGroup | None] = []


@contextlib.contextmanager
def unchecked(group: ProcessGroup | None) -> Iterator[None]:
    """For a program whose ranks always run the same passes."""
    _unchecked.append(group)
    try:
        yield
    finally:
        _unchecked.remove(group)


def check_in_step(where: str, group: ProcessGroup, device: torch.device) -> None:
    """Before a reduction over `group`. `where` is the pass that it belongs to."""
    if device.type != "cpu" or group in _unchecked or has_no_peers(group, device):
        return
    name_run(group, device)
    count, previous = _last.get(group, (0, None))
    mailbox, ranks = Mailbox(group, f"{run_name(group)}/amax/{count}"), dist.get_process_group_ranks(group)
    _last[group] = count + 1, mailbox
    mailbox.post(where)
    notes = mailbox.read() if mailbox.fills_soon() else _read_late(mailbox, where, ranks)
    if previous is not None:  # All have read it, or they would not have posted again.
        previous.withdraw()
    if len(set(notes)) > 1:
        found = ranks_by_value(ranks, notes)
        raise RuntimeError(f"the ranks are in different passes ({found}). {ALL_RANKS_RUN_IT}")


def _read_late(mailbox: Mailbox, where: str, ranks: list[int]) -> list[str]:
    """The others may only be slow."""
    silent = [ranks[place] for place in mailbox.silent()]
    problem = f"rank {dist.get_rank()} waits for the amax of ranks {silent} in {where}. {ALL_RANKS_RUN_IT}"
    if silent:
        warnings.warn(problem, stacklevel=1)
    try:
        return mailbox.read()
    except RuntimeError as error:
        raise RuntimeError(problem) from error
