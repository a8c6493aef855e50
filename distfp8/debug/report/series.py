"""The running totals of one statistic of one tensor. Of a layer's experts, each step's worst counts."""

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
    expert: int | None = None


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
    peak_expert: int | None = None
    steps_over: int = 0
    first_over: int = 0
    last_over: int | None = None
    # The peak of each expert that has been over the limit.
    experts_over: dict[int, float] | None = None
    # The widest gap between ranks, and how often each rank stood apart.
    gap: Gap | None = None
    steps_apart: Counter[int] = field(default_factory=Counter)
    # The last step with its value, and the last at which ranks stood apart, with those.
    _step: int | None = None
    _value: float = 0.0
    _last_apart: tuple[int, set[int]] | None = None

    @property
    def mean(self) -> float:
        return self.total / self.count

    def add(self, step: int, value: float, basis: str = "", expert: int | None = None) -> None:
        if not self.count or abs(value) > abs(self.peak):
            self.peak, self.peak_step, self.peak_basis, self.peak_expert = value, step, basis, expert
        if expert is None or step != self._step:
            self.count, self.total, self._step, self._value = self.count + 1, self.total + value, step, value
        elif abs(value) > abs(self._value):
            self.total, self._value = self.total - self._value + value, value
        if not self.is_over(value):
            return
        if not self.steps_over:
            self.first_over = step
        self.steps_over += expert is None or step != self.last_over
        self.last_over = step
        if expert is not None:
            self.experts_over = self.experts_over or {}
            self.experts_over[expert] = max(value, self.experts_over.get(expert, value))

    def is_over(self, value: float) -> bool:
        return self.limit is not None and self.limit < value < math.inf

    def worst_experts(self) -> list[int]:
        """Those over the limit, the worst first; or else the one with the peak."""
        if self.experts_over:
            return sorted(self.experts_over, key=self.experts_over.__getitem__, reverse=True)
        return [] if self.peak_expert is None else [self.peak_expert]

    def _count_apart(self, gap: Gap) -> None:
        """A step counts once for a rank, however many of its experts show a gap."""
        if gap.expert is None or self._last_apart is None or self._last_apart[0] != gap.step:
            self._last_apart = gap.step, set()
        self.steps_apart[gap.rank] += gap.rank not in self._last_apart[1]
        self._last_apart[1].add(gap.rank)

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
        ends = high["rank"], high["value"], low["rank"], low["value"]
        gap = Gap(ratio, record["step"], *ends, record.get("expert"))
        self._count_apart(gap)
        if self.gap is None or (ratio, abs(gap.value)) > (self.gap.ratio, abs(self.gap.value)):
            self.gap = gap

    def compare_replicas(self, step: int, replicas: Record, expert: int | None) -> None:
        """Any difference counts, and the first is the one to explain.

        Of ranks that agree, the log has the lowest. So the higher of these two is likelier to be alone.
        """
        other, odd = sorted((replicas["lowest"], replicas["highest"]), key=lambda end: end["rank"])
        gap = Gap(math.inf, step, odd["rank"], odd["value"], other["rank"], other["value"], expert)
        self.gap = self.gap or gap
        self._count_apart(gap)
        self.count += expert is None or step != self._step
        self._step = step
