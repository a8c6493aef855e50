"""How far FP8 and the optimizer's settings move the validation loss, with a 95% interval for each gap.

    python benchmarks/convergence.py [--group NAME ...] [--variant NAME ...] [--seeds N] [key=value ...]

Runs stay in the output folder, so the same command goes on where it was interrupted.
"""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

from harness.timing import machine, table

# isort: split
from distfp8.config_files import ConfigError
from distfp8.train.config.arguments import parse_config
from distfp8.train.errors import exit_status
from distfp8.train.model.world import device_type
from distfp8.train.preflight import preflight
from loss_gaps import report, runs
from loss_gaps.settings import SIZES, check_settings, common_settings, config_of
from loss_gaps.variants import GROUPS, VARIANTS, with_baselines


def _claim(out: Path, settings: list[str]) -> None:
    """Old and new runs must be alike."""
    record = out / "settings.json"
    if any(out.glob("*-seed*")) and record.exists() and json.loads(record.read_text()) != settings:
        raise ConfigError(f"{out} holds runs with the settings in {record}; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(settings))


def _check_runs(names: list[str], settings: list[str], out: Path) -> None:
    for name in names:
        variant = VARIANTS[name]
        if variant.torchao and not importlib.util.find_spec("torchao"):
            raise ConfigError(f"the variant {name!r} needs torchao: install it, or choose with --variant")
        corpus = preflight(config_of(name, 0, settings, out), variant.ranks, variant.ranks)
    train = corpus.config.train
    if (epochs := train.steps * train.global_batch_size * train.seq_len / corpus.train_size) > 1:
        print(f"A run reads its data {epochs:.1f} times, so overfitting may hide a gap", file=sys.stderr)


def compare(options: argparse.Namespace) -> None:
    out, seeds, device = options.out, options.seeds, device_type(parse_config(options.settings))
    names = with_baselines([*options.variants, *(name for group in options.groups for name in GROUPS[group])])
    check_settings(options.settings, names)
    settings = common_settings(options.size or ("large" if device == "cuda" else "small"), options.settings)
    _claim(out, settings)
    _check_runs(names, settings, out)
    runs.run_missing(out, names, seeds, settings, processes=1 if device == "cuda" else 2)

    results = [report.summarize(out, name, seeds) for name in VARIANTS if runs.finished(out, name, seeds)]
    hardware = machine(device)
    document = {"machine": hardware, "settings": settings, "results": results}
    (out / "convergence.json").write_text(json.dumps(document, indent=1) + "\n")
    report.plot(results, out / "convergence.png")
    print(table([hardware]), " ".join(settings), table(list(map(report.table_row, results))), sep="\n\n")
    print(f"Wrote convergence.json and convergence.png in {out}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/convergence"), help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--size", choices=SIZES, help="default: large on a GPU, else small")
    several = {"action": "append", "default": []}
    parser.add_argument("--group", dest="groups", choices=GROUPS, help="default: recipes", **several)
    parser.add_argument("--variant", dest="variants", choices=VARIANTS, metavar="NAME", **several)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="trainer settings for all runs")
    options = parser.parse_intermixed_args()
    if not (options.groups or options.variants):
        options.groups = ["recipes"]
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not importlib.util.find_spec("matplotlib"):
        parser.error("the plot needs matplotlib: pip install 'distfp8[plots]'")
    return exit_status(lambda: compare(options))


if __name__ == "__main__":
    sys.exit(main())
