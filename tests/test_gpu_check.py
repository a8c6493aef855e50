"""`make gpu-check` at toy sizes, so that it still works when a GPU comes."""

import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_check

    return gpu_check


def test_toy_run(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--toy", "--out", tmp_path]
    steps = subprocess.check_output(command, text=True).splitlines()[:4]
    assert steps[:3] == ["Testing and compiling", "Measuring linears, whole_layer", "Testing and compiling"]
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tests"] and all(row["passed"] and not row["failed"] for row in results["tests"])
    assert all(row["GB/s"] > 0 for row in results["benchmarks"]["casts"]["rows"])
    kernels = [row["kernel"] for row in results["benchmarks"]["casts"]["rows"]]
    assert "tensor by tensor GEMM, cuBLAS, fast accumulation" in kernels
    assert all(result["rows"] for name, result in results["benchmarks"].items() if name != "against_torchao")
    measured = {row["target"].split(":")[0] for row in results["targets"] if row["met"] in ("yes", "no")}
    assert len(measured) == 17 + bool(importlib.util.find_spec("torchao"))
    assert "| cast + transpose + amax |" in (tmp_path / "results.md").read_text()


def test_every_gpu_test_is_part_of_the_check(gpu_check):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu"]
    lines = subprocess.check_output(command, cwd=BENCHMARKS.parent, text=True).splitlines()
    covered = tuple(path for paths, _ in gpu_check.TESTS.values() for path in paths)
    tests = [line for line in lines if "::" in line]
    assert tests and [test for test in tests if not test.startswith(covered)] == []


def test_it_goes_on_past_a_failure_and_a_crash(gpu_check, monkeypatch, tmp_path):
    bodies = {"fails": "assert False", "crashes": "os.abort()", "passes": "assert os"}
    for name, body in bodies.items():
        source = f"import os, pytest\n@pytest.mark.interpreter\ndef test_{name}(): {body}\n"
        (tmp_path / f"test_{name}.py").write_text(source)
    monkeypatch.setattr(
        gpu_check, "TESTS", {name: ([str(tmp_path / f"test_{name}.py")], name) for name in bodies}
    )
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--toy", "--out", str(tmp_path), "--only", "tests"])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert gpu_check.main() == 1
    rows = json.loads((tmp_path / "results.json").read_text())["tests"]
    assert [(row["passed"], row["failures"], bool(row["problem"])) for row in rows] == [
        (0, ["test_fails"], True),
        (0, [], True),
        (1, [], False),
    ]
    assert "assert False" in (tmp_path / "log.txt").read_text()


WAITING_TESTS = """
import json, pathlib, time, pytest
pytestmark = pytest.mark.interpreter
def test_first(): pass
def test_sees_the_first():
    file, deadline = pathlib.Path(__file__).with_name("results.json"), time.monotonic() + 30
    while not (file.exists() and json.loads(file.read_text())["tests"][0]["passed"]):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert json.loads(file.read_text())["tests"][0]["problem"] == "not finished"
"""


def test_a_result_is_written_while_its_part_still_runs(gpu_check, monkeypatch, tmp_path):
    (tmp_path / "test_waiting.py").write_text(WAITING_TESTS)
    monkeypatch.setattr(gpu_check, "TESTS", {"waiting": ([str(tmp_path / "test_waiting.py")], "test")})
    monkeypatch.setattr(gpu_check, "WRITE_EVERY_SECONDS", 0.1)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--toy", "--out", str(tmp_path), "--only", "tests"])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert gpu_check.main() == 0


# As CUDA does, it refuses all work after a bad access.
BREAKING_BENCHMARK = """
import torch
from harness.timing import race

spoiled = []
def synchronize():
    if spoiled:
        raise RuntimeError("illegal memory access")
torch.cuda.synchronize = synchronize

def measure(device, toy):
    yield race({"raises": lambda: 1 / 0, "spoils": lambda: spoiled.append(1), "works": list}, "cuda", 1, 1)
"""


def test_a_benchmark_goes_on_without_the_contenders_that_fail(gpu_check, monkeypatch, tmp_path):
    (tmp_path / "breaking.py").write_text(BREAKING_BENCHMARK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    end = gpu_check._benchmarks(["breaking"], tmp_path, [], time.monotonic() + 100)
    result = gpu_check.saved_rows("breaking", tmp_path) | end
    (row,) = result["rows"]
    assert row["raises"] is None and row["spoils"] is None and row["works"] > 0 and not result["problem"]
    assert "ZeroDivision" in result["errors"]["raises"] and "illegal" in result["errors"]["spoils"]


def test_a_target_is_met_only_by_a_whole_measurement(gpu_check):
    def verdicts(**benchmarks):
        rows = importlib.import_module("harness.gpu_targets").summary(benchmarks, has_torchao=False)
        return {row["target"]: (row["measured"], row["met"]) for row in rows}

    assert all("not measured" in measured and met != "yes" for measured, met in verdicts().values())
    shares = {
        ("delayed", False): 0.95,
        ("delayed", True): 0.949,
        ("current", False): None,
        ("current", True): 1,
    }
    linears = [
        {
            "recipe": name,
            "main_grad": main_grad,
            "layer": layer,
            "of roofline": share if layer != "qkv" else 0,
        }
        for (name, main_grad), share in shares.items()
        for layer in ("together", "qkv")
    ]
    assert [met for _, met in verdicts(linears={"rows": linears}).values()][:4] == ["yes", "no", "-", "yes"]
    target = "Cast, norm and activation kernels against a copy: 0.85"
    for values, problem, met in [
        ([0.9, 0.86], "", "yes"),
        ([0.9, 0.84], "", "no"),
        ([0.9, None], "", "incomplete"),
        ([0.9], "stopped after 9 s", "incomplete"),
    ]:
        rows = [{"kernel": "cast", "bf16 input": "1x1", "of a copy": value} for value in values]
        assert verdicts(casts={"rows": rows, "problem": problem})[target][1] == met
    # A lucky size below a slow one is not where FP8 breaks even.
    curves = {
        "delayed": [1.1, 0.9, 1.2],
        "current": [1, 1, 1],
        "blockwise": [1, 1, 0.9],
        "rowwise": [None] * 3,
    }
    sizes = [
        {"mode": "eager", "tokens = in = out": size} | {name: curve[index] for name, curve in curves.items()}
        for index, size in enumerate([1, 2, 4])
    ]
    assert verdicts(break_even={"rows": sizes})["Breaks even at, eager"][0] == (
        "delayed: 4; current: 1; blockwise: not up to 4; rowwise: not measured"
    )
