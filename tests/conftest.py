import contextlib
import gc
import os
import re
from pathlib import Path

import pytest
import torch

from probes import checked_scaled_mm
from ranks import RankPool

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Else each process that uses inductor starts several others to try out vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
torch.set_num_threads(1)
# Ranks outnumber the cores. A gloo thread that preempts the holder of its lock spins for a whole time slice.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# Subprocesses find this checkout even where nothing is installed.
ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "kernels"), str(ROOT / "tests" / "startup"), os.getenv("PYTHONPATH")])
)


@pytest.fixture(scope="session")
def pools():
    started = {}
    yield started
    for pool in started.values():
        pool.close()


@pytest.fixture(scope="module")
def ranks(pools):
    """`ranks(2).run(function, ...)` calls `function` on two real ranks."""
    yield lambda size: pools.setdefault(size, RankPool(size))
    for pool in pools.values():
        if pool.has_many_groups():
            pool.close()


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def on_each_transport(request, ranks, pools):
    """Like `ranks(size).run`, with the device as last argument. gloo shows that the test itself works."""

    def run(size, function, *args):
        if request.param == "gloo":
            return ranks(size).run(function, *args, "cpu")
        if torch.cuda.device_count() < size:
            pytest.skip(f"NCCL needs a GPU for each of {size} ranks")
        return pools.setdefault((size, "nccl"), RankPool(size, "nccl")).run(function, *args, "cuda")

    return run


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def triton_backend(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on CPU tensors only with TRITON_INTERPRET=1")
    monkeypatch.setenv("DISTFP8_BACKEND", "triton")
    monkeypatch.setattr(torch, "_scaled_mm", checked_scaled_mm(torch._scaled_mm))


@pytest.fixture(
    params=[
        "reference",
        pytest.param("interpreter", marks=pytest.mark.interpreter),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Runs a test on each back end. The value is the device to put tensors on."""
    monkeypatch.delenv("DISTFP8_BACKEND", raising=False)
    if request.param == "interpreter":
        request.getfixturevalue("triton_backend")
    return "cuda" if request.param == "gpu" else "cpu"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = (ROOT / "tests" / "slow_tests.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker("slow")


def pytest_collection_finish():
    """Imports and test items live to the end, and make every full collection slow."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
