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
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path

from harness.timing import Row, machine, table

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
    "delayed, TP=2, FP8 reduce-scatter": "fp8.recipe=delayed parallel.tp=2 parallel.fp8_reduce_scatter=true",
}
# 250 steps stay within the first epoch of the built-in text, and 18 batches cover its held-out part.
# At the trainer's own learning rate, three times this, chance moves a run more than FP8 does.
COMMON = (
    "train.steps=250 optim.lr=1e-3 optim.warmup_steps=25 eval.every=250 eval.batches=18 "
    "checkpoint.every=250 checkpoint.keep=1 debug.config=none"
)
SMOOTHING_STEPS = 10


def _ranks(name: str) -> int:
    return 2 if "parallel.tp=2" in VARIANTS[name] else 1


def run(out: Path, name: str, seed: int, settings: list[str], rank: int = 0, store: str = "") -> list[Row]:
    """One rank of a run, and its records. The trainer resumes, or finds the run finished."""
    import torch.distributed as dist

    from distfp8.train.model.world import join_process_group
    from distfp8.train.preflight import preflight
    from distfp8.train.resolve import resolve_config
    from distfp8.train.run.loop import train

    folder = out / "-".join([*name.replace(",", "").replace("=", "").split(), f"seed{seed}"])
    words = [*COMMON.split(), *settings, *VARIANTS[name].split(), f"train.seed={seed}", f"out_dir={folder}"]
    config, ranks, started = resolve_config(words), _ranks(name), time.perf_counter()
    corpus = preflight(config, ranks, ranks)
    for prefix in ("", "LOCAL_"):
        os.environ |= {f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(ranks)}
    join_process_group(config, dist.FileStore(store, ranks) if store else None)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            train(config, corpus)
        dist.barrier()
    finally:
        dist.destroy_process_group()
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if not rank:
        loss, seconds = records[-1]["val_loss"], time.perf_counter() - started
        print(f"seed {seed}, {name}: {loss:.4f} ({seconds:.0f} s)", file=sys.stderr, flush=True)
    return records


def run_all(options: argparse.Namespace, names: list[str]) -> dict[str, list[list[Row]]]:
    """Two processes of one thread each, because the number of threads changes the order of sums."""
    from distributed.two_ranks import process_pool

    curves, runs = {}, [(name, seed) for seed in range(options.seeds) for name in names]
    with tempfile.TemporaryDirectory() as stores, contextlib.ExitStack() as cleanup:
        pool = process_pool(2)
        cleanup.callback(pool.shutdown, cancel_futures=True)

        def start(name: str, seed: int, *rendezvous: object) -> Future[list[Row]]:
            return pool.submit(run, options.out, name, seed, options.settings, *rendezvous)

        for index, (name, seed) in enumerate(runs):
            if _ranks(name) == 2:
                both = [start(name, seed, rank, f"{stores}/{index}") for rank in range(2)]
                curves[name, seed], _ = (rank.result() for rank in both)
        alone = {key: start(*key) for key in runs if key not in curves}
        curves |= {key: future.result() for key, future in alone.items()}
    return {name: [curves[name, seed] for seed in range(options.seeds)] for name in names}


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
        "training_loss_by_seed": [[record["loss"] for record in curve] for curve in curves],
    }


def plot(results: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for index, result in enumerate(results):
        by_step = [statistics.fmean(values) for values in zip(*result["training_loss_by_seed"], strict=True)]
        starts = range(0, len(by_step), SMOOTHING_STEPS)
        means = [statistics.fmean(by_step[start : start + SMOOTHING_STEPS]) for start in starts]
        color = f"C{index - 1}" if index else "black"
        losses.plot(starts, means, color=color, linewidth=1, label=result["variant"])
        if index:
            by_seed = result["gap_percent_by_seed"]
            gaps.plot(by_seed, [result["variant"]] * len(by_seed), "o", color=color, alpha=0.5)
            gaps.plot(result["gap_percent"], result["variant"], "|", color=color, markersize=20, mew=2)
    losses.set(xlabel="step", ylabel="training loss (nats a token)", title="Mean over the seeds")
    losses.legend()
    gaps.axvline(0, color="black", linewidth=1)
    gaps.axvspan(-0.25, 0.25, color="0.92", zorder=0)
    gaps.set(xlabel="validation loss over high precision (%); grey is ±0.25", title="Each seed, and the mean")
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
    from distfp8.config_files import ConfigError
    from distfp8.train.config.arguments import parse_config, read_settings
    from distfp8.train.model.world import device_type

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
    try:
        curves = run_all(options, names)
    finally:
        if any(options.out.glob("*/metrics.jsonl")):
            record.write_text(json.dumps(settings))
    results = [summarize(name, curves[name], curves[BASELINE]) for name in names]
    report = {"machine": machine(device_type(common)), "settings": settings, "results": results}
    (options.out / "convergence.json").write_text(json.dumps(report, indent=1) + "\n")
    plot(results, options.out / "convergence.png")
    method = (
        f"The tiny model, {common.train.steps} steps at a learning rate of {common.optim.lr:g}. "
        "The gap is that of the last validation loss to high precision with the same seed."
    )
    print(table([report["machine"]]), method, table([_row(result) for result in results]), sep="\n\n")
    print(f"Wrote convergence.json and convergence.png in {options.out}", file=sys.stderr)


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
    from distfp8.train.errors import exit_status

    return exit_status(lambda: compare(options))


if __name__ == "__main__":
    sys.exit(main())
