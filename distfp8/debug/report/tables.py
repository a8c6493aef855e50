"""The report's sentences and tables as plain text, shared by the terminal and the page."""

from typing import NamedTuple

from distfp8.config_files import printable
from distfp8.debug.report.expert_load import BUSIEST, MIN_TOKENS, OVERLOAD, WINDOW, Balance
from distfp8.debug.report.findings import CastSeries, Findings, OutlierRank, outlier_rank
from distfp8.debug.report.names import ERROR, OVERFLOW, UNDERFLOW, counted, listed, of_experts
from distfp8.debug.report.summary import TensorLog

EXAMPLE_CONFIG = """\
fp8_statistics:
  enabled: true
  layers: {layer_types: [all]}
  transformer_engine:
    LogFp8TensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [underflows%, overflows%, mse, scale_inv_max]
    LogTensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [cur_amax, mean, std]"""


class Row(NamedTuple):
    layer: str
    stat: str
    cells: list[str]
    bad: bool


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[Row]


def number(value: float) -> str:
    return f"{value:.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"


def heading(findings: Findings) -> str:
    summary = findings.summary
    first, last = summary.timeline.spans[0][0], summary.timeline.spans[-1][1]
    layers, steps = counted(len(summary.layers), "layer"), counted(summary.steps, "logged step")
    text = f"{layers}, {steps} ({first} to {last})"
    if summary.whole is None:
        return text
    return f"the {len(summary.tensors):,} worst of {summary.whole.tensors:,} tensors: {text}"


def describe_cast(cast: CastSeries) -> str:
    series = cast.series
    return (
        f"{cast.stat.name}{of_experts(series.worst_experts())} above {series.limit:g} "
        f"at {series.steps_over} of {counted(series.count, 'step')}, "
        f"first at step {series.first_over}, peak {number(series.peak)} at step {series.peak_step}"
    )


def describe_outlier(apart: OutlierRank) -> str:
    gap = apart.gap
    return (
        f"rank {gap.rank} stands apart: {apart.stat}{of_experts([gap.expert])} {number(gap.value)} against "
        f"{number(gap.other_value)} on rank {gap.other_rank}, at step {gap.step}"
    )


def _place(log: TensorLog, expert: int | None = None) -> str:
    return printable(f"{log.layer} {log.tensor}{of_experts([expert])}")


def _evidence(findings: Findings, log: TensorLog) -> list[str]:
    lines = [f"  {describe_cast(cast)}" for cast in findings.violations if cast.log is log]
    apart = outlier_rank(log)
    return [*lines, f"  {describe_outlier(apart)}"] if apart else lines


def verdict(findings: Findings) -> list[str]:
    lines = []
    if findings.non_finite:
        log, found = findings.non_finite[0]
        rank = "" if found.rank is None else f", on rank {found.rank}"
        lines.append(f"First NaN or inf: {_place(log, found.expert)}, at step {found.step}{rank}.")
    if findings.violations:
        first = findings.violations[0]
        whole = findings.summary.whole
        tensors = whole.flagged if whole else len({id(cast.log) for cast in findings.violations})
        lines.append(f"{counted(tensors, 'tensor')} over a limit. The earliest is {_place(first.log)}:")
        lines += _evidence(findings, first.log)
        # A blip in the warm-up comes early, but is seldom what the reader is looking for.
        lasting = max(findings.violations, key=lambda cast: cast.series.steps_over)
        if lasting.log is not first.log:
            lines += [f"Most often over is {_place(lasting.log)}:", *_evidence(findings, lasting.log)]
    elif findings.judged:
        lines.append("No FP8 cast is over a limit.")
    elif findings.has_fp8:
        lines.append("No FP8 cast can be judged: that needs underflows%, overflows% or mse after start-up.")
    else:
        lines.append(
            "The log has no FP8 statistics. This debug config gives them, for layers that run in FP8:"
        )
        lines += [f"  {line}" for line in EXAMPLE_CONFIG.splitlines()]
    return lines + _spike(findings) + _replicas(findings) + _experts(findings)


def _spike(findings: Findings) -> list[str]:
    if not findings.spikes:
        return []
    log, (first, last, until), expert = findings.spikes[0]
    place = _place(log, expert)
    when = f"at step {first}" if first == last else f"between steps {first} and {last}"
    return [
        f"A spike {when} set the delayed scale of {place}, which was still too small at step {until}.",
        "  Call distfp8.reset_scales(model) after such a step, or shorten amax_history_len.",
    ]


def _replicas(findings: Findings) -> list[str]:
    differing = [apart for apart in findings.apart if apart.series is apart.log.replicas]
    if not differing:
        return []
    first = min(differing, key=lambda apart: apart.gap.step)
    return [
        f"The replicas of {counted(len(differing), 'weight')} differ. The earliest is {_place(first.log)}:",
        f"  {printable(describe_outlier(first))}",
    ]


def _experts(findings: Findings) -> list[str]:
    if not findings.unbalanced:
        is_judged = any(balance.is_judged for _, balance in findings.balances)
        return ["No expert is dead or overloaded."] if is_judged else []
    dead = sum(len(balance.dead) for _, balance in findings.unbalanced)
    overloaded = sum(len(balance.overloaded) for _, balance in findings.unbalanced)
    log, worst = findings.unbalanced[0]
    lines = [
        f"{counted(dead, 'dead expert')} and {overloaded:,} overloaded, in "
        f"{counted(len(findings.unbalanced), 'layer')}. The worst is {printable(log.layer)}:"
    ]
    if worst.dead:
        lines.append(f"  dead, with no tokens: {listed(worst.dead)}")
    if worst.overloaded:
        lines.append(
            f"  overloaded, with over {OVERLOAD:g} times the mean: {_loads(worst, worst.overloaded)}"
        )
    return lines


