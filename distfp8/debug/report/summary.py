"""Reads a log once. Memory grows with its series (one statistic of one tensor), not with its steps."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from distfp8.debug.output.reader import Record
from distfp8.debug.report.names import DELAYED, ERROR, OVERFLOW, UNDERFLOW, limit, model_order, parse_fp8
from distfp8.debug.report.series import Series
from distfp8.debug.report.spikes import SpikeFinder
from distfp8.debug.report.timeline import Timeline

_COUNTS = ("nan_count", "inf_count")
# A NaN or an inf in the tensor shows in these, and nothing else makes them non-finite.
_SUMS = ("mean", "l1_norm", "l2_norm", "mse")
_EXTREMES = ("cur_amax", "min", "max")
# A gradient that underflowed to zero leaves the layers before it on scale 1 for another step.
_MAX_START_UP_STEPS = 3


class TooManySeries(Exception):
    pass


class FullLog(NamedTuple):
    """A log of which a summary has only a part: its tensors, and how many of them are over a limit."""

    tensors: int
    flagged: int


class NonFinite(NamedTuple):
    step: int
    stat: str
    value: float
    rank: int | None


@dataclass(slots=True)
class TensorLog:
    """All that the report keeps about one tensor of one layer."""

    layer: str
    tensor: str
    series: dict[str, Series] = field(default_factory=dict)
    # For each logged statistic, the greatest common divisor of its steps.
    freq: dict[str, int] = field(default_factory=dict)
    non_finite: NonFinite | None = None
    # Whether its scale is known to be delayed or static: only those clip finite values.
    preset_scale: bool = False
    # Whether some `mse` had no size logged at its step to be divided by.
    unsized_error: bool = False
    cast_steps: int = 0
    start_up_steps: int = 0
    spikes: SpikeFinder = field(default_factory=SpikeFinder)
    # Where ranks that should hold the same values did not. Its `measure` is the statistic that showed it.
    replicas: Series | None = None

    @property
    def size(self) -> int:
        return len(self.freq)


class Summary:
    def __init__(self, records: Iterable[Record], max_series: float = math.inf) -> None:
        """Raises TooManySeries before it holds more than `max_series`."""
        self.tensors: dict[tuple[str, str], TensorLog] = {}
        self.timeline = Timeline()
        self.steps = 0
        self.whole: FullLog | None = None
        room = max_series
        for step, group in itertools.groupby(records, key=lambda record: record["step"]):
            by_tensor: dict[tuple[str, str], dict[str, Record]] = {}
            for record in group:
                key, stat = (record["layer"], record["tensor"]), record["stat"]
                stats = by_tensor.setdefault(key, {})
                if stat not in stats and not (key in self.tensors and stat in self.tensors[key].freq):
                    room -= 1
                    if room < 0:
                        raise TooManySeries
                stats[stat] = record
            self.steps += 1
            self.timeline.start_step(step)
            for key, stats in by_tensor.items():
                if key not in self.tensors:
                    self.tensors[key] = TensorLog(*key)
                self._add(self.tensors[key], step, stats)

    @functools.cached_property
    def layers(self) -> list[str]:
        return model_order(dict.fromkeys(layer for layer, _ in self.tensors))

    def _add(self, log: TensorLog, step: int, stats: dict[str, Record]) -> None:
        starting = _is_start_up(log, step, stats)
        finite, clipped = None, False
        for stat, record in stats.items():
            value, fp8 = record["value"], parse_fp8(stat)
            measure = fp8.measure if fp8 else stat
            if "replicas" in record:
                log.replicas = log.replicas or Series(record["replicas"]["stat"], None)
                log.replicas.compare_replicas(step, record["replicas"])
            log.freq[stat] = math.gcd(log.freq.get(stat, 0), step)
            if _shows_non_finite(measure, value):
                finite = False
                if log.non_finite is None or (log.non_finite.step == step and stat in _COUNTS and value > 0):
                    log.non_finite = NonFinite(step, stat, value, _non_finite_rank(record))
            elif finite is None and (measure in _SUMS or measure == "inf_count"):
                finite = True
            if fp8 and fp8.real:
                log.preset_scale |= fp8.recipe == DELAYED
                clipped |= measure == OVERFLOW and value > 0
                if starting:
                    continue
            self._note(log, stat, measure, step, value).compare_ranks(record)
            if fp8 and measure == "mse" and 0 <= value < math.inf:
                size, basis = _size(stats)
                log.unsized_error |= not basis
                if basis and size < math.inf:
                    error = 100 * math.sqrt(value) / size if size else 0.0
                    self._note(log, stat.replace("mse", ERROR), ERROR, step, error, basis)
        log.preset_scale |= clipped and bool(finite)
        if not starting:
            _look_for_spike(log, step, stats)

    def _note(
        self, log: TensorLog, stat: str, measure: str, step: int, value: float, basis: str = ""
    ) -> Series:
        series = log.series.get(stat)
        if series is None:
            series = log.series[stat] = Series(measure, limit(measure, log.tensor))
        if math.isfinite(value):
            series.add(step, value, basis)
        self.timeline.add((log.layer, log.tensor, stat), value)
        return series


def _look_for_spike(log: TensorLog, step: int, stats: dict[str, Record]) -> None:
    sizes, scale_inv, is_bad = [], None, False
    for stat, record in stats.items():
        if stat in _EXTREMES and math.isfinite(record["value"]):
            sizes.append(abs(record["value"]))
        elif (fp8 := parse_fp8(stat)) and fp8.real and fp8.measure.startswith("scale_inv"):
            scale_inv = record["value"]
        elif fp8 and fp8.real and fp8.measure in (UNDERFLOW, "mse"):
            series = log.series.get(stat.replace("mse", ERROR))
            is_bad |= series is not None and series.last_over == step
    log.spikes.add(step, max(sizes, default=None), scale_inv, is_bad, log.preset_scale)


def _is_start_up(log: TensorLog, step: int, stats: dict[str, Record]) -> bool:
    """Whether the cast still has delayed scaling's first scale of 1. With no scale logged, that is step 0."""
    if log.cast_steps > log.start_up_steps or log.start_up_steps == _MAX_START_UP_STEPS:
        return False
    real = [(fp8, record) for stat, record in stats.items() if (fp8 := parse_fp8(stat)) and fp8.real]
    if not real:
        return False
    scales = [record["value"] for fp8, record in real if fp8.measure.startswith("scale_inv")]
    starting = all(scale == 1 for scale in scales) if scales else step == 0
    log.cast_steps += 1
    log.start_up_steps += starting
    return starting


def _size(stats: dict[str, Record]) -> tuple[float, str]:
    """The best measure of the tensor's size at one step, and its name."""
    if "std" in stats and "mean" in stats:
        return math.hypot(stats["std"]["value"], stats["mean"]["value"]), "rms"
    for stat in ("std", "cur_amax"):
        if stat in stats:
            return stats[stat]["value"], stat
    return 0.0, ""


def _shows_non_finite(measure: str, value: float) -> bool:
    if measure in _COUNTS:
        return value > 0
    return not math.isfinite(value) and (measure in _SUMS or measure in _EXTREMES)


def _non_finite_rank(record: Record) -> int | None:
    for part in (record["highest"], record["lowest"]):
        if record["stat"] in _COUNTS or not math.isfinite(part["value"]):
            return int(part["rank"])
    return None
