"""Runs the GPU tests and benchmarks past any failure, and writes results.md, results.json and log.txt.

It installs nothing. Each part is a process of its own, because one CUDA error spoils a process for good.
There are two rounds: what matters most, and then the rest. In each, the tests run side by side, along with a
rehearsal of each benchmark that fills the compilers' caches. Then each benchmark has the GPU to itself.
"""

import argparse
import importlib.util
import os
import signal
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from harness import gpu_outcomes, processes
from harness.gpu_results import Results, outcomes_file, overview, saved_rows
from harness.timing import ROOT, Row, machine

# name: (paths, the tests among them that --toy runs, which show that the check itself works)
TESTS = {
    "doctor": (["tests/test_doctor.py"], None),
    "training": (["tests/test_short_training.py"], None),
    "linear": (["tests/linear/test_linear.py", "tests/linear/test_microbatches.py"], None),
    "recipes, convert": (["tests/linear/test_recipes.py", "tests/convert/test_convert.py"], None),
    "loss": (["tests/modules/test_cross_entropy.py"], "mean_of_no_tokens"),
    "NCCL": (["tests/test_nccl.py", "tests/test_compat.py"], None),
    "scales, recompute, no host synchronization": (
        [f"tests/linear/test_{name}.py" for name in ("delayed", "recompute", "costs", "quantizers")],
        None,
    ),
    "custom recipes, FP8 inputs, split backward": (
        [f"tests/linear/test_{name}.py" for name in ("custom_recipes", "fp8_inputs", "split_backward")],
        None,
    ),
    "fused modules": (["tests/modules", "--ignore=tests/modules/test_cross_entropy.py"], None),
    "optimizer state": (["tests/optim"], None),
    "weights in FP8": (["tests/fp8_weights"], None),
    "stochastic rounding": (
        ["tests/kernels/test_stochastic_rounding.py", "tests/linear/test_stochastic_wgrad.py"],
        None,
    ),
    "attention": (["tests/attention"], None),
    "layers of experts": (["tests/experts"], None),
    "two ranks on one GPU": (["tests/linear/test_parallel.py"], None),
    "CUDA graphs": (["tests/test_cuda_graph.py", "tests/test_manual.py"], None),
    "torch.compile": (["tests/convert/test_compiled.py"], None),
    "communication options": (["tests/linear/test_communication.py"], None),
    "block GEMMs": (["tests/kernels/test_block_gemms.py"], None),
    "grouped kernels": ([f"tests/kernels/test_{name}.py" for name in ("grouped_gemms", "group_casts")], None),
    "kernels": (["tests/kernels/test_kernels.py"], "rounded_once"),
    "block casts": (["tests/kernels/test_block_casts.py"], None),
    "norms": (["tests/kernels/test_norms.py"], None),
    "activations": ([f"tests/kernels/test_{name}.py" for name in ("activations", "producers")], None),
    "ops and offload": (["tests/ops"], None),
    "other tools": (["tests/tools"], None),
    "checkpoints": (["tests/persistence"], None),
    "debugging": (["tests/debug"], None),
    "statistics kernels": (["tests/kernels/test_statistics_kernels.py"], None),
    "kernels, any shape and stride": (["tests/kernels/test_layouts.py"], None),
}
SLOW_TO_COMPILE = ("tests/kernels", "tests/modules", "tests/test_short_training.py")
# Here too the most valuable come first, in case time runs out.
BENCHMARKS = {
    "linears": "Llama-3-8B's linears at 16,384 tokens, forward and backward",
    "whole_layer": "A Llama-3-8B layer's forward and backward pass",
    "casts": "Kernels",
    "optimizer": "The optimizer's step on a Llama-3-8B layer, beside torch's fused AdamW",
    "grouped": "The kernels of experts",
    "attention": "Attention with Llama-3-8B's heads, forward and backward",
    "experts": "An expert MLP at DeepSeek-V3's and Qwen3's shapes, forward and backward",
    "short_linears": "The linears at 4,096 tokens",
    "sweep": "Candidates for the kernels' tunings",
    "break_even": "Square linears: speed-up over bf16",
    "against_torchao": "A Linear against compiled torchao: speed-up and memory",
    "debugger": "Debugger",
}
# They show that training works, and how fast it is. They may take this share of the time.
FIRST_ROUND = {"doctor", "training", "linear", "recipes, convert", "loss", "NCCL", "linears", "whole_layer"}
FIRST_SHARE = 0.5
WORKER = [sys.executable, "-m", "harness.gpu_worker"]
# A benchmark that hangs may take this many times its even share of the time that is left.
SHARES = 2.5
WRITE_EVERY_SECONDS = 2


def _left(deadline: float) -> float:
    return deadline - time.monotonic()


