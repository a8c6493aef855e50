"""Reads a log once. Memory grows with its series (one statistic of one tensor), not with its steps.

The experts of a layer share its series.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from distfp8.debug.expert_names import COUNT, TOKENS, layer_of
from distfp8.debug.output.reader import Record
from distfp8.debug.report.expert_load import ExpertLoad
from distfp8.debug.report.names import DELAYED, ERROR, OVERFLOW, UNDERFLOW, limit, model_order, parse_fp8
from distfp8.debug.report.series import Series
from distfp8.debug.report.spikes import Spike, SpikeFinder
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
    expert: int | None


@dataclass(slots=True)
class ScaleLog:
    """What is known of the scale of a dense tensor, or of one expert's."""

    cast_steps: int = 0
    start_up_steps: int = 0
    spikes: SpikeFinder = field(default_factory=SpikeFinder)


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
    # By expert, or under None.
    scales: dict[int | None, ScaleLog] = field(default_factory=dict)
    # Where ranks that should hold the same values did not. Its `measure` is the statistic that showed it.
    replicas: Series | None = None
    # Of a layer's token counts, which the log has as a tensor of their own.
    load: ExpertLoad | None = None

    @property
    def size(self) -> int:
        return len(self.freq)

    def first_spike(self) -> tuple[Spike, int | None] | None:
        """With its expert."""
        found = [(scale.spikes.found, expert) for expert, scale in self.scales.items() if scale.spikes.found]
        return min(found, key=lambda pair: pair[0].last, default=None)


class Summary:
    def __init__(self, records: Iterable[Record], max_series: float = math.inf) -> None:
        """Raises TooManySeries before it holds more than `max_series`."""
        self.tensors: dict[tuple[str, str], TensorLog] = {}
        self.timeline = Timeline()
        self.steps = 0
        self.whole: FullLog | None = None
        self._room = max_series
        for step, group in itertools.groupby(records, key=lambda record: record["step"]):
            self.steps += 1
            self.timeline.start_step(step)
            self._read_step(step, group)

    @functools.cached_property
    def layers(self) -> list[str]:
        return model_order(dict.fromkeys(layer for layer, _ in self.tensors))

    def _read_step(self, step: int, records: Iterable[Record]) -> None:
        dense: dict[tuple[str, str], dict[str, Record]] = {}
        tokens: dict[str, dict[int, float]] = {}
        for (_, tensor, expert), run in itertools.groupby(records, key=_owner):
            first = next(run)
            key = layer_of(first), tensor
            log = self.tensors.get(key) or self.tensors.setdefault(key, TensorLog(*key))
            # An expert's records stand together, so a step of thousands of experts need not be held.
            stats = dense.setdefault(key, {}) if expert is None else {}
            for record in itertools.chain([first], run):
                if record["stat"] not in log.freq:
                    log.freq[record["stat"]], self._room = 0, self._room - 1
                    if self._room < 0:
                        raise TooManySeries
                stats[record["stat"]] = record
            if expert is None:
                continue
            if tensor == TOKENS and COUNT in stats and 0 <= stats[COUNT]["value"] < math.inf:
                tokens.setdefault(log.layer, {})[expert] = stats.pop(COUNT)["value"]
            if stats:
                self._add(log, step, stats, expert)
        for key, stats in dense.items():
            self._add(self.tensors[key], step, stats, None)
        for layer, counts in tokens.items():
            log = self.tensors[layer, TOKENS]
            log.load = log.load or ExpertLoad()
            for name, value in log.load.add_step(counts).items():
                self.timeline.add((layer, TOKENS, name), value)

    def _add(self, log: TensorLog, step: int, stats: dict[str, Record], expert: int | None) -> None:
        scale = log.scales.get(expert) or log.scales.setdefault(expert, ScaleLog())
        # An expert's first cast comes with its first tokens, which may be long after step 0.
        is_new = expert is not None and not scale.cast_steps and self.timeline.spans[0][0] == 0
        starting = _is_start_up(scale, stats, step == 0 or is_new)
        # Data-parallel ranks may have one token of an expert or thousands, so their parts are not alike.
        compares_ranks = expert is None or log.tensor == "weight"
        finite, clipped, is_bad = None, False, False
        for stat, record in stats.items():
            value, fp8 = record["value"], parse_fp8(stat)
            measure = fp8.measure if fp8 else stat
            if "replicas" in record:
                log.replicas = log.replicas or Series(record["replicas"]["stat"], None)
                log.replicas.compare_replicas(step, record["replicas"], expert)
            log.freq[stat] = math.gcd(log.freq[stat], step)
            if _shows_non_finite(measure, value):
                finite, found = False, log.non_finite
                if found is None or ((found.step, found.expert) == (step, expert) and stat in _COUNTS):
                    log.non_finite = NonFinite(step, stat, value, _non_finite_rank(record), expert)
            elif finite is None and (measure in _SUMS or measure == "inf_count"):
                finite = True
            is_real = fp8 is not None and fp8.real
            if fp8 and is_real:
                log.preset_scale |= fp8.recipe == DELAYED
                clipped |= measure == OVERFLOW and value > 0
                if starting:
                    continue
            series = self._note(log, stat, measure, step, value, expert)
            if compares_ranks:
                series.compare_ranks(record)
            is_bad |= is_real and measure == UNDERFLOW and series.is_over(value)
            if fp8 and measure == "mse" and 0 <= value < math.inf:
                size, basis = _size(stats)
                log.unsized_error |= not basis
                if basis and size < math.inf:
                    error = 100 * math.sqrt(value) / size if size else 0.0
                    series = self._note(log, stat.replace("mse", ERROR), ERROR, step, error, expert, basis)
                    is_bad |= is_real and series.is_over(error)
        log.preset_scale |= clipped and bool(finite)
        if not starting:
            scale.spikes.add(step, *_amax_and_scale_inv(stats), is_bad, log.preset_scale)

    def _note(
        self,
        log: TensorLog,
        stat: str,
        measure: str,
        step: int,
        value: float,
        expert: int | None,
        basis: str = "",
    ) -> Series:
        series = log.series.get(stat)
        if series is None:
            series = log.series[stat] = Series(measure, limit(measure, log.tensor))
        if math.isfinite(value):
            series.add(step, value, basis, expert)
        self.timeline.add((log.layer, log.tensor, stat), value)
        return series


def _owner(record: Record) -> tuple[str, str, int | None]:
    return record["layer"], record["tensor"], record.get("expert")


def _amax_and_scale_inv(stats: dict[str, Record]) -> tuple[float | None, float | None]:
    sizes, scale_inv = [], None
    for stat, record in stats.items():
        if stat in _EXTREMES and math.isfinite(record["value"]):
            sizes.append(abs(record["value"]))
        elif (fp8 := parse_fp8(stat)) and fp8.real and fp8.measure.startswith("scale_inv"):
            scale_inv = record["value"]
    return max(sizes, default=None), scale_inv


def _is_start_up(scale: ScaleLog, stats: dict[str, Record], may_be_first: bool) -> bool:
    """Whether the cast has delayed scaling's first scale of 1. With no scale logged, whether it may have."""
    if scale.cast_steps > scale.start_up_steps or scale.start_up_steps == _MAX_START_UP_STEPS:
        return False
    real = [(fp8, record) for stat, record in stats.items() if (fp8 := parse_fp8(stat)) and fp8.real]
    if not real:
        return False
    values = [record["value"] for fp8, record in real if fp8.measure.startswith("scale_inv")]
    starting = all(value == 1 for value in values) if values else may_be_first
    scale.cast_steps += 1
    scale.start_up_steps += starting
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
