"""Runs the GPU tests and benchmarks past any failure, and writes results.md, results.json and log.txt.

It installs nothing. Each part is a process of its own, because one CUDA error spoils a process for good.
First the tests run side by side, along with a rehearsal of each benchmark that fills the compilers' caches.
Then each benchmark has the GPU to itself.
"""

import argparse
import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import processes
from gpu_targets import summary
from timing import ROOT, Row, machine, table, use_this_checkout

# name: (paths, the tests among them that --toy runs, which show that the check itself works)
TESTS = {
    "kernels": (["tests/kernels/test_kernels.py"], "rounded_once"),
    "kernels, any shape and stride": (["tests/kernels/test_layouts.py"], None),
    "block casts": (["tests/kernels/test_block_casts.py"], None),
    "block GEMMs": (["tests/kernels/test_block_gemms.py"], None),
    "norms": (["tests/kernels/test_norms.py"], None),
    "activations": ([f"tests/kernels/test_{name}.py" for name in ("activations", "producers")], None),
    "statistics kernels": (["tests/kernels/test_tally.py"], None),
    "linear": (["tests/linear/test_linear.py", "tests/linear/test_microbatches.py"], None),
    "scales, recompute, no host synchronization": (
        [f"tests/linear/test_{name}.py" for name in ("delayed", "recompute", "costs", "quantizers")],
        None,
    ),
    "recipes, convert": (["tests/linear/test_recipes.py", "tests/convert/test_convert.py"], None),
    "CUDA graphs": (["tests/test_cuda_graph.py"], None),
    "communication options": (["tests/linear/test_communication.py"], None),
    "torch.compile": (["tests/convert/test_compiled.py"], None),
    "fused modules": (["tests/modules"], None),
    "two ranks on one GPU": (["tests/linear/test_parallel.py"], None),
    "ops and offload": (["tests/ops"], None),
    "checkpoints": (["tests/persistence"], None),
    "debugger": (["tests/debug"], None),
    "doctor, manual": (["tests/test_doctor.py", "tests/test_manual.py"], None),
    "training": (["tests/test_short_training.py"], None),
}
SLOW_TO_COMPILE = ("tests/kernels", "tests/modules", "tests/test_short_training.py")
# The most valuable come first, in case time runs out.
BENCHMARKS = {
    "linears": "A Linear's forward and backward pass: speed-up over bf16",
    "whole_layer": "A Llama-3-8B layer's forward and backward pass",
    "casts": "Kernels",
    "break_even": "Square linears: speed-up over bf16",
    "against_torchao": "A Linear against compiled torchao: speed-up and memory",
    "debugger": "Debugger",
    "sweep": "Candidates for the kernels' tunings",
}
WORKER = [sys.executable, str(Path(__file__).with_name("gpu_worker.py"))]
# A benchmark that hangs may take this many times its even share of the time that is left.
SHARES = 2.5


def _left(deadline: float) -> float:
    return deadline - time.monotonic()


