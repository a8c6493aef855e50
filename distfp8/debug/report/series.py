"""The running totals of one statistic of one tensor."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from distfp8.debug.output.reader import Record
from distfp8.debug.report.names import OVERFLOW, UNDERFLOW

# The ratio between two ranks at which one stands apart, for the statistics that can show it. Sizes come
# first: a shared scale makes the *other* ranks underflow, so only sizes are sure to point at the source.
APART_RATIO = {
    "cur_amax": 10.0,
    "max": 10.0,
    "min": 10.0,
    "std": 10.0,
    "l2_norm": 10.0,
    "l1_norm": 10.0,
    OVERFLOW: 10.0,
    "mse": 100.0,
    UNDERFLOW: 10.0,
}


class Gap(NamedTuple):
    """How far `rank` was from the rank at the other extreme, at one step."""

    ratio: float
    step: int
    rank: int
    value: float
    other_rank: int
    other_value: float


@dataclass(slots=True)
class Series:
    measure: str
    limit: float | None
    count: int = 0
    total: float = 0.0
    # The value of largest magnitude.
    peak: float = 0.0
    peak_step: int = 0
    # For the relative error: what it was relative to at its peak.
    peak_basis: str = ""
    steps_over: int = 0
    first_over: int = 0
    last_over: int | None = None
    # The widest gap between ranks, and how often each rank stood apart.
    gap: Gap | None = None
    steps_apart: Counter[int] = field(default_factory=Counter)

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, step: int, value: float, basis: str = "") -> None:
        self.count += 1
        self.total += value
        if self.count == 1 or abs(value) > abs(self.peak):
            self.peak, self.peak_step, self.peak_basis = value, step, basis
        if self.limit is not None and value > self.limit:
            if not self.steps_over:
                self.first_over = step
            self.steps_over, self.last_over = self.steps_over + 1, step

    def compare_ranks(self, record: Record) -> None:
        needed = APART_RATIO.get(self.measure)
        low, high = record["lowest"], record["highest"]
        if needed is None or low["rank"] == high["rank"]:
            return
        sign = 1
        if self.measure == "min":
            low, high, sign = high, low, -1
        small, large = sign * low["value"], sign * high["value"]
        if not (small >= 0 and large > (self.limit or 0) and large >= needed * small):
            return
        if small == 0 and self.limit is None:
            if self.measure in ("min", "max", "mse"):
                return
            # A part that is all zeros is the odd one, however ordinary the largest part is.
            low, high = high, low
        ratio = large / small if small else math.inf
        gap = Gap(ratio, record["step"], high["rank"], high["value"], low["rank"], low["value"])
        self.steps_apart[gap.rank] += 1
        if self.gap is None or (ratio, abs(gap.value)) > (self.gap.ratio, abs(self.gap.value)):
            self.gap = gap

    def compare_replicas(self, step: int, replicas: Record) -> None:
        """Any difference counts, and the first is the one to explain.

        Of ranks that agree, the log has the lowest. So the higher of these two is likelier to be alone.
        """
        other, odd = sorted((replicas["lowest"], replicas["highest"]), key=lambda end: end["rank"])
        self.gap = self.gap or Gap(math.inf, step, odd["rank"], odd["value"], other["rank"], other["value"])
        self.steps_apart[odd["rank"]] += 1
        self.count += 1
