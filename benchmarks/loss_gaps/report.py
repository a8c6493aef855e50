"""The results as data, as a table and as a picture."""

import statistics
from pathlib import Path

from harness.timing import Row
from loss_gaps.intervals import LIMIT_PERCENT, Gap
from loss_gaps.runs import finished
from loss_gaps.variants import GROUPS, VARIANTS

SMOOTHING_STEPS = 10


def _compared(runs: dict[int, Row], baselines: dict[int, Row]) -> Row:
    """Seeds move the loss more than FP8 does, so each run is compared with its own seed's baseline."""
    seeds = [seed for seed in runs if seed in baselines]
    if not seeds:
        return {}
    gap = Gap.between(*([side[seed]["val_loss"] for seed in seeds] for side in (runs, baselines)))
    return {
        "gap_percent": gap.mean,
        "gap_percent_by_seed": gap.by_seed,
        "gap_percent_std": gap.std,
        "gap_percent_interval": gap.interval,
        "verdict": gap.verdict,
    }


def summarize(out: Path, name: str, seeds: int) -> Row:
    variant, runs = VARIANTS[name], finished(out, name, seeds)
    losses = [run["val_loss"] for run in runs.values()]
    result = {
        "variant": name,
        "settings": variant.settings,
        "val_loss": statistics.fmean(losses),
        "val_loss_by_seed": losses,
    }
    if not variant.is_baseline:
        result |= {"baseline": variant.baseline} | _compared(runs, finished(out, variant.baseline, seeds))
    if variant.also_against and (second := _compared(runs, finished(out, variant.also_against, seeds))):
        result["also"] = {"baseline": variant.also_against} | second
    return result | {"training_loss_by_seed": [run["losses"] for run in runs.values()]}


def _gap_text(result: Row) -> str:
    interval = result["gap_percent_interval"]
    return f"{result['gap_percent']:+.2f}" + (f" ± {(interval[1] - interval[0]) / 2:.2f}" if interval else "")


def table_row(result: Row) -> Row:
    row = {
        "Variant": result["variant"],
        "Seeds": len(result["val_loss_by_seed"]),
        "Loss": f"{result['val_loss']:.4f}",
    }
    if "verdict" in result:
        row |= {"Gap (%)": _gap_text(result), f"Against {LIMIT_PERCENT}%": result["verdict"]}
    if "also" in result:
        row["Second gap (%)"] = f"{_gap_text(result['also'])} to {result['also']['baseline']}"
    return row


def plot(results: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, max(4, 1 + len(results) / 4)), layout="constrained")
    losses, gaps = figure.subplots(1, 2, width_ratios=(2, 3))
    colors = {name: f"C{index}" for index, group in enumerate(GROUPS.values()) for name in group}
    for result in results:
        name = result["variant"]
        if "verdict" not in result:
            steps = [statistics.fmean(step) for step in zip(*result["training_loss_by_seed"], strict=True)]
            starts = range(0, len(steps), SMOOTHING_STEPS)
            means = [statistics.fmean(steps[start : start + SMOOTHING_STEPS]) for start in starts]
            losses.plot(starts, means, color=colors[name], label=name)
            continue
        by_seed = result["gap_percent_by_seed"]
        gaps.plot(by_seed, [name] * len(by_seed), ".", color=colors[name], alpha=0.4)
        gaps.plot(result["gap_percent"], name, "|", color=colors[name], markersize=12, mew=2)
        if interval := result["gap_percent_interval"]:
            gaps.plot(interval, [name] * 2, color=colors[name], linewidth=2)
    losses.set(xlabel="step", ylabel="training loss (nats a token)", title="Baselines, mean over the seeds")
    losses.legend()
    gaps.axvline(0, color="black", linewidth=1)
    gaps.axvline(LIMIT_PERCENT, color="black", linewidth=1, linestyle="--")
    gaps.set(xlabel="validation loss over the baseline (%)", title="Each seed, the mean and its 95% interval")
    gaps.invert_yaxis()
    figure.savefig(file, dpi=120)
