"""What `distfp8 bench` and `distfp8 tune` do and print."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import distfp8_kernels as kernels
from distfp8.bench import experts, linears, timing, trainer_layers
from distfp8.bench.tables import cell, table
from distfp8.config_files import ConfigError
from distfp8.train.preflight import check_layout
from distfp8.train.resolve import resolve_config
from distfp8.train.run.tuning import checked_tuning

_TOY_NOTE = "Toy sizes under Triton's interpreter: the times mean nothing."
_COLUMNS = ("main_grad", "bf16 ms", "FP8 ms", "speed-up", "roofline", "of roofline")
_RATES = ("fprop TFLOP/s", "dgrad TFLOP/s", "wgrad TFLOP/s", "copy GB/s")


def _device(toy: bool) -> str:
    """Makes the Triton kernels run there."""
    if importlib.util.find_spec("triton") is None:
        raise ConfigError("it needs the triton package")
    if os.environ.get("DISTFP8_BACKEND", "") not in ("", "triton"):
        raise ConfigError("it times the Triton kernels, so unset DISTFP8_BACKEND")
    if toy:
        # Triton reads this when it is imported.
        if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
            raise ConfigError("--toy needs a process that has not imported triton without its interpreter")
        os.environ.update(TRITON_INTERPRET="1", DISTFP8_BACKEND="triton")
        return "cpu"
    supported, reason = kernels.fp8_support()
    if not supported:
        raise ConfigError(f"{reason}. --toy runs the same steps without a GPU.")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise ConfigError("it would time Triton's interpreter, so unset TRITON_INTERPRET")
    return "cuda"


def _exit_status(command: str, action: Callable[[], None], tolerates_failures: bool) -> int:
    """A contender that raises is named at the end, and the others go on."""
    failures = timing.Failures()
    try:
        with timing.recording(failures):
            action()
    except ConfigError as error:
        print(f"distfp8 {command}: {error}", file=sys.stderr)
        return 2
    except torch.OutOfMemoryError as error:
        print(f"distfp8 {command}: {str(error).partition('. ')[0]} at these sizes", file=sys.stderr)
        return 1
    finally:
        for name, error_text in failures.errors.items():
            print(f"distfp8 {command}: {name} did not run: {error_text}", file=sys.stderr)
    return int(bool(failures.errors) and not tolerates_failures)


def _print_line(first: str, cells: Sequence[str]) -> None:
    columns = (text.rjust(len(title)) for text, title in zip(cells, (*_COLUMNS, *_RATES), strict=True))
    print(first.ljust(19), *columns, sep="  ", flush=True)


def _print_setup(device: str, toy: bool) -> None:
    tuning = checked_tuning(torch.device(device))
    print(f"device  {_TOY_NOTE if toy else torch.cuda.get_device_name()}")
    print(f"tuning  {'built in' if tuning is None else tuning.path}")


def _bench(arguments: Sequence[str], toy: bool) -> None:
    config = resolve_config(arguments)
    check_layout(config, config.parallel.tp)
    if config.device == "cpu" and not toy:
        raise ConfigError("device=cpu has no FP8 units to time. --toy runs the same steps without a GPU.")
    device = _device(toy)
    shapes, recipes = trainer_layers.shapes_of(config), trainer_layers.recipes_of(config, device)
    main_grad = not config.parallel.fsdp
    sizes = ", ".join(f"{name} {shape.inputs}x{shape.outputs}" for name, shape in shapes.items())
    _print_setup(device, toy)
    print(f"layers  {sizes} on each of TP={config.parallel.tp} ranks, {shapes['qkv'].tokens:,} tokens")
    print("Forward and backward of the four together, without communication:\n")
    _print_line("recipe", (*_COLUMNS, *_RATES))
    speedups = {}
    shapes, effort = (linears.TOY_SHAPES, linears.TOY_EFFORT) if toy else (shapes, linears.Effort())
    for row in linears.measure(shapes, recipes, device, effort):
        if row["layer"] == linears.TOGETHER:
            texts = [cell(row[key]) for key in (*_COLUMNS[1:], *_RATES)]
            _print_line(row["recipe"], ["yes" if row["main_grad"] else "no", *texts])
            if row["main_grad"] == main_grad:
                speedups[row["recipe"]] = row["speed-up"]
    way = "adds into" if main_grad else "has no"
    print(f"\nRecipes other than {config.fp8.recipe} ran with none of the config's settings under fp8.")
    print(f"Pick {trainer_layers.pick(speedups)} for this config, which {way} main_grad.")


def _bench_experts(arguments: Sequence[str], toy: bool) -> None:
    if arguments:
        raise ConfigError("--experts has shapes of its own, and takes no config or setting")
    device = _device(toy)
    _print_setup(device, toy)
    print("Forward and backward of one rank's experts, without communication:\n", flush=True)
    shapes, effort = (experts.TOY_SHAPES, linears.TOY_EFFORT) if toy else (experts.SHAPES, linears.Effort())
    print(table(list(experts.measure(shapes, linears.native_recipes(device), device, effort))))


def bench(arguments: Sequence[str], toy: bool, of_experts: bool) -> int:
    action = _bench_experts if of_experts else _bench
    return _exit_status("bench", lambda: action(arguments, toy), tolerates_failures=False)


def _tune(out: Path, toy: bool) -> None:
    device = _device(toy)
    # The sweep starts from the built-in tunings, and the variable may well name the file that is to come.
    os.environ.pop("DISTFP8_TUNING", None)
    from distfp8.bench import sweep
    from distfp8_kernels.gpu.runtime.tuning_file import encode

    if out.is_dir():
        raise ConfigError(f"--out {out} is a folder")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # Before the minutes of work. An older file stays until the new one is whole.
        scratch = tempfile.TemporaryDirectory(dir=out.parent)
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}") from None
    with scratch as folder:
        print(_TOY_NOTE if toy else f"Tuning for {torch.cuda.get_device_name()}", flush=True)
        winners = {}
        for outcome in sweep.sweep(device, toy):
            winners[outcome.tuning] = outcome.winner
            print(f"{outcome.tuning:45}{outcome.winner} ({outcome.verdict})", flush=True)
        Path(folder, "new").write_text(encode(winners, torch.device(device)))
        Path(folder, "new").replace(out)
    print(f"\nWrote {out}. To use it, set DISTFP8_TUNING={out.absolute()}")


def tune(out: str, toy: bool) -> int:
    # A candidate may well be too large for a GPU.
    return _exit_status("tune", lambda: _tune(Path(out), toy), tolerates_failures=True)