def _test(name: str, folder: Path, toy: bool, deadline: float) -> Row:
    paths, toy_subset = TESTS[name]
    report = folder / f"tests-{list(TESTS).index(name)}.xml"
    selection = ["-m", "interpreter", "-k", toy_subset] if toy else ["-m", "gpu"]
    # Each pytest would otherwise tidy away the temporary folders of the others.
    files = [f"--junitxml={report}", f"--basetemp={report.with_suffix('')}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *paths, *selection, "-v", "--tb=short", *files]
    if not toy and paths[0].startswith(SLOW_TO_COMPILE) and importlib.util.find_spec("xdist"):
        command += ["-n", "2"]
    started = time.monotonic()
    problem = processes.run(command, report.with_suffix(".log"), _left(deadline), OMP_NUM_THREADS="1")
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    # An interrupted test is there without a name.
    cases = [case for case in cases if case.get("name")]
    failed = [case.get("name") for case in cases if {"failure", "error"} & {child.tag for child in case}]
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    return {
        "tests": name,
        "passed": passed,
        "failed": len(failed),
        "skipped": skipped,
        "seconds": round(time.monotonic() - started),
        "problem": problem or ("" if passed else "no test ran"),
        "failures": failed,
    }


def _saved(name: str, folder: Path) -> Row:
    file = folder / f"{name}.json"
    return json.loads(file.read_text()) if file.exists() else {"rows": [], "errors": {}, "fatal": []}


def _benchmarks(names: list[str], folder: Path, flags: list[str], deadline: float) -> dict[str, Row]:
    """In one process, which starts again without any contender that spoiled the device."""
    started, command = time.monotonic(), [*WORKER, str(folder), *names, *flags]
    fatal = 0
    while True:
        problem = processes.run(command, folder / f"{names[0]}.log", _left(deadline))
        saved = {name: _saved(name, folder) for name in names}
        fatal, before = sum(len(each["fatal"]) for each in saved.values()), fatal
        if fatal == before:
            break
    seconds = round(time.monotonic() - started)
    return {
        name: {"rows": each["rows"], "errors": each["errors"], "problem": problem, "seconds": seconds}
        for name, each in saved.items()
    }


def _side_by_side(tests: list[str], rehearsed: list[str], folder: Path, toy: bool, end: float) -> list[Row]:
    (folder / "rehearsal").mkdir()
    flags = ["--rehearse", *["--toy"] * toy]
    jobs = [partial(_benchmarks, [name], folder / "rehearsal", flags, end) for name in rehearsed]
    jobs += [partial(_test, name, folder, toy, end) for name in tests]
    return processes.side_by_side(lambda job: job(), jobs, 2 * (os.cpu_count() or 1))[len(rehearsed) :]


def _overview(results: Row) -> list[str]:
    parts = ["# distfp8 GPU check", table([results["machine"]])]
    if results["toy"]:
        parts.append("Toy sizes under Triton's interpreter: the times mean nothing.")
    parts += ["## Targets", table(results["targets"])]
    swept = results["benchmarks"].get("sweep", {}).get("rows", [])
    if better := [f"    {row['adopt']}" for row in swept if row["adopt"]]:
        parts += ["## Tunings that beat the present ones", "\n".join(better)]
    problems = []
    for name, result in results["benchmarks"].items():
        problems += [f"- {name}: {result['problem']}"] * bool(result["problem"])
        problems += [f"- {name}, {who}: `{error}`" for who, error in list(result["errors"].items())[:3]]
    problems += [f"- Failed: `{name}`" for row in results["tests"] for name in row["failures"][:2]]
    if results["tests"]:
        counts = [{key: value for key, value in row.items() if key != "failures"} for row in results["tests"]]
        parts += ["## Tests", table(counts)]
    if problems:
        parts += ["## Problems", "log.txt has them all.", "\n".join(problems)]
    return parts


def _write(results: Row, out: Path, folder: Path) -> None:
    results["targets"] = summary(results["benchmarks"], importlib.util.find_spec("torchao") is not None)
    parts = _overview(results)
    for name, result in results["benchmarks"].items():
        parts += [f"## {BENCHMARKS[name]}", table(result["rows"]) if result["rows"] else "Not measured."]
    (out / "results.md").write_text("\n\n".join(parts) + "\n")
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    logs = sorted(folder.glob("*.log")) + sorted(folder.glob("rehearsal/*.log"))
    texts = (f"===== {log.relative_to(folder)}\n{log.read_text(errors='replace')[-400_000:]}" for log in logs)
    (out / "log.txt").write_text("\n".join(texts))


def _check(options: argparse.Namespace, folder: Path, deadline: float) -> Row:
    toy, out = options.toy, options.out
    names = [name for name in BENCHMARKS if name in options.only]
    tests = [
        name
        for name, (_, toy_subset) in TESTS.items()
        if {name, "tests"} & set(options.only) and (toy_subset or not toy)
    ]
    results = {"machine": machine("cpu" if toy else "cuda"), "toy": toy, "tests": [], "benchmarks": {}}
    print("Testing and compiling", flush=True)
    halfway = deadline - _left(deadline) / 2 if names else deadline
    # The interpreter compiles nothing, and one benchmark has no other to share the cores with.
    rehearsed = [] if toy or len(names + tests) == 1 else names
    results["tests"] = _side_by_side(tests, rehearsed, folder, toy, halfway)
    _write(results, out, folder)
    # At toy sizes, starting a process takes longer than the work.
    groups = [names] if toy and names else [[name] for name in names]
    for index, group in enumerate(groups):
        print(f"Measuring {', '.join(group)}", flush=True)
        end = min(deadline, time.monotonic() + _left(deadline) * SHARES / (len(groups) - index))
        results["benchmarks"] |= _benchmarks(group, folder, ["--toy"] * toy, end)
        _write(results, out, folder)
    return results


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
    needed = ("torch", "triton", "numpy", "yaml", "rich", "pytest")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.exit(2, f"gpu-check: {sys.executable} has no {', '.join(missing)}\n")
    use_this_checkout()
    from distfp8_kernels import fp8_support

    supported, reason = fp8_support()
    if not (options.toy or supported):
        parser.exit(2, f"gpu-check: {reason}. ARGS=--toy runs the same steps without a GPU.\n")
    options.out.mkdir(parents=True, exist_ok=True)
    # A background job ignores interrupts. So would its children, and pytest would write no report.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results = _check(options, Path(folder), started + options.seconds)
    print(*_overview(results), f"All tables are in {options.out / 'results.md'}", sep="\n\n")
    outcomes = [*results["tests"], *results["benchmarks"].values()]
    return int(any(outcome["problem"] or outcome.get("errors") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
