"""What the compiler makes of each kernel for each GPU generation. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import distfp8_kernels

GPU_SOURCES = Path(distfp8_kernels.__file__).parent / "gpu"
PRODUCERS = ("norm", "activation", "loss")
# The entries of `Groups.table` that a grouped cast looks up.
TABLE_LOADS = 8


@pytest.fixture(scope="module", params=[89, 90, 100], ids="sm_{}".format)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def report(arch):
    script = Path(__file__).with_name("compile_report.py")
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, script, str(arch)], env=env))


def test_every_kernel_is_compiled(report):
    sources = "".join(path.read_text() for path in GPU_SOURCES.rglob("*.py"))
    assert len({launch["kernel"] for launch in report.values()}) == sources.count("_kernel(\n")


def test_nothing_spills(report):
    assert {name: launch["spilled_bytes"] for name, launch in report.items()} == dict.fromkeys(report, 0)


def test_aligned_tensors_move_16_bytes_at_a_time(report):
    for name, launch in report.items():
        if (
            "aligned" in name
            and not name.startswith(("block", "adamw", "many", *PRODUCERS))
            and "gemm" not in name
        ):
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
            narrow = sum(width < 16 for width in launch["loads"]) - TABLE_LOADS * ("of groups" in name)
            assert 16 in launch["loads"] and narrow <= 8, name
            assert sum(width < 16 for width in launch["stores"]) <= 6, name
            assert 16 in launch["stores"] or "amax" in name or "statistics" in name, name


def test_kernels_for_many_tensors_move_as_much_at_a_time_as_those_for_one(report):
    """Their addresses come from a table, so the compiler knows only what it is told of them."""
    for name, launch in report.items():
        if name.startswith("many") and "aligned" in name:
            assert launch["loads"].count(16) >= 4 and 2 not in launch["loads"], name
            assert "amax" in name or (16 in launch["stores"] and launch["stores"].count(1) <= 2), name
        if name.startswith("adamw aligned"):
            # A whole tile gives each thread 8 elements of the weight, its gradient and the state.
            assert launch["loads"].count(16) >= 2 and sum(w for w in launch["stores"] if w >= 8) >= 8 * 4, (
                name
            )


def test_only_activations_and_the_loss_approximate(report):
    for name, launch in report.items():
        assert not launch["sigmoids"] or name.startswith(("activation", "loss")), name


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
    """One loads or scales while the other computes. A norm's backward pass fetches ahead by itself."""
    for name, launch in report.items():
        if arch == 90 and "aligned" in name and not name.startswith(("norm backward", "bf16 gemm")):
            assert 2 * launch["registers"] * 32 * launch["warps"] <= 2**16, name
            # CUDA keeps 1 KiB for each program.
            assert 2 * (launch["shared_bytes"] + 1024) <= 228 * 1024, name


def test_a_gemm_step_scales_in_less_time_than_it_multiplies(report, arch):
    """The products of a 128x128x128 step take 512 cycles, and a warp issues one instruction a cycle."""
    for name, launch in report.items():
        if arch == 90 and name.startswith("fp8 gemm"):
            assert 128 < launch["loop_instructions"] < 512 and launch["loop_small_copies"] <= 6, name


def test_casts_keep_to_their_instructions_an_element(report, arch):
    """An H100 issues about 10 for each byte that it moves. These kernels move 4, 5 and 3 an element."""
    limits = {
        "block cast 128x128 aligned": (128 * 128, 15),
        "activation gradient cast 1x128 aligned": (128 * 128, 37),
        "norm cast aligned, RMSNorm": (8192, 21),
    }
    for name, (elements, limit) in limits.items() if arch == 90 else ():
        assert 4 < report[name]["instructions"] * 32 * report[name]["warps"] / elements <= limit, name


def test_transposes_cross_shared_memory_in_words(report):
    for name, launch in report.items():
        # The scales of MXFP8 and of moments are single bytes. A transposed weight is not loaded in rows.
        has_bytes = "1x32" in name or name.startswith("adamw") or name.endswith("transposed fp32")
        assert not launch["shared_byte_accesses"] or "aligned" not in name or has_bytes, name


def test_maxima_skip_nan(report):
    assert [name for name, launch in report.items() if launch["maximum_keeps_nan"]] == []


def test_subnormal_scales_are_not_flushed_to_zero(report):
    for name, launch in report.items():
        # The loss has no scales, and takes a logarithm from CUDA's library.
        assert not launch["flushes_subnormals"] or name.startswith("loss"), name


def test_casts_use_the_hardware_conversion_and_exact_division(report):
    for name, launch in report.items():
        assert launch["approximate_divisions"] == 0, name
        if "cast" in name:
            assert launch["fp8_conversions"], name
            assert all(op.startswith("cvt.rn.satfinite.") for op in launch["fp8_conversions"]), name
