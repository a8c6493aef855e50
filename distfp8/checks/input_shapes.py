"""Tensor-parallel ranks compare each input shape that is new to them, without waiting for the device.

NCCL does not check that ranks pass equal sizes: it hangs, or mixes up their bytes. No collective can
carry the comparison, because a rank whose shape is not new would take it for the layer's own.
"""

import warnings

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.checks.compare import check_equal, check_same, is_simulated
from distfp8.checks.store import agree_on_run_id, start_gather
from distfp8.parallel.group_state import group_state

# One store serves the whole job, so batches of ever new lengths must not go on loading it.
_MOST_COMPARISONS = 256


def add_known_shape(shape: torch.Size, mode: str, group: ProcessGroup, device: torch.device) -> None:
    """For a shape that all ranks have just compared in a collective."""
    agree_on_run_id(group, device)
    group_state(group).shapes.setdefault(mode, set()).add(shape[:-1])


def check_shape(shape: torch.Size, mode: str | None, who: str, group: ProcessGroup) -> None:
    state = group_state(group)
    is_known = shape[:-1] in state.shapes.get(mode, ())
    if is_known or not state.shapes or state.exchanges["shape"] == _MOST_COMPARISONS:
        return
    gather = start_gather("shape", {"input shape": str(tuple(shape))}, group)
    if late := gather.late_ranks():
        # They may only be slow. Or they wait in the layer's collective, and cannot be told.
        problem = (
            f"{who} seem to differ in input shape: rank {dist.get_rank()} has the new shape {tuple(shape)}, "
            f"and ranks {late} have reported none"
        )
        warnings.warn(f"{problem}. Waiting for them until the group's time-out.", stacklevel=1)
        gather.wait(problem)
    check_equal(gather.values(), who, group)
    state.shapes.setdefault(mode, set()).add(shape[:-1])


def compare_shape(shape: torch.Size, mode: str, who: str, group: ProcessGroup, device: torch.device) -> None:
    """For a caller with nothing else to compare: in a collective at its first call, then as `check_shape`."""
    if mode in group_state(group).shapes:
        check_shape(shape, mode, who, group)
    elif not is_simulated(group, device):
        check_same({"input shape": str(tuple(shape))}, who, group, device)
        add_known_shape(shape, mode, group, device)
