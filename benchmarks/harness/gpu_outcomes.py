"""A pytest plugin of gpu_check.py: a line for each test as soon as it ends, which survives a crash."""

import json
import os
from typing import Any

VARIABLE = "GPU_CHECK_OUTCOMES"
_is_worker = False


def pytest_configure(config: Any) -> None:
    # Under xdist the controller gets every report too.
    global _is_worker
    _is_worker = hasattr(config, "workerinput")


def pytest_runtest_logreport(report: Any) -> None:
    if not _is_worker and (report.when == "call" or not report.passed):
        with open(os.environ[VARIABLE], "a") as file:
            file.write(json.dumps([report.nodeid.rpartition("::")[2], report.outcome]) + "\n")
