"""Runs the GPU tests and then the benchmarks, goes on past failures, and writes a table and JSON.

It installs nothing. Each part is a process of its own, because one CUDA error spoils a process for good.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from timing import ROOT, SOURCES, Row, machine, table, use_this_checkout

# name: (paths, the tests among them that --toy runs). A few show that the check itself works.
TESTS = {
    "kernels": (["tests/kernels/test_kernels.py"], "rounded_once"),
    "kernels, any shape and stride": (["tests/kernels/test_layouts.py"], None),
    "block casts": (["tests/kernels/test_block_casts.py"], None),
    "block GEMMs": (["tests/kernels/test_block_gemms.py"], None),
    "norms": (["tests/kernels/test_norms.py"], None),
    "activations": ([f"tests/kernels/test_{name}.py" for name in ("activations", "producers")], None),
    "statistics kernels": (["tests/kernels/test_tally.py"], None),
    "linear": (["tests/linear/test_linear.py", "tests/linear/test_microbatches.py"], "frozen"),
    "scales, recompute, no host synchronization": (
        [f"tests/linear/test_{name}.py" for name in ("delayed", "recompute", "costs", "quantizers")],
        None,
    ),
    "recipes, convert": (["tests/linear/test_recipes.py", "tests/convert/test_convert.py"], None),
    "torch.compile": (["tests/convert/test_compiled.py"], None),
    "fused modules": (["tests/modules"], None),
    "two ranks on one GPU": (["tests/linear/test_parallel.py"], "share_a_device"),
    "ops and offload": (["tests/ops"], None),
    "checkpoints": (["tests/persistence"], None),
    "debugger": (["tests/debug"], None),
    "training": (["tests/test_short_training.py"], "training"),
}
BENCHMARKS = {"casts": "Kernels", "linears": "Linear, forward + backward", "debugger": "Debugger"}
# The tests run side by side and the benchmarks in turn: 270 + 3 x 90 seconds at the very most.
TEST_SECONDS, BENCHMARK_SECONDS = 270, 90


def _run(arguments: list[str], log: Path, seconds: int) -> str | None:
    """Runs Python with `arguments`. Returns what went wrong, if anything did."""
    path = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": path},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds} s, see {log.name}"
        finally:
            # Takes its rank processes along.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"exit status {status}, see {log.name}" if status else None


def _test(index: int, name: str, out: Path, toy: bool, deadline: float) -> Row:
    paths, toy_subset = TESTS[name]
    report = out / f"tests-{index}.xml"
    report.unlink(missing_ok=True)
    selection = ["-m", "interpreter", "-k", toy_subset] if toy else ["-m", "gpu"]
    options = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
    started = time.monotonic()
    seconds = max(1, round(deadline - started))
    problem = _run(["-m", "pytest", *paths, *selection, *options], report.with_suffix(".log"), seconds)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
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


def _benchmark(name: str, out: Path, toy: bool) -> Row:
    rows = out / f"{name}.jsonl"
    rows.write_text("")
    arguments = [__file__, "--out", str(out), "--only-benchmark", name, *["--toy"] * toy]
    problem = _run(arguments, rows.with_suffix(".log"), BENCHMARK_SECONDS)
    return {"rows": [json.loads(line) for line in rows.read_text().splitlines()], "problem": problem or ""}


def _measure(name: str, out: Path, device: str, toy: bool) -> None:
    os.environ["DISTFP8_BACKEND"] = "triton"
    # A row at a time, so that those before a crash are kept.
    with (out / f"{name}.jsonl").open("w", buffering=1) as file:
        for row in importlib.import_module(name).measure(device, toy):
            file.write(json.dumps(row) + "\n")


def _render(results: Row) -> str:
    parts = ["# distfp8 GPU check", table([results["machine"]])]
    if results["toy"]:
        parts.append("Toy sizes under Triton's interpreter: the times mean nothing.")
    parts += [
        "## Tests",
        table([{k: v for k, v in row.items() if k != "failures"} for row in results["tests"]]),
    ]
    parts += [f"- Failed: `{name}`" for row in results["tests"] for name in row["failures"][:10]]
    for name, result in results["benchmarks"].items():
        parts += [f"## {BENCHMARKS[name]}", result["rows"] and table(result["rows"]), result["problem"]]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(os.environ.get("OUT") or ROOT / "runs" / "gpu-check")
    parser.add_argument("--out", type=Path, default=default, help="default: $OUT, or runs/gpu-check")
    parser.add_argument(
        "--toy", action="store_true", help="small sizes on the CPU, under Triton's interpreter"
    )
    parser.add_argument("--only-benchmark", choices=BENCHMARKS, help="write just its rows, as JSON lines")
    options = parser.parse_args()
    out, toy, device = options.out.absolute(), options.toy, "cpu" if options.toy else "cuda"
    os.environ["TRITON_INTERPRET"] = str(int(toy))
    os.environ.pop("DISTFP8_BACKEND", None)
    missing = [name for name in ("torch", "triton", "numpy", "yaml") if not importlib.util.find_spec(name)]
    if missing:
        parser.exit(2, f"gpu-check: {sys.executable} has no {', '.join(missing)}\n")
    use_this_checkout()
    from distfp8_kernels import fp8_support

    supported, reason = fp8_support()
    if not (toy or supported):
        parser.exit(2, f"gpu-check: {reason}. ARGS=--toy runs the same steps without a GPU.\n")
    out.mkdir(parents=True, exist_ok=True)
    if options.only_benchmark:
        _measure(options.only_benchmark, out, device, toy)
        return 0

    print(f"Testing; logs are in {out}", flush=True)
    deadline = time.monotonic() + TEST_SECONDS * (3 if toy else 1)
    with ThreadPoolExecutor(min(len(TESTS), os.cpu_count() or 1)) as pool:
        names = [name for name, (_, toy_subset) in TESTS.items() if toy_subset or not toy]
        tests = list(pool.map(lambda item: _test(*item, out, toy, deadline), enumerate(names)))
    print("Measuring", flush=True)
    benchmarks = {name: _benchmark(name, out, toy) for name in BENCHMARKS}
    results = {"machine": machine(device), "toy": toy, "tests": tests, "benchmarks": benchmarks}
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (out / "results.md").write_text(_render(results))
    print(_render(results))
    return int(any(part["problem"] for part in [*tests, *benchmarks.values()]))


if __name__ == "__main__":
    sys.exit(main())
