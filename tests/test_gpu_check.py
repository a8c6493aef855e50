"""`make gpu-check` at toy sizes, so that it still works when a GPU comes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_check

    return gpu_check


def test_toy_run(tmp_path):
    subprocess.run([sys.executable, BENCHMARKS / "gpu_check.py", "--toy", "--out", tmp_path], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tests"] and all(row["passed"] and not row["failed"] for row in results["tests"])
    assert all(row["GB/s"] > 0 for row in results["benchmarks"]["casts"]["rows"])
    assert results["benchmarks"]["linears"]["rows"][-1]["speed-up: delayed"] > 0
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
    monkeypatch.setattr(gpu_check, "BENCHMARKS", {})
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--toy", "--out", str(tmp_path)])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert gpu_check.main() == 1
    rows = json.loads((tmp_path / "results.json").read_text())["tests"]
    assert [(row["passed"], row["failures"], bool(row["problem"])) for row in rows] == [
        (0, ["test_fails"], True),
        (0, [], True),
        (1, [], False),
    ]
