"""Finds where NaN or inf first appeared. It runs once, at the first logged step that has any."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from distfp8.debug.stats.collector import Observation
from distfp8.debug.stats.reduction import world
from distfp8.parallel.collectives import gather_objects
from distfp8_kernels import tally

_BACKWARD = ("gradient", "dgrad", "wgrad")


class _Suspect(NamedTuple):
    """Sorts by the order in which things happened."""

    step: int
    microbatch: int
    backward: bool
    stage: int
    position: int
    rank: int
    message: str


def _own_first(observations: list[Observation], tallies: Tensor, stage: int) -> _Suspect | None:
    rank = world()[0]
    counts = tallies[:, tally.NANS : tally.INFS + 1].tolist()
    sightings: Counter[object] = Counter()
    for position, seen in enumerate(observations):
        microbatch = sightings[seen[:4]]
        sightings[seen[:4]] += 1
        nans, infs = counts[seen.row]
        if nans or infs:
            message = (
                f"First non-finite value: layer {seen.layer}, tensor {seen.tensor}, step {seen.step}, "
                f"rank {rank} ({nans:.0f} NaN, {infs:.0f} inf)"
            )
            backward = seen.tensor in _BACKWARD
            return _Suspect(
                seen.step, microbatch, backward, -stage if backward else stage, position, rank, message
            )
    return None


def first_non_finite(observations: list[Observation], tallies: Tensor, stage: int) -> str | None:
    """Collective. `stage` orders pipeline stages: the lowest rank with which this one shares a layer."""
    own = _own_first(observations, tallies, stage)
    suspects = gather_objects(own, None, tallies.device) if world()[1] > 1 else [own]
    first = min(filter(None, suspects), default=None)
    return None if first is None else first.message
