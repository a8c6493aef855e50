"""Which compiled kernel a launch takes. No GPU is needed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


def report_of(name, *args):
    script = Path(__file__).with_name(name)
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] += os.pathsep + str(script.parents[1])
    return json.loads(subprocess.check_output([sys.executable, script, *args], env=env))


@pytest.fixture(scope="module")
def report():
    return report_of("launch_report.py")


def test_a_new_token_count_compiles_nothing(report):
    at_first, later = report["compiled_after_the_first_token_count"]
    assert at_first > 50 and later == {}


def test_a_direct_launch_is_the_one_that_triton_would_make(report):
    counts = report["direct_launches_unlike_tritons"]
    assert counts["direct"] > 1000 and counts["different"] == 0


def test_triton_launches_by_itself_when_unknown_or_watched(report):
    usual, unknown, watched = report["launches_through_triton"]
    assert usual == [1, "direct"]
    assert unknown[0] == 3 and "direct launches need triton 3.6 to " in unknown[1]
    assert watched[0] == 3 and "a launch hook" in watched[1]


@pytest.mark.skipif(
    not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()),
    reason="Triton builds its launcher with gcc and Python's headers",
)
def test_tritons_c_launcher_hands_cuda_the_same_for_a_direct_launch(tmp_path):
    report = report_of("driver_report.py", tmp_path)
    # One launch of each pair went through Triton's dispatcher.
    assert (report.pop("dispatched"), report.pop("unloaded")) == (4, 0)
    for name, pair in report.items():
        assert pair["direct"] == pair["triton"], name
        assert pair["direct"]["stream"] == 2**40 + 8, name
    gemm, dropout = report["gemm"]["direct"], report["dropout"]["direct"]
    assert (gemm["grid"], gemm["threads"]) == ([3 * 2, 1, 1], [128, 1, 1])
    # The shape, row stride and box of each tensor map.
    maps = [value[2:7] for value in gemm["parameters"] if isinstance(value, list)]
    assert maps == [[300, 256, 256, 64, 128], [144, 256, 256, 128, 128]]
    assert dropout["parameters"][3:7] == [300 * 144, 2**40 + 3, 77, 0x3F000000]
