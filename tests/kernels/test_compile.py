"""What the compiler makes of each kernel for each GPU generation. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import distfp8_kernels

GPU_SOURCES = Path(distfp8_kernels.__file__).parent / "gpu"
PRODUCERS = ("norm", "activation")


@pytest.fixture(scope="module", params=[89, 90, 100], ids="sm_{}".format)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def report(arch):
    script = Path(__file__).with_name("compile_report.py")
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, script, str(arch)], env=env))


def test_every_kernel_is_compiled(report):
    sources = "".join(path.read_text() for path in GPU_SOURCES.glob("*.py"))
    assert len({launch["kernel"] for launch in report.values()}) == sources.count("_kernel(\n")


def test_nothing_spills(report):
    assert {name: launch["spilled_bytes"] for name, launch in report.items()} == dict.fromkeys(report, 0)


def test_aligned_tensors_move_16_bytes_at_a_time(report):
    for name, launch in report.items():
        if "aligned" in name and not name.startswith(("block", *PRODUCERS)) and "gemm" not in name:
            # All that may be narrower are the scales and the amax.
            assert 16 in launch["loads"] and sum(width < 16 for width in launch["loads"]) <= 2, name
            assert sum(width < 16 for width in launch["stores"]) <= 3, name
            assert 16 in launch["stores"] or name.startswith(("amax", "statistics")), name


def test_aligned_blocks_move_16_bytes_at_a_time(report):
    for name, launch in report.items():
        if "aligned" in name and name.startswith("block"):
            # Only scales may be narrower. A thread loads those of its own lines, not one for each element.
            assert 16 in launch["loads"] and sum(width < 16 for width in launch["loads"]) <= 8, name
            assert sum(width < 16 for width in launch["stores"]) <= 2, name
            assert 16 in launch["stores"] or name.startswith(("block amax", "block statistics")), name


def test_aligned_producers_move_16_bytes_at_a_time(report):
    for name, launch in report.items():
        if "aligned" in name and name.startswith(PRODUCERS):
            # Only statistics, scales and sums may be narrower. A thread has 16 or more elements of a matrix.
            assert 16 in launch["loads"] and sum(width < 16 for width in launch["loads"]) <= 8, name
            assert sum(width < 16 for width in launch["stores"]) <= 6, name
            assert 16 in launch["stores"] or "amax" in name or "statistics" in name, name


def test_only_activations_approximate(report):
    for name, launch in report.items():
        assert not launch["sigmoids"] or name.startswith("activation"), name


def test_gemms_are_pipelined_and_use_the_newest_tensor_cores(report, arch):
    instruction = {89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}[arch]
    for name, launch in report.items():
        if name.startswith(("fp8 gemm", "bf16 gemm")):
            if arch == 90 and name.startswith("fp8"):
                assert launch["tma_loads"], name
            else:
                # Scales may be fetched ahead one at a time.
                assert set(launch["async_copies"]) - {4} == {16}, name
            (op,) = launch["tensor_core_ops"]
            assert op.startswith(instruction), name
            assert ("e4m3" in op or "f8" in op) == name.startswith("fp8"), name
            assert "aligned" not in name or set(launch["stores"]) == {16}, name


def test_shared_memory_fits(report, arch):
    assert max(launch["shared_bytes"] for launch in report.values()) <= (99 if arch == 89 else 227) * 1024


def test_two_programs_share_an_sm(report, arch):
    """One loads while the other computes. Kernels that fetch ahead by themselves need no second."""
    # The last takes 149 registers under Triton 3.7, and spills if held to 128.
    exempt = "gemm", "norm backward", "1x128 aligned, GeGLU with bias sums"
    for name, launch in report.items():
        if arch == 90 and "aligned" in name and not any(words in name for words in exempt):
            assert 2 * launch["registers"] * 32 * launch["warps"] <= 2**16, name


def test_maxima_skip_nan(report):
    assert [name for name, launch in report.items() if launch["maximum_keeps_nan"]] == []


def test_subnormal_scales_are_not_flushed_to_zero(report):
    assert [name for name, launch in report.items() if launch["flushes_subnormals"]] == []


def test_casts_use_the_hardware_conversion_and_exact_division(report):
    for name, launch in report.items():
        assert launch["approximate_divisions"] == 0, name
        if "cast" in name:
            assert launch["fp8_conversions"], name
            assert all(op.startswith("cvt.rn.satfinite.") for op in launch["fp8_conversions"]), name
