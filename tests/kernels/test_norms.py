"""Norms on both back ends: their values against the oracle, and their fused casts against those values."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import distfp8_kernels as kernels
from producer_checks import CASTS, check_cast, random
from producer_oracle import Norm, array, assert_rounded

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# name: rows, columns, layout, and the dtypes of x, the parameters and the result
CASES = {
    "aligned": (32, 256, "contiguous", BF16, BF16, BF16),
    "ragged": (67, 139, "contiguous", FP32, BF16, FP32),
    "transposed": (19, 70, "transposed", FP16, FP32, FP16),
    "stepped": (9, 130, "stepped", FP32, FP32, BF16),
    "broadcast": (5, 40, "broadcast", BF16, FP32, BF16),
    "one row a tile": (3, 5000, "contiguous", BF16, FP16, FP32),
    "longer than a tile": (3, 8192 + 77, "contiguous", FP32, FP32, FP32),
    "one element": (1, 1, "contiguous", FP32, FP32, FP32),
    "no rows": (0, 48, "contiguous", BF16, BF16, BF16),
    "no long rows": (0, 9000, "contiguous", BF16, BF16, BF16),
}


def make(case, rms, device):
    rows, cols, layout, x_dtype, parameter_dtype, dtype = CASES.get(case, case)
    weight, bias = random(cols, 2, parameter_dtype, device).t()
    x = random(rows, cols, x_dtype, device, layout)
    return kernels.Normalized(x, weight, None if rms else bias, 1e-3, rms, cols % 2 == 1, dtype)


def afresh(norm):
    return dataclasses.replace(norm, mean=None, rstd=None)


def check_forward(norm):
    expected, values = Norm(norm), kernels.materialize(norm)
    assert values.dtype == norm.result_dtype and values.is_contiguous()
    assert_rounded(values, expected.result)
    assert_rounded(norm.rstd, expected.rstd, expected.rstd)
    if norm.rms:
        assert norm.mean is None
    else:
        assert_rounded(norm.mean, expected.mean, np.abs(array(norm.x)).mean(1))
    return values


def check_backward(norm, dy):
    dx, dweight, dbias = kernels.norm_backward(dy, norm)
    expected = Norm(norm)
    exact = expected.gradients(array(dy))
    assert (dx.dtype, dweight.dtype) == (norm.x.dtype, norm.weight.dtype)
    assert_rounded(dx, exact[0], np.abs(array(dy) * expected.gain * expected.rstd[:, None]).max(initial=0))
    assert_rounded(dweight, exact[1])
    if norm.bias is None:
        assert dbias is None
    else:
        assert dbias.dtype == norm.bias.dtype
        assert_rounded(dbias, exact[2])
    return dx, dweight, dbias


@pytest.mark.parametrize(
    ("case", "rms"),
    # RMSNorm leaves out steps of LayerNorm's, so it need not meet every layout.
    [(case, False) for case in CASES]
    + [(case, True) for case in ("aligned", "ragged", "longer than a tile", "no rows")],
)
def test_values_and_gradients(device, case, rms):
    norm = make(case, rms, device)
    check_cast(afresh(norm), check_forward(norm), "delayed", False)
    check_backward(norm, random(*norm.shape, norm.dtype, device, "stepped" if rms else CASES[case][2]))


@pytest.mark.parametrize(("name", "both"), CASTS)
def test_fused_casts(device, name, both):
    norm = make("ragged" if both else (67, 139, "contiguous", BF16, FP32, BF16), name == "current", device)
    values, fused = kernels.materialize(norm), afresh(norm)
    check_cast(fused, values, name, both)
    assert torch.equal(fused.rstd, norm.rstd) and (norm.rms or torch.equal(fused.mean, norm.mean))


@pytest.mark.parametrize("name", ["current", "row", "1x128", "1x32"])
@pytest.mark.parametrize("case", ["longer than a tile", "no rows"])
def test_fused_casts_of_extreme_shapes(device, case, name):
    norm = make((1, *CASES[case][1:]) if CASES[case][0] else case, False, device)
    # With the statistics known, short wide inputs would be many tiles for the interpreter.
    if len(norm.x) and name in ("current", "row"):
        found = kernels.amax(norm) if name == "current" else kernels.block_amax(norm, kernels.PER_ROW)[0]
        assert found.max() == kernels.materialize(afresh(norm)).abs().max()
    else:
        check_cast(norm, kernels.materialize(afresh(norm)), name, not len(norm.x))


@pytest.mark.parametrize(("name", "both"), [("delayed", False), ("current", True), ("1x128", False)])
@pytest.mark.parametrize("case", ["aligned", "transposed", "longer than a tile", "no rows"])
def test_the_first_use_adds_up_the_input(device, case, name, both):
    norm = make(case, name == "delayed", device)
    branch = torch.randn_like(norm.x)
    total = (norm.x.double() + branch.double()).to(norm.x.dtype).contiguous()
    fused = dataclasses.replace(norm, x=torch.full_like(total, math.nan), terms=(norm.x, branch))
    plain = dataclasses.replace(norm, x=total)
    check_cast(fused, kernels.materialize(plain), name, both and case != "longer than a tile")
    assert torch.equal(fused.x, total) and torch.equal(fused.rstd, plain.rstd)


def test_a_row_of_more_than_64k(device):
    norm = make((1, 2**16 + 16, "contiguous", BF16, BF16, BF16), False, device)
    check_cast(afresh(norm), check_forward(norm), "delayed", False)


def test_given_statistics_are_used(device):
    norm = make("stepped", False, device)
    mean, rstd = random(len(norm.x), 2, FP32, device).t()
    given = dataclasses.replace(norm, mean=mean, rstd=rstd)
    values = kernels.materialize(dataclasses.replace(given))
    unit = (array(norm.x) - array(mean)[:, None]) * array(rstd)[:, None]
    assert_rounded(values, unit * array(norm.weight) + array(norm.bias))
    check_cast(given, values, "1x32", True)
    assert given.mean is mean and given.rstd is rstd


@pytest.mark.parametrize("cols", [200, 8192 + 200])
def test_variance_far_from_zero(device, cols):
    # E[x**2] - E[x]**2 would be off by its own size. The ramp gives each tile another mean.
    norm = make((2, cols, "contiguous", FP32, FP32, FP32), False, device)
    norm.x.add_(3000 + torch.linspace(0, 4, cols, device=device))
    kernels.amax(norm)
    np.testing.assert_allclose(array(norm.rstd), Norm(norm).rstd, rtol=2e-5)


def test_padding_stays_out_of_the_amax(device):
    # Inside the matrix the result is 1 or 0. A padded row would give the bias, and a padded column 1000.
    x = torch.tensor([[999.0, 1001.0]], device=device)
    weight, bias = torch.tensor([[9.0, -9.0], [10.0, 9.0]], device=device)
    for both in (False, True):
        norm = kernels.Normalized(x, weight, bias, 0.0, False, False, FP32)
        check_cast(norm, torch.tensor([[1.0, 0.0]]), "delayed", both)


@pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])
def test_non_finite_values_stay_in_their_rows(device, rms):
    norm = make((4, 40, "contiguous", FP32, FP32, FP32), rms, device)
    norm.x[1, 3], norm.x[2, 39] = math.nan, math.inf
    values = kernels.materialize(norm)
    with np.errstate(invalid="ignore"):
        assert np.array_equal(np.isnan(array(values)), np.isnan(Norm(norm).result))
    check_cast(afresh(norm), values.where(~values.isnan(), math.nan), "current", True)
    dx = kernels.norm_backward(torch.ones_like(values), norm)[0]
    assert dx.isnan().all(1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("shape", [(150, 100), (5, 8200)])
def test_gradients_of_more_bands_than_programs(device, monkeypatch, shape):
    from distfp8_kernels.gpu.runtime.tuning import tunings

    monkeypatch.setitem(tunings(torch.device(device)), "norm backward programs", 4)
    norm, dy = make((*shape, "contiguous", FP32, FP32, FP32), False, device), random(*shape, FP32, device)
    first = check_backward(norm, dy)
    assert all(map(torch.equal, first, kernels.norm_backward(dy, norm)))


def test_frozen_parameters_get_no_gradient(device):
    norm, dy = make("aligned", False, device), random(32, 256, BF16, device)
    dx, *rest = kernels.norm_backward(dy, norm, for_parameters=False)
    assert rest == [None, None]
    assert_rounded(dx, Norm(norm).gradients(array(dy))[0])
