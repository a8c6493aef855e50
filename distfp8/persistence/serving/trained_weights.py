"""Which weights of a model run in FP8, and whether a format can hold the very bytes that they run in."""

from typing import NamedTuple

import torch
from torch import nn

from distfp8 import _compat
from distfp8.linear.state import LinearState
from distfp8.persistence.inventory import Inventory, LocalTensor
from distfp8.persistence.serving.formats import FP8_FORMATS, Fp8Format
from distfp8.quantization.plan import Cast, Plan, Reach
from distfp8_kernels import PLAIN_RULE, ScaleRule

SPLIT_BLOCKS = "a shard or a part of a fused weight ends inside a block"


class TrainedWeight(NamedTuple):
    # What the export casts with.
    rule: ScaleRule = PLAIN_RULE
    # What FSDP2 rounds the weight to before the layer casts it.
    dtype: torch.dtype | None = None
    # Why that gives other bytes than the forward pass has, or "" if it gives the same.
    difference: str = ""
    # Why it cannot be stored in FP8.
    obstacle: str = ""


def _tp_splits_blocks(state: LinearState, held: LocalTensor, cast: Cast) -> bool:
    """Whether tensor-parallel ranks scale their parts of one block separately."""
    layout = state.identity.layout
    axis = layout.split_axes.get("weight")
    if axis is not None and cast.block[axis] is None:
        return cast.reach < Reach.TP
    if not _compat.is_under_fsdp(state.module()):
        sides = zip(cast.block, held.placement.ranges[-2:], strict=True)
        return any(start % side for side, ranges in sides if side for start, _ in ranges)
    if axis is None:
        return False
    # The ranges also have FSDP2's cuts, which change no byte.
    sections = layout.size * getattr(held.owner, "partition_stride", 1)
    sizes = getattr(held.owner, "partition_sizes", None) or [held.placement.shape[axis - 2] // sections]
    return any(size % cast.block[axis] for size in sizes)


def _difference(state: LinearState, held: LocalTensor, plan: Plan, format: Fp8Format) -> str:
    if format.rule_of(plan) is None:
        fitting = [name for name, other in FP8_FORMATS.items() if other.rule_of(plan) is not None]
        advice = f' (the format "{fitting[0]}" has its blocks)' if fitting else ""
        return f"the recipe casts them in another way than the format does{advice}"
    assert isinstance(plan.fprop.right, Cast)
    is_fused = state.identity.experts is None and len(state.parameters()) > 1
    is_ragged = held.placement.shape[-2] % (format.block.rows or 1)
    return (
        SPLIT_BLOCKS if (is_fused and is_ragged) or _tp_splits_blocks(state, held, plan.fprop.right) else ""
    )


def _is_conv1d(module: nn.Module | None) -> bool:
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__)


def trained_weights(inventory: Inventory, format: Fp8Format) -> dict[str, TrainedWeight]:
    """Those of this rank, by the inventory's names."""
    names = {(name.rpartition(".")[0], held.owner): name for name, held in inventory.tensors.items()}
    found = {}
    for path, state in inventory.linear_states.items():
        module, layer = state.module(), state.identity
        assert module is not None
        if len(getattr(module, "_linear_states", ())) > 1:
            path = path.rpartition(".")[0]
        if _is_conv1d(module):
            found[f"{path}.weight".lstrip(".")] = TrainedWeight(obstacle="no loader quantizes a Conv1D")
            continue
        recipe = state.recipe or (state.own_scope and state.own_scope.recipe)
        plan = layer.own_plan(recipe, layer.name) if recipe else None
        if plan is not None and plan.fprop.right is None:
            continue
        # A layer that is handed its weight in each call has none of its own.
        for name in filter(None, (names.get((path, parameter)) for parameter in state.parameters())):
            if plan is None:
                found[name] = TrainedWeight(difference="they have not run in FP8 since they were built")
            else:
                difference = _difference(state, inventory.tensors[name], plan, format)
                found[name] = TrainedWeight(
                    format.rule_of(plan) or PLAIN_RULE, _compat.fsdp_param_dtype(module), difference
                )
    return found
