"""Picks out of a summary the casts that are bad, and the ranks and the experts that stand apart."""

from typing import NamedTuple

from distfp8.debug.config.targets import BACKWARD_TENSORS
from distfp8.debug.report.names import ERROR, OVERFLOW, UNDERFLOW, Fp8Stat, is_head, parse_fp8
from distfp8.debug.report.series import APART_RATIO, Gap, Series
from distfp8.debug.report.summary import Summary, TensorLog

MEASURES = (UNDERFLOW, OVERFLOW, ERROR)


class CastSeries(NamedTuple):
    """One measure of one tensor's cast."""

    log: TensorLog
    stat: Fp8Stat
    series: Series


class OutlierRank(NamedTuple):
    log: TensorLog
    stat: str
    series: Series
    gap: Gap

    @property
    def steps(self) -> int:
        return self.series.steps_apart[self.gap.rank]


def casts_of(log: TensorLog, measure: str) -> list[CastSeries]:
    """The real casts; or, if only prefixed statistics were logged, those."""
    logged = [
        CastSeries(log, fp8, series)
        for stat, series in log.series.items()
        if series.measure == measure and series.count and (fp8 := parse_fp8(stat))
    ]
    # The delayed prefix and no prefix are two names for one cast.
    real = {cast.stat.columnwise: cast for cast in logged if cast.stat.real}
    return list(real.values()) or logged


def outlier_rank(log: TensorLog) -> OutlierRank | None:
    if log.replicas is not None and log.replicas.gap is not None:
        return OutlierRank(log, log.replicas.measure, log.replicas, log.replicas.gap)
    # Each rank has other words of the vocabulary, and some are far more common.
    if log.tensor in ("gradient", "wgrad") and is_head(log.layer):
        return None
    # Ranks often differ in what a cast loses by chance, so that counts only where no size was logged.
    stats = [stat for stat in log.series if stat in APART_RATIO and not parse_fp8(stat)]
    stats = stats or [stat for stat in log.series if (fp8 := parse_fp8(stat)) and fp8.real]
    found = [OutlierRank(log, stat, log.series[stat], gap) for stat in stats if (gap := log.series[stat].gap)]
    preference = list(APART_RATIO)
    return min(found, key=lambda apart: preference.index(apart.series.measure), default=None)


class Findings:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self._position = {layer: index for index, layer in enumerate(summary.layers)}
        # In the order in which a step computes them, so that ties go to the cause and not to its effects.
        self.logs = sorted(summary.tensors.values(), key=self._time_in_step)
        self.has_fp8 = any(parse_fp8(stat) for log in self.logs for stat in log.freq)
        self.judged = any(casts_of(log, measure) for log in self.logs for measure in MEASURES)
        self.violations = sorted(
            (c for log in self.logs for m in MEASURES for c in casts_of(log, m) if c.series.steps_over),
            key=lambda cast: cast.series.first_over,
        )
        self.apart = sorted(
            filter(None, map(outlier_rank, self.logs)),
            key=lambda apart: (parse_fp8(apart.stat) is not None, -apart.gap.ratio),
        )
        self.spikes = sorted(
            ((log, *found) for log in self.logs if (found := log.first_spike())),
            key=lambda each: each[1].last,
        )
        self.non_finite = sorted(
            ((log, log.non_finite) for log in self.logs if log.non_finite), key=lambda pair: pair[1].step
        )
        self.balances = sorted(
            ((log, log.load.balance()) for log in self.logs if log.load),
            key=lambda pair: (-pair[1].flagged, -pair[1].loads[pair[1].busiest]),
        )
        self.unbalanced = [(log, balance) for log, balance in self.balances if balance.flagged]

    def worst(self, measure: str) -> list[CastSeries]:
        """By peak, as a multiple of the limit: a gradient's format is allowed more error."""
        casts = [cast for log in self.logs for cast in casts_of(log, measure)]
        return sorted(casts, key=lambda cast: -cast.series.peak / (cast.series.limit or 1))

    def largest(self) -> dict[str, list[TensorLog]]:
        """For each statistic, the tensors by its peak."""
        by_stat: dict[str, list[TensorLog]] = {}
        for log in self.logs:
            for stat, series in log.series.items():
                if series.count and series.measure != "mse":
                    by_stat.setdefault(stat, []).append(log)
        return {s: sorted(logs, key=lambda log: -abs(log.series[s].peak)) for s, logs in by_stat.items()}

    def _time_in_step(self, log: TensorLog) -> tuple[bool, int, bool]:
        backward, position = log.tensor in BACKWARD_TENSORS, self._position[log.layer]
        return backward, -position if backward else position, log.tensor in ("output", "dgrad", "wgrad")