def _test(name: str, results: Results, toy: bool, deadline: float) -> None:
    (paths, toy_subset), outcomes = TESTS[name], outcomes_file(name, results.folder)
    selection = ["-m", "interpreter", "-k", toy_subset] if toy else ["-m", "gpu"]
    # Each pytest would otherwise tidy away the temporary folders of the others.
    files = ["-p", gpu_outcomes.__name__, f"--basetemp={outcomes.with_suffix('')}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *paths, *selection, "-v", "--tb=short", *files]
    if not toy and paths[0].startswith(SLOW_TO_COMPILE) and importlib.util.find_spec("xdist"):
        command += ["-n", "2"]
    variables = {"OMP_NUM_THREADS": "1", gpu_outcomes.VARIABLE: str(outcomes)}
    outcomes.write_text("")
    started = time.monotonic()
    problem = processes.run(command, outcomes.with_suffix(".log"), _left(deadline), **variables)
    results.tests[name] = {"seconds": round(time.monotonic() - started), "problem": problem}


def _benchmarks(names: list[str], folder: Path, flags: list[str], deadline: float) -> Row:
    """In one process, which starts again without any contender that spoiled the device."""
    started, command = time.monotonic(), [*WORKER, str(folder), *names, *flags]
    fatal = 0
    while True:
        problem = processes.run(command, folder / f"{names[0]}.log", _left(deadline))
        fatal, before = sum(len(saved_rows(name, folder)["fatal"]) for name in names), fatal
        if fatal == before:
            return {"seconds": round(time.monotonic() - started), "problem": problem}


def _round(tests: list[str], names: list[str], results: Results, toy: bool, deadline: float) -> None:
    folder, halfway = results.folder, deadline - _left(deadline) / 2 if names else deadline
    # The interpreter compiles nothing, and one benchmark has no other to share the cores with.
    rehearsed = [] if toy or len(names + tests) == 1 else names
    jobs = [partial(_benchmarks, [name], folder / "rehearsal", ["--rehearse"], halfway) for name in rehearsed]
    jobs += [partial(_test, name, results, toy, halfway) for name in tests]
    if jobs:
        print("Testing and compiling", flush=True)
    processes.side_by_side(lambda job: job(), jobs, 2 * (os.cpu_count() or 1))
    # At toy sizes, starting a process takes longer than the work.
    groups = [names] if toy and names else [[name] for name in names]
    for index, group in enumerate(groups):
        print(f"Measuring {', '.join(group)}", flush=True)
        end = min(deadline, time.monotonic() + _left(deadline) * SHARES / (len(groups) - index))
        results.benchmarks |= dict.fromkeys(group, _benchmarks(group, folder, ["--toy"] * toy, end))


def _keep_writing(results: Results, ended: threading.Event) -> None:
    while not ended.wait(WRITE_EVERY_SECONDS):
        results.write()


def _check(options: argparse.Namespace, folder: Path, deadline: float) -> Row:
    toy, wanted = options.toy, set(options.only)
    titles = {name: title for name, title in BENCHMARKS.items() if name in wanted}
    tests = [name for name, (_, subset) in TESTS.items() if {name, "tests"} & wanted and (subset or not toy)]
    header = {"machine": machine("cpu" if toy else "cuda"), "toy": toy}
    results, ended = Results(header, tests, titles, folder, options.out), threading.Event()
    (folder / "rehearsal").mkdir()
    threading.Thread(target=_keep_writing, args=(results, ended), daemon=True).start()
    try:
        first = [[name for name in part if name in FIRST_ROUND] for part in (tests, titles)]
        later_tests, later = ([name for name in part if name not in FIRST_ROUND] for part in (tests, titles))
        share = FIRST_SHARE if later_tests or later else 1
        _round(*first, results, toy, time.monotonic() + share * _left(deadline))
        # Those that ran out of time start again, on warm caches and ahead of the rest.
        stopped = [name for name in first[0] if results.tests[name]["problem"].startswith(processes.STOPPED)]
        if later_tests or later:
            _round(stopped + later_tests, later, results, toy, deadline)
    finally:
        ended.set()
        written = results.write()
    return written


def main() -> int:
    started, parts = time.monotonic(), ["tests", *BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path(os.environ.get("OUT") or ROOT / "runs" / "gpu-check")
    parser.add_argument("--out", type=Path, default=default, help="default: $OUT, or runs/gpu-check")
    parser.add_argument(
        "--toy", action="store_true", help="small sizes on the CPU, under Triton's interpreter"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*parts, *TESTS],
        default=parts,
        metavar="PART",
        help=f"{', '.join(parts)}, or the name of a group of tests",
    )
    parser.add_argument("--seconds", type=int, default=540, help="the limit for it all (default: 540)")
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = str(int(options.toy))
    os.environ.pop("DISTFP8_BACKEND", None)
    if os.environ.get("DISTFP8_TUNING") and {"tests", *TESTS} & set(options.only):
        parser.exit(
            2, "gpu-check: the tests need the built-in tunings. With DISTFP8_TUNING, name benchmarks.\n"
        )
    needed = ("torch", "triton", "numpy", "yaml", "rich", "pytest")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.exit(2, f"gpu-check: {sys.executable} has no {', '.join(missing)}\n")
    from distfp8_kernels import fp8_support

    supported, reason = fp8_support()
    if not (options.toy or supported):
        parser.exit(2, f"gpu-check: {reason}. --toy runs the same steps without a GPU.\n")
    options.out.mkdir(parents=True, exist_ok=True)
    # A background job ignores interrupts. So would its children, and pytest would print no failures.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results = _check(options, Path(folder), started + options.seconds)
    print(*overview(results), f"All tables are in {options.out / 'results.md'}", sep="\n\n")
    outcomes = [*results["tests"], *results["benchmarks"].values()]
    return int(any(outcome["problem"] or outcome.get("errors") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
