"""Finds where NaN or inf first appeared. It runs once, at the first logged step that has any."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from distfp8.debug.stats.collector import Measurement
from distfp8.debug.stats.reduction import world
from distfp8.parallel.collectives import gather_objects
from distfp8_kernels import statistics_buffer

_BACKWARD = ("gradient", "dgrad", "wgrad")


class _Occurrence(NamedTuple):
    """Sorts by the order in which things happened."""

    step: int
    microbatch: int
    backward: bool
    stage: int
    position: int
    rank: int
    message: str


def _own_first(measurements: list[Measurement], accumulators: Tensor, stage: int) -> _Occurrence | None:
    rank = world()[0]
    counts = accumulators[:, statistics_buffer.NANS : statistics_buffer.INFS + 1].tolist()
    repeats: Counter[object] = Counter()
    for position, measurement in enumerate(measurements):
        microbatch = repeats[measurement[:4]]
        repeats[measurement[:4]] += 1
        nans, infs = counts[measurement.row]
        if nans or infs:
            message = (
                f"First non-finite value: layer {measurement.layer}, tensor {measurement.tensor}, "
                f"step {measurement.step}, rank {rank} ({nans:.0f} NaN, {infs:.0f} inf)"
            )
            backward = measurement.tensor in _BACKWARD
            return _Occurrence(
                measurement.step, microbatch, backward, -stage if backward else stage, position, rank, message
            )
    return None


def first_non_finite(measurements: list[Measurement], accumulators: Tensor, stage: int) -> str | None:
    """Collective. `stage` orders pipeline stages: the lowest rank with which this one shares a layer."""
    own = _own_first(measurements, accumulators, stage)
    occurrences = gather_objects(own, None, accumulators.device) if world()[1] > 1 else [own]
    first = min(filter(None, occurrences), default=None)
    return None if first is None else first.message
