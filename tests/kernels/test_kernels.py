"""Both back ends against the oracle, bit for bit, and therefore against each other."""

import os
import subprocess
import sys

import pytest
import torch

import distfp8_kernels as kernels
import oracle
from kernel_checks import (
    DTYPES,
    FP8,
    check_gemm,
    check_given_scale,
    check_own_scale,
    check_update,
    every_value,
    near_ties,
)


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.bfloat16, 1.0), (torch.float16, 0.37), (torch.bfloat16, 3e-30), (torch.bfloat16, 7e30)],
    ids=str,
)
def test_cast_of_every_16_bit_value(device, fp8, dtype, scale):
    check_given_scale(every_value(dtype, device), fp8, scale)


@pytest.mark.parametrize("fp8", FP8)
def test_fp32_is_rounded_once(device, fp8):
    check_given_scale(near_ties(fp8, device), fp8, 1.0)


@pytest.mark.parametrize("fp8", FP8)
def test_rounding_survives_the_step_through_fp16_on_sm_89(triton_backend, monkeypatch, fp8):
    from triton.runtime import interpreter

    import distfp8_kernels.gpu  # noqa: F401 (it repairs the conversion, which must come before the patch)

    convert = interpreter._convert_float

    def through_fp16(values, source, target, rounding):
        if target.is_fp8():
            values = values.astype("float16").astype("float32")
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", through_fp16)
    with pytest.raises(AssertionError):
        check_given_scale(near_ties(fp8, "cpu"), fp8, 1.0)
    monkeypatch.setattr(kernels.devices, "platform", lambda device: kernels.devices.Platform((8, 9), (12, 8)))
    check_given_scale(near_ties(fp8, "cpu"), fp8, 1.0)
    check_given_scale(every_value(torch.bfloat16, "cpu"), fp8, 0.37)


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-37, 0.1, 3.0, 1e30, 3e38])
@pytest.mark.parametrize(
    "rule", [{}, {"margin": 2}, {"power_of_two": True}, {"epsilon": 0.5}], ids=lambda rule: "-".join(rule)
)
def test_scale_from_the_tensor(device, size, rule):
    check_own_scale(torch.rand(5, 9, device=device) * size, oracle.E4M3, kernels.ScaleRule(**rule))


def test_amax_of_more_tiles_than_programs(device):
    x = torch.rand(32 * kernels.AMAX_PARTS + 40, 2, device=device)
    x[-1, -1] = -7
    assert kernels.amax(x).max().item() == 7


@pytest.mark.parametrize("most_recent", [False, True])
@pytest.mark.parametrize(("length", "slots", "margin"), [(1, 3, 0), (2, 48, 1), (257, 19, 0), (1024, 32, 3)])
def test_scale_update(device, length, slots, margin, most_recent):
    check_update(length, slots, margin, most_recent, device)


def test_scale_update_to_powers_of_two(device):
    check_update(5, 48, 1, False, device, power_of_two=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(32, 64, 48), (17, 33, 5), (1, 1, 1), (0, 16, 16), (16, 0, 16)])
def test_gemm(device, shape, dtype):
    # Tensor cores keep about 14 bits while they accumulate.
    accumulation = 1e-6 if device == "cpu" else 1e-3
    check_gemm(*shape, dtype, device, max(accumulation, torch.finfo(dtype).eps))


def test_a_scale_covers_a_block():
    data = torch.ones(3, 5).to(oracle.E4M3)
    matrix = kernels.QuantizedMatrix(data, torch.tensor([[1.0, 2], [3, 4]]), kernels.Block(2, 4))
    expected = torch.tensor([[1.0, 1, 1, 1, 2], [1, 1, 1, 1, 2], [3, 3, 3, 3, 4]])
    assert torch.equal(matrix.dequantize(), expected)
    assert torch.equal(kernels.transpose(matrix).scale_inv, matrix.scale_inv.t())
    rows = kernels.QuantizedMatrix(data, torch.tensor([[1.0], [2], [3]]), kernels.Block(1, None))
    assert torch.equal(kernels.gemm(matrix, rows, torch.float32), expected @ rows.dequantize().T)


def test_float64_is_refused():
    with pytest.raises(TypeError, match="float64"):
        kernels.amax(torch.ones(2, 2, dtype=torch.float64))


def test_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("DISTFP8_BACKEND", "cuda")
    with pytest.raises(ValueError, match="DISTFP8_BACKEND"):
        kernels.amax(torch.ones(2, 2))


def test_triton_on_cpu_needs_the_interpreter():
    code = "import torch, distfp8_kernels; distfp8_kernels.amax(torch.ones(2, 2))"
    env = {**os.environ, "DISTFP8_BACKEND": "triton", "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "needs TRITON_INTERPRET=1" in result.stderr
