"""The `distfp8` command. Each subcommand adds its parser and sets `run`, which returns the exit status."""

import argparse
import gc
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from distfp8 import doctor
from distfp8.debug import report
from distfp8.debug.report.command import at_least_one
from distfp8.persistence.serving import FORMATS


def _train(options: argparse.Namespace) -> int:
    from distfp8.train.errors import exit_status
    from distfp8.train.launch.launcher import launch

    return exit_status(lambda: launch(options.arguments, options.nproc, options.prefer_tp))


def _add_train(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a GPT on this machine",
        usage="%(prog)s [-h] [--nproc N] [--prefer-tp N] [CONFIG] [key=value ...]",
        description="Trains a Llama-style GPT under torchrun. With no config it is a tiny model.",
        epilog="example: distfp8 train --nproc 2 parallel.tp=2 fp8.recipe=current train.steps=40",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--nproc",
        type=at_least_one,
        metavar="N",
        help="ranks to start (default: as many GPUs as the layout can use, or parallel.tp CPU ranks)",
    )
    parser.add_argument(
        "--prefer-tp",
        type=at_least_one,
        default=1,
        metavar="N",
        help="the TP size to use if parallel.tp is not set and the ranks allow it",
    )
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="CONFIG, key=value",
        help="a YAML file, then settings that replace its own",
    )
    parser.set_defaults(run=_train)


def _export(options: argparse.Namespace) -> int:
    from distfp8.config_files import ConfigError
    from distfp8.train.export import export_run

    try:
        with warnings.catch_warnings():
            # The report says the same.
            warnings.filterwarnings("ignore", "transformers (refuses|silently misreads)")
            print(export_run(options.source, options.out, options.format))
    except ConfigError as error:
        print(f"distfp8 export: {error}", file=sys.stderr)
        return 2
    return 0


def _add_export(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="write a run's model as a folder for transformers and vLLM",
        description="Writes the weights of a trainer's checkpoint, with its config and tokenizer.",
        epilog="example: distfp8 export runs/a exports/a --format compressed-tensors",
        allow_abbrev=False,
    )
    parser.add_argument("source", metavar="RUN", help="a run's folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a folder that is new or empty")
    parser.add_argument("--format", choices=FORMATS, default="fine-grained", help="default: %(default)s")
    parser.set_defaults(run=_export)


def _bench(options: argparse.Namespace) -> int:
    from distfp8.bench.commands import bench

    return bench(options.arguments, options.toy, options.experts)


def _tune(options: argparse.Namespace) -> int:
    from distfp8.bench.commands import tune

    return tune(options.out, options.toy)


def _add_bench_and_tune(commands: Any) -> None:
    bench = commands.add_parser(
        "bench",
        help="time each recipe on this GPU, and say which to pick",
        usage="%(prog)s [-h] [--toy] [--experts] [CONFIG] [key=value ...]",
        description="Times the linear layers of a trainer config under each recipe, beside bf16.",
        epilog="example: distfp8 bench model.hidden_size=4096 model.ffn_hidden_size=14336 train.seq_len=2048",
        allow_abbrev=False,
    )
    bench.add_argument("arguments", nargs="*", metavar="CONFIG, key=value", help="as for distfp8 train")
    bench.add_argument(
        "--experts", action="store_true", help="time DeepSeek-V3's and Qwen3's experts instead"
    )
    bench.set_defaults(run=_bench)
    tune = commands.add_parser(
        "tune",
        help="find this GPU's best tile sizes and GEMM routes",
        description="Times the candidates for each kernel. With DISTFP8_TUNING=FILE, a run takes the best.",
        allow_abbrev=False,
    )
    tune.add_argument("--out", required=True, metavar="FILE", help="where to write the tuning file")
    tune.set_defaults(run=_tune)
    for parser in (bench, tune):
        parser.add_argument(
            "--toy", action="store_true", help="tiny sizes under Triton's interpreter, with no GPU"
        )


def _add_report(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="name the layers and ranks where FP8 goes wrong",
        description="Reads the debugger's log, and names the worst layers and the ranks that stand apart.",
        allow_abbrev=False,
    )
    report.add_arguments(parser)
    parser.set_defaults(run=report.run)


def _add_doctor(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this installation and its kernels",
        description="Prints versions and what each recipe will run on, and checks every kernel.",
        allow_abbrev=False,
    )
    doctor.add_arguments(parser)
    parser.set_defaults(run=doctor.run)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        gc.freeze()  # The process is ours. Collecting among torch's imports would only delay its exit.
    parser = argparse.ArgumentParser(prog="distfp8", description="FP8 training for parallel transformers.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    _add_train(commands)
    _add_export(commands)
    _add_bench_and_tune(commands)
    _add_report(commands)
    _add_doctor(commands)
    # argparse takes only the first run of positionals, but `CONFIG --nproc 2 key=value` has two.
    options, rest = parser.parse_known_args(argv)
    unknown = [word for word in rest if word.startswith("-") or "arguments" not in options]
    if unknown:
        advice = "; a setting is written key=value, as in train.steps=3" * ("arguments" in options)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    if rest:
        options.arguments += rest
    try:
        return options.run(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
