"""The gap between paired runs, its 95% interval, and what that says about a limit."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# DeepSeek-V3's bound on the relative error of the loss under FP8.
LIMIT_PERCENT = 0.25


def _central_probability(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)) for Student's t, which is a finite sum."""
    odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total


def t_quantile(freedom: int) -> float:
    """95% of Student's t lies between this and its negative."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _central_probability(middle, freedom) < 0.95 else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


class Gap(NamedTuple):
    """In percent of the baseline's loss."""

    by_seed: list[float]

    @classmethod
    def between(cls, losses: Sequence[float], baselines: Sequence[float]) -> "Gap":
        return cls([100 * (loss / baseline - 1) for loss, baseline in zip(losses, baselines, strict=True)])

    @property
    def diverged(self) -> bool:
        return not all(map(math.isfinite, self.by_seed))

    @property
    def mean(self) -> float:
        return sum(self.by_seed) / len(self.by_seed)

    @property
    def std(self) -> float | None:
        return None if len(self.by_seed) < 2 or self.diverged else statistics.stdev(self.by_seed)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.std is None:
            return None
        margin = t_quantile(len(self.by_seed) - 1) * self.std / math.sqrt(len(self.by_seed))
        return self.mean - margin, self.mean + margin

    @property
    def verdict(self) -> str:
        """A loss below the baseline's is no harm, so only the interval's place against +0.25% counts."""
        if self.diverged:
            return "diverged"
        low, high = self.interval or (-math.inf, math.inf)
        return "within" if high < LIMIT_PERCENT else "over" if low > LIMIT_PERCENT else "unresolved"
