"""Finds where NaN or inf first appeared. It runs once, at the first logged step that has any."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from distfp8.debug import world
from distfp8.debug.config.targets import BACKWARD_TENSORS
from distfp8.debug.expert_names import logged_name
from distfp8.debug.stats.collector import Measurement
from distfp8_kernels.statistics_buffer import INFS, NANS


class _Occurrence(NamedTuple):
    """Sorts by the order in which things happened."""

    step: int
    microbatch: int
    backward: bool
    stage: int
    turn: int
    position: int
    rank: int
    message: str


def first_non_finite(measurements: list[Measurement], accumulators: Tensor, stage: int) -> str | None:
    """Collective. `stage` orders pipeline stages: the lowest rank with which this one shares a layer."""
    counts = accumulators[:, NANS : INFS + 1].tolist()
    repeats: Counter[object] = Counter()
    own = None
    for position, measurement in enumerate(measurements):
        layer, tensor, _, step, expert = identity = measurement[:5]
        nans, infs = counts[measurement.row]
        if nans or infs:
            message = (
                f"First non-finite value: layer {logged_name(layer, expert)}, tensor {tensor}, step {step}, "
                f"rank {world.rank()} ({nans:.0f} NaN, {infs:.0f} inf)"
            )
            backward = tensor in BACKWARD_TENSORS
            order = -stage if backward else stage
            # An expert is not measured in the microbatches in which it has no tokens.
            microbatch = repeats[identity] if expert is None else measurement.turn.microbatch
            when = (step, microbatch, backward, order, measurement.turn.position, position)
            own = _Occurrence(*when, world.rank(), message)
            break
        repeats[identity] += 1
    first = min(filter(None, world.gather(own, accumulators.device)), default=None)
    return None if first is None else first.message
