"""Which compiled kernel a launch takes. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def report():
    script = Path(__file__).with_name("launch_report.py")
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] += os.pathsep + str(script.parents[1])
    return json.loads(subprocess.check_output([sys.executable, script], env=env))


def test_a_new_token_count_compiles_nothing(report):
    at_first, later = report["compiled_after_the_first_token_count"]
    assert at_first > 50 and later == {}


def test_a_direct_launch_is_the_one_that_triton_would_make(report):
    counts = report["direct_launches_unlike_tritons"]
    assert counts["direct"] > 1000 and counts["different"] == 0


def test_triton_launches_by_itself_when_unknown_or_watched(report):
    assert report["launches_through_triton"] == [1, 3, 3]
