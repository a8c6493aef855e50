"""Decides, for each layer with a bad cast, between current scaling and high precision."""

from dataclasses import dataclass, field

from distfp8.debug.report.findings import CastSeries, Findings, outlier_rank
from distfp8.debug.report.names import (
    BLOCK_RECIPES,
    CURRENT,
    ERROR,
    GEMMS_OF,
    OVERFLOW,
    UNDERFLOW,
    Fp8Stat,
    parse_fp8,
)
from distfp8.debug.report.series import Series
from distfp8.debug.report.summary import TensorLog
from distfp8.debug.report.tables import describe_cast, describe_outlier, number

# How much better a what-if must be before more than the rounding of a scale is needed to explain it.
_MUCH_BETTER = {UNDERFLOW: 4.0, ERROR: 2.0}


@dataclass
class Remedy:
    layer: str
    high_precision: set[str] = field(default_factory=set)
    current_scaling: set[tuple[str, str]] = field(default_factory=set)
    evidence: list[str] = field(default_factory=list)


def remedies(findings: Findings) -> list[Remedy]:
    """One for each offending layer, the earliest offender first."""
    by_tensor: dict[tuple[str, str], list[CastSeries]] = {}
    for cast in findings.violations:
        if cast.log.tensor in GEMMS_OF:
            by_tensor.setdefault((cast.log.layer, cast.log.tensor), []).append(cast)

    result: dict[str, Remedy] = {}
    for (layer, tensor), casts in by_tensor.items():
        remedy, log = result.setdefault(layer, Remedy(layer)), casts[0].log
        remedy.evidence += [f"{tensor}: {describe_cast(cast)}" for cast in casts]
        if apart := outlier_rank(log):
            remedy.evidence.append(f"{tensor}: {describe_outlier(apart)}")
        gemms = {gemm for cast in casts for gemm in _gemms(cast)}
        if obstacle := _against_current_scaling(log, casts):
            remedy.high_precision |= gemms
            remedy.evidence.append(f"{tensor}: high precision, because {obstacle}")
            remedy.evidence += [f"{tensor}: {line}" for line in _block_recipes(log, casts)]
        else:
            remedy.current_scaling |= {(gemm, tensor) for gemm in gemms}
            remedy.evidence.append(
                f"{tensor}: current scaling, because its delayed or static scale does not fit it"
            )
    for remedy in result.values():
        remedy.current_scaling = {
            slot for slot in remedy.current_scaling if slot[0] not in remedy.high_precision
        }
    return list(result.values())


def _what_if(log: TensorLog, measure: str) -> Series | None:
    series = log.series.get(Fp8Stat(CURRENT, measure, False).name)
    return series if series and series.count else None


def _what_if_is_much_better(cast: CastSeries) -> bool:
    factor, what_if = _MUCH_BETTER.get(cast.stat.measure), _what_if(cast.log, cast.stat.measure)
    if factor is None or what_if is None or not cast.stat.real:
        return False
    # A what-if on a sparser schedule may simply have missed the bad steps.
    return what_if.count >= cast.series.count and what_if.peak * factor <= cast.series.peak


def _against_current_scaling(log: TensorLog, casts: list[CastSeries]) -> str | None:
    for measure in (UNDERFLOW, ERROR):
        what_if = _what_if(log, measure)
        if what_if and what_if.steps_over:
            return f"with current scaling {measure} still reaches {number(what_if.peak)}"
    # Under MixedScaling, the layer's other tensors say nothing about this one.
    if not (log.preset_scale or any(map(_what_if_is_much_better, casts))):
        return "the log does not show a delayed or static scale, which PerTensorScaling needs"
    clipped = any(series.measure == OVERFLOW and series.peak > 0 for series in log.series.values())
    # A current scale never clips. Error that comes with clipping or with curable underflow goes with them.
    cured = {OVERFLOW, *(cast.stat.measure for cast in casts if _what_if_is_much_better(cast))}
    if clipped or UNDERFLOW in cured:
        cured.add(ERROR)
    for cast in casts:
        if cast.stat.measure not in cured:
            return f"nothing shows that current scaling would lower {cast.stat.measure}"
    return None


def _block_recipes(log: TensorLog, casts: list[CastSeries]) -> list[str]:
    """What the what-ifs say of finer scales. A debug config cannot switch to them, so this is only advice."""
    # Scales from the tensor itself never clip.
    flagged = [cast for cast in casts if cast.stat.measure != OVERFLOW]
    if not flagged:
        return []
    logged = {fp8: series for stat, series in log.series.items() if (fp8 := parse_fp8(stat)) and series.count}
    if not any(fp8.recipe in BLOCK_RECIPES for fp8 in logged):
        stat = UNDERFLOW if any(cast.stat.measure == UNDERFLOW for cast in flagged) else "mse"
        names = ", ".join(f"{prefix}_{stat}" for prefix in BLOCK_RECIPES)
        return [f"to see whether finer scales would keep it in FP8, log {names}"]
    lines = []
    for prefix, recipe in BLOCK_RECIPES.items():
        what_ifs = {fp8: s for fp8, s in logged.items() if fp8.recipe == prefix and s.limit is not None}
        cures = [what_ifs.get(cast.stat._replace(recipe=prefix)) for cast in flagged]
        seen_as_often = all(s and s.count >= c.series.count for s, c in zip(cures, flagged, strict=True))
        if seen_as_often and not any(series.steps_over for series in what_ifs.values()):
            peaks = ", ".join(f"{fp8.name} {number(series.peak)}" for fp8, series in what_ifs.items())
            caveat = (
                "" if len({fp8.columnwise for fp8 in what_ifs}) == 2 else "; its other copy is not logged"
            )
            lines.append(f"{recipe} would keep it in FP8 and under the limits (peak {peaks}{caveat})")
    return lines


def _gemms(cast: CastSeries) -> tuple[str, ...]:
    rowwise, columnwise = GEMMS_OF[cast.log.tensor]
    if cast.stat.columnwise:
        return (columnwise,)
    judged_separately = cast.stat._replace(columnwise=True).name in cast.log.series
    return (rowwise,) if judged_separately else (rowwise, columnwise)
