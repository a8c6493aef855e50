"""The ranks of an amax_reduction_group must use one recipe and run the same passes."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from distfp8.checks import store
from distfp8.checks.compare import check_equal, is_simulated, ranks_by_value
from distfp8.parallel.group_state import GroupState, group_state

ALL_RANKS_RUN_IT = (
    "Every rank of an amax_reduction_group must run each pass that has gradients on, so validate under "
    "torch.no_grad()."
)


def check_amax_group(recipe: str, reduces: bool, group: ProcessGroup, device: torch.device) -> None:
    """Once for each group, because its ranks may skip layers and so reach later recipes in any order.

    Unless the recipe `reduces` over the group, the others may be pipeline stages that wait for this rank.
    """
    if is_simulated(group, device):
        return
    gather = store.StoreGather.in_group(group, "recipe")
    gather.put({"recipe": recipe})
    late = gather.late_ranks()
    if reduces or not late:
        gather.wait(f"ranks {late} of the amax_reduction_group have run no layer. {ALL_RANKS_RUN_IT}")
        if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")):
            # There is no run id without a collective, so a value may be that of a rank's predecessor.
            store.poll(lambda: all(theirs["recipe"] == recipe for theirs in gather.values()), store.PATIENCE)
        check_equal(gather.values(), "the ranks of the amax_reduction_group", group)
    group_state(group).amax_recipe_checked = True


def check_in_step(where: str, group: ProcessGroup, device: torch.device) -> None:
    """Before a reduction over `group`. `where` is the pass that it belongs to.

    gloo ends the process if the ranks are in different reductions. On a GPU there is no check, because the
    host runs ahead and must not wait for other hosts.
    """
    if device.type != "cpu" or not group_state(group).checks_amax_passes or is_simulated(group, device):
        return
    store.agree_on_run_id(group, device)
    gather = store.start_gather("amax", where, group)
    if late := gather.late_ranks():
        problem = f"rank {dist.get_rank()} waits for the amax of ranks {late} in {where}. {ALL_RANKS_RUN_IT}"
        warnings.warn(problem, stacklevel=1)
        gather.wait(problem)
    passes = gather.values()
    if len(set(passes)) > 1:
        found = ranks_by_value(gather.ranks, passes)
        raise RuntimeError(f"the ranks are in different passes ({found}). {ALL_RANKS_RUN_IT}")


@contextlib.contextmanager
def unchecked(group: ProcessGroup | None) -> Iterator[None]:
    """Turns `check_in_step` off, for a program whose ranks always run the same passes."""
    state = GroupState() if group is None else group_state(group)
    state.checks_amax_passes = False
    try:
        yield
    finally:
        state.checks_amax_passes = True