def _loads(balance: Balance, experts: list[int]) -> str:
    return listed([f"{expert} ({number(balance.loads[expert])}x)" for expert in experts])


def notes(findings: Findings) -> list[str]:
    lines = []
    if findings.summary.whole:
        lines.append("All tensors were judged, but only the worst are kept for the tables and the maps.")
    if any(scale.start_up_steps for log in findings.logs for scale in log.scales.values()):
        lines.append("Start-up casts are left out: delayed scaling begins with a scale of 1.")
    if any(log.unsized_error for log in findings.logs):
        lines.append(
            "mse alone cannot be judged. Log mean and std at the same steps to get a relative error."
        )
    if not all(balance.is_judged for _, balance in findings.balances):
        lines.append(
            f"Experts are not judged in a layer where they had under {MIN_TOKENS} tokens on average."
        )
    return lines


def tables(findings: Findings, top: int) -> list[Table]:
    unsized = [cast for cast in findings.worst("mse") if cast.log.unsized_error]
    every = [
        _non_finite(findings),
        _casts("Underflow: % of values flushed to zero", findings.worst(UNDERFLOW)),
        _casts("Overflow: % of values clipped", findings.worst(OVERFLOW)),
        _casts("Error: root of mse, as % of the tensor's size", findings.worst(ERROR)),
        _casts("Absolute mse: not comparable between tensors", unsized),
        _ranks(findings),
        _balances(findings),
    ]
    if not findings.judged:
        every += _other_statistics(findings)
    return [_shortened(table, top) for table in every if table is not None]


def _shortened(table: Table, top: int) -> Table:
    hidden = sum(row.bad for row in table.rows[top:])
    title = table.title + (f" ({hidden} more flagged)" if hidden else "")
    return Table(printable(title), table.columns, table.rows[:top])


def _row(log: TensorLog, stat: str, cells: list[str], bad: bool, qualifier: str = "") -> Row:
    return Row(log.layer, stat, [printable(c) for c in (log.layer, log.tensor + qualifier, *cells)], bad)


def _casts(title: str, casts: list[CastSeries]) -> Table | None:
    if not casts:
        return None
    measure, rows = casts[0].stat.measure, []
    for log, stat, series in casts:
        if series.peak <= 0:
            continue
        peak = number(series.peak) + (f"% of {series.peak_basis}" if series.peak_basis else "")
        cells = [peak, str(series.peak_step), number(series.mean)]
        if series.limit is not None:
            cells.append(f"{series.steps_over}/{series.count}")
        qualifier = ("" if stat.real else f" as {stat.recipe}") + (" columnwise" if stat.columnwise else "")
        qualifier += of_experts(series.worst_experts())
        rows.append(_row(log, stat.name, cells, series.steps_over > 0, qualifier))
    columns = ["layer", "tensor", "peak", "at step", "mean"]
    return Table(title, columns if measure == "mse" else [*columns, "over limit"], rows)


def _ranks(findings: Findings) -> Table:
    rows = []
    for apart in findings.apart:
        gap = apart.gap
        against = f"{number(gap.other_value)} (rank {gap.other_rank})"
        steps = f"{apart.steps}/{max(apart.series.count, apart.steps)}"
        cells = [str(gap.rank), f"{apart.stat} {number(gap.value)}", against, str(gap.step), steps]
        rows.append(_row(apart.log, apart.stat, cells, True, of_experts([gap.expert])))
    columns = ["layer", "tensor", "rank", "value", "against", "at step", "apart"]
    return Table("Ranks that stand apart", columns, rows)


def _balances(findings: Findings) -> Table | None:
    rows = []
    for log, balance in findings.balances:
        dead, overloaded = (listed(each) if each else "none" for each in (balance.dead, balance.overloaded))
        found = [dead, overloaded] if balance.is_judged else ["?", "?"]
        cells = [str(len(balance.loads)), number(balance.mean), *found, _loads(balance, [balance.busiest])]
        rows.append(Row(log.layer, BUSIEST, [printable(log.layer), *cells], balance.flagged > 0))
    columns = ["layer", "experts", "mean tokens", "dead", "overloaded", "busiest"]
    return Table(f"Experts, over the last {WINDOW} logged steps", columns, rows) if rows else None


def _non_finite(findings: Findings) -> Table | None:
    rows = []
    for log, found in findings.non_finite:
        rank = "?" if found.rank is None else str(found.rank)
        cells = [str(found.step), rank, f"{found.stat} {number(found.value)}"]
        rows.append(_row(log, found.stat, cells, True, of_experts([found.expert])))
    columns = ["layer", "tensor", "step", "rank", "seen as"]
    return Table("NaN and inf, earliest first", columns, rows) if rows else None


def _other_statistics(findings: Findings) -> list[Table]:
    result = []
    for stat, logs in findings.largest().items():
        rows = []
        for log in logs:
            series = log.series[stat]
            cells = [number(series.peak), str(series.peak_step), number(series.mean)]
            rows.append(_row(log, stat, cells, False, of_experts([series.peak_expert])))
        result.append(Table(f"Largest {stat}", ["layer", "tensor", "peak", "at step", "mean"], rows))
    return result
