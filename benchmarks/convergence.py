"""The validation loss of the default model under each recipe, against high precision with the same seed.

    python benchmarks/convergence.py [--out DIR] [--seeds N] [--variant NAME ...] [key=value ...]

Runs stay in the output folder, so the same command goes on where it was interrupted.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import math
import statistics
import sys
import time
from pathlib import Path

from timing import Row, machine, table, use_this_checkout

BASELINE = "high precision"
# Trainer settings. They come after the common ones and those of the command line.
VARIANTS = {
    BASELINE: "fp8.recipe=none",
    "delayed": "fp8.recipe=delayed",
    "current": "fp8.recipe=current",
    "rowwise": "fp8.recipe=rowwise",
    "rowwise, high-precision wgrad": "fp8.recipe=rowwise fp8.high_precision_wgrad=true",
    "blockwise": "fp8.recipe=blockwise",
    "mxfp8": "fp8.recipe=mxfp8",
    "delayed, FP8 activation input": "fp8.recipe=delayed fp8.cache_quantized_input=true",
}
# 250 steps stay within the first epoch of the built-in text, and 18 batches cover its held-out part.
COMMON = (
    "train.steps=250 optim.warmup_steps=25 eval.every=50 eval.batches=18 "
    "checkpoint.every=50 checkpoint.keep=1 debug.config=none"
)


def run(out: Path, name: str, seed: int, settings: list[str]) -> list[Row]:
    """The records that have a validation loss. The trainer resumes, or finds the run finished."""
    import torch.distributed as dist

    from distfp8.train.arguments import parse_config
    from distfp8.train.loop import train
    from distfp8.train.preflight import preflight
    from distfp8.train.world import join_process_group

    folder = out / "-".join([*name.replace(",", "").split(), f"seed{seed}"])
    words = [*COMMON.split(), *settings, *VARIANTS[name].split(), f"train.seed={seed}", f"out_dir={folder}"]
    config = parse_config(words)
    corpus = preflight(config, 1, 1)
    if not dist.is_initialized():
        join_process_group(config)
    with contextlib.redirect_stdout(io.StringIO()):
        train(config, corpus)
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "val_loss" in record]


def summarize(name: str, curves: list[list[Row]], baselines: list[list[Row]]) -> Row:
    """Seeds move the loss more than recipes do, so each run is compared with its own seed's baseline."""
    losses = [curve[-1]["val_loss"] for curve in curves]
    gaps = [100 * (loss / base[-1]["val_loss"] - 1) for loss, base in zip(losses, baselines, strict=True)]
    spread = statistics.stdev(gaps) if len(gaps) > 1 else None
    return {
        "variant": name,
        "settings": VARIANTS[name],
        "val_loss": statistics.fmean(losses),
        "val_loss_by_seed": losses,
        "gap_percent": statistics.fmean(gaps),
        "gap_percent_by_seed": gaps,
        "gap_percent_std": spread,
        "gap_percent_standard_error": spread and spread / math.sqrt(len(gaps)),
        "steps": [record["step"] + 1 for record in curves[0]],
        "curves": [[record["val_loss"] for record in curve] for curve in curves],
    }


def plot(results: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for index, result in enumerate(results):
        means = [statistics.fmean(values) for values in zip(*result["curves"], strict=True)]
        color = f"C{index - 1}" if index else "black"
        losses.plot(result["steps"], means, color=color, linewidth=1, marker=".", label=result["variant"])
        if index:
            by_seed = result["gap_percent_by_seed"]
            gaps.plot(by_seed, [result["variant"]] * len(by_seed), "o", color=color, alpha=0.5)
            gaps.plot(result["gap_percent"], result["variant"], "|", color=color, markersize=20, mew=2)
    losses.set(xlabel="step", ylabel="validation loss (nats a token)", title="Mean over the seeds")
    losses.legend()
    gaps.axvline(0, color="black", linewidth=1)
    gaps.axvspan(-0.25, 0.25, color="0.92", zorder=0)
    gaps.set(xlabel="final loss over high precision (%); grey is ±0.25", title="Each seed, and the mean")
    gaps.invert_yaxis()
    figure.savefig(file, dpi=120)


def _row(result: Row) -> Row:
    spread = result["gap_percent_std"]
    return {
        "Variant": result["variant"],
        "Validation loss": f"{result['val_loss']:.4f}",
        "Gap (%)": f"{result['gap_percent']:+.2f}",
        "Its standard deviation": "" if spread is None else f"{spread:.2f}",
        "By seed": ", ".join(f"{gap:+.2f}" for gap in result["gap_percent_by_seed"]),
    }


def compare(options: argparse.Namespace) -> None:
    import torch

    from distfp8.config_files import ConfigError
    from distfp8.train.arguments import parse_config, read_settings
    from distfp8.train.world import device_type

    names = list(dict.fromkeys([BASELINE, *options.variants]))
    ours = {"out_dir", "train.seed"}.union(*(read_settings(VARIANTS[name].split()) for name in names))
    if clashes := sorted(ours & set(read_settings(options.settings))):
        raise ConfigError(f"the benchmark sets {clashes[0]} itself")
    common = parse_config([*COMMON.split(), *options.settings])
    if not (common.eval.every and common.checkpoint.every):
        raise ConfigError("the benchmark needs eval.every and checkpoint.every above 0")
    # The trainer lets these change on a resume, but here old and new runs must be alike.
    settings, record = [*COMMON.split(), *options.settings], options.out / "settings.json"
    if record.exists() and json.loads(record.read_text()) != settings:
        raise ConfigError(f"{options.out} holds runs with the settings in {record}; choose another --out")
    # The number of threads changes the order of sums.
    torch.set_num_threads(1)
    curves: dict[str, list[list[Row]]] = {name: [] for name in names}
    for seed in range(options.seeds):
        for name in names:
            started = time.perf_counter()
            curves[name].append(run(options.out, name, seed, options.settings))
            record.write_text(json.dumps(settings))
            loss, seconds = curves[name][-1][-1]["val_loss"], time.perf_counter() - started
            print(f"seed {seed}, {name}: {loss:.4f} ({seconds:.0f} s)", file=sys.stderr, flush=True)
    results = [summarize(name, curves[name], curves[BASELINE]) for name in names]
    report = {"machine": machine(device_type(common)), "settings": settings, "results": results}
    (options.out / "convergence.json").write_text(json.dumps(report, indent=1) + "\n")
    plot(results, options.out / "convergence.png")
    print(table([_row(result) for result in results]))
    print(f"\nWrote convergence.json and convergence.png in {options.out}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/convergence"), help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--variant", dest="variants", action="append", choices=VARIANTS, help="default: all")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="trainer settings for all runs")
    options = parser.parse_intermixed_args()
    options.variants = options.variants or list(VARIANTS)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not importlib.util.find_spec("matplotlib"):
        parser.error("the plot needs matplotlib: pip install 'distfp8[plots]'")
    use_this_checkout()
    import torch.distributed as dist

    from distfp8.train.errors import exit_status

    status = exit_status(lambda: compare(options))
    if dist.is_initialized():
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
