"""What a model in FP8 needs around each optimizer step."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn

from distfp8 import _compat, debug
from distfp8.linear import hooks
from distfp8.linear.state import LinearState, named_linear_states
from distfp8.loops.pretrained import save_without_scales
from distfp8.nn.convert import update_scales
from distfp8.nn.module import clear_weight_caches

# Of what an adapter adds to its tool's checkpoint. See docs/formats.md.
STATE_VERSION = 1


class TrainingSteps:
    """All ranks call each method together.

    Weights are cached only from a step's first forward pass to its end, and never for evaluation. So what a
    tool writes through `.data` between two steps cannot meet old bytes.
    """

    def __init__(self, model: nn.Module, world_size: int) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
        self.model = model
        # The tools save one rank's scales, so all ranks must have the same.
        self._group = dist.group.WORLD if world_size > 1 else None
        if not any(named_linear_states(model)):
            raise ValueError(f"{type(model).__name__} has no FP8 layer: call distfp8.convert on it first")
        save_without_scales(model)

    def cache_weights(self, enabled: bool) -> None:
        """It changes no result, and pays only if a step has several microbatches."""
        for _, state in named_linear_states(self.model):
            state.caches_weight = enabled and _can_keep_weight(state)
        clear_weight_caches(self.model)

    def end(self) -> None:
        for _, state in named_linear_states(self.model):
            state.forget_weight(until_next_pass=True)
        update_scales(self.model, self._group)
        debug.step()

    def resume_at(self, step: int) -> None:
        clear_weight_caches(self.model)
        if hooks.installed is not None:
            debug.initialize_training_step(step)


def _can_keep_weight(state: LinearState) -> bool:
    """Not if the user has sharded or offloaded it to save memory. The FP8 gather caches only a shard."""
    if _compat.is_under_fsdp(state.module()):
        return state.fp8_all_gather
    weight = state.scales.weight.parameter()
    return weight is not None and not weight.is_meta


def checked_flag(cache_weights: bool) -> bool:
    if not isinstance(cache_weights, bool):
        raise TypeError(f"cache_weights must be True or False, not {cache_weights!r}")
    return cache_weights


def checked_state(stored: Mapping[str, Any], place: str) -> Mapping[str, Any]:
    if stored.get("version") != STATE_VERSION:
        raise ValueError(
            f"{place} has version {stored.get('version')!r}, and this distfp8 reads version {STATE_VERSION}"
        )
    return stored
