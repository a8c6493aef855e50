"""Activations and their gradients on both back ends: values against the oracle, fused casts against those."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import block_oracle
import distfp8_kernels as kernels
import oracle
import producer_oracle
from distfp8_kernels import Activated, ActivationGradient
from distfp8_kernels.producers import FUNCTIONS
from kernel_checks import DTYPES
from producer_checks import CASTS, check_cast, random
from producer_oracle import array, assert_rounded

BF16, FP32 = torch.bfloat16, torch.float32
either_kind = pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])


def afresh(gradient):
    return dataclasses.replace(gradient, partial_sums=None)


def make(rows, width, function, gated, dtype, device, layout="contiguous"):
    x = random(rows, width * (1 + gated), dtype, device, layout)
    dy = random(rows, width, dtype, device, layout)
    return Activated(x, function, gated), ActivationGradient(dy, x, function, gated, sums_columns=True)


def check_sums(gradient, values):
    """They are those of the rounded values."""
    assert gradient.partial_sums.dtype == FP32
    assert_rounded(kernels.column_sums(gradient, FP32), array(values).sum(0), np.abs(array(values)).sum(0))


def check_values(forward, gradient):
    x, dy, kind = array(forward.x), array(gradient.dy), (forward.function, forward.gated)
    y, dx = kernels.materialize(forward), kernels.materialize(gradient)
    assert y.dtype == dx.dtype == forward.x.dtype and y.is_contiguous() and dx.is_contiguous()
    assert_rounded(y, producer_oracle.activated(x, *kind))
    assert_rounded(dx, producer_oracle.activation_gradient(dy, x, *kind))
    check_sums(gradient, dx)
    return y, dx


@either_kind
@pytest.mark.parametrize("function", FUNCTIONS)
def test_values(device, function, gated):
    forward, gradient = make(21, 75, function, gated, FP32, device)
    forward.x.mul_(3)
    y, dx = check_values(forward, gradient)
    check_cast(dataclasses.replace(forward), y, "delayed", True)
    check_cast(afresh(gradient), dx, "delayed", True)


@either_kind
@pytest.mark.parametrize(
    ("rows", "width", "layout"),
    [
        (35, 130, "transposed"),
        (7, 67, "stepped"),
        (5, 40, "broadcast"),
        (1, 1, "contiguous"),
        (0, 200, "contiguous"),
        (3, 0, "contiguous"),
    ],
)
def test_any_shape_and_stride(device, rows, width, layout, gated):
    forward, gradient = make(rows, width, "silu", gated, DTYPES[(rows + gated) % 3], device, layout)
    y, dx = check_values(forward, gradient)
    check_cast(dataclasses.replace(forward), y, "delayed", True)
    check_cast(gradient := afresh(gradient), dx, "delayed", True)
    check_sums(gradient, dx)


@pytest.mark.parametrize(("name", "both"), CASTS)
def test_fused_casts(device, name, both):
    # All values are far below sigmoid(0), which is what padding would give.
    x = random(37, 139, BF16, device) - 8
    check_cast(
        Activated(x, "sigmoid", False), kernels.materialize(Activated(x, "sigmoid", False)), name, both
    )


# A half is whole tiles, whole blocks of 32 but not whole tiles, or neither.
WIDTHS = 128, 96, 75


@pytest.mark.parametrize(
    ("name", "both", "width"),
    [
        (name, both, width)
        for place, (name, both) in enumerate(CASTS)
        for width in (WIDTHS if both and name != "current" else [WIDTHS[place % 3]])
    ],
)
def test_fused_casts_of_a_gated_gradient(device, name, both, width):
    gradient = make(67 if width == 96 else 19, width, "silu", True, BF16, device)[1]
    values = kernels.materialize(afresh(gradient))
    check_cast(gradient, values, name, both)
    check_sums(gradient, values)


@pytest.mark.parametrize(("width", "gated"), [(160, True), (32, True), (139, True), (21, True), (75, False)])
def test_an_fp8_input(device, width, gated):
    x = random(19, width * (1 + gated), FP32, device) * 2.0 ** random(19, width * (1 + gated), FP32, device)
    copy = kernels.cast_blocks(x, oracle.E4M3, kernels.BLOCK_1X32, rule=kernels.MX_RULE)[0]
    rounded = block_oracle.round_trip(x, kernels.BLOCK_1X32, oracle.E4M3, e8m0=True).numpy()
    gradient = ActivationGradient(random(19, width, BF16, device), copy, "gelu", gated, sums_columns=True)
    values = kernels.materialize(afresh(gradient))
    assert_rounded(values, producer_oracle.activation_gradient(array(gradient.dy), rounded, "gelu", gated))
    check_cast(gradient, values, "delayed", True)
    check_sums(gradient, values)
    check_cast(gradient, values, "1x128", True)


def test_only_the_first_use_writes_the_sums(device):
    gradient = make(5, 64, "relu", True, BF16, device)[1]
    parts = kernels.amax(gradient)
    sums = gradient.partial_sums.fill_(7)
    kernels.cast(gradient, oracle.E5M2, amax=parts)
    kernels.materialize(gradient)
    assert gradient.partial_sums is sums and (sums == 7).all()


def test_sums_of_many_rows(device):
    gradient = make(1, 40, "relu", False, BF16, device)[1]
    gradient.partial_sums = random(300, 40, FP32, device)
    assert_rounded(kernels.column_sums(gradient, None), array(gradient.partial_sums).sum(0))


TORCH = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "srelu": lambda x: x.relu() ** 2,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}


@either_kind
@pytest.mark.parametrize("function", FUNCTIONS)
def test_non_finite_values_spread_as_in_torch(device, function, gated):
    special = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.5, -1.5, 200.0, -200.0])
    a, b, dy = torch.cartesian_prod(special, special[:6], special[:6]).t()[:, :, None]
    if function == "qgelu":
        # Autograd adds two products here, and so makes NaN of some infinite gradients.
        b, dy = (part.nan_to_num(math.nan, 2.0, -2.0) for part in (b, dy))
    x = (torch.cat([a, b], 1) if gated else a).reshape(18, 16, -1).transpose(1, 2).reshape(18, -1)
    x, dy = x.clone().requires_grad_(), dy.reshape(18, 16)
    y = TORCH[function](x[:, :16]) * (x[:, 16:] if gated else 1)
    y.backward(dy)
    there = x.detach().to(device)
    forward = kernels.materialize(Activated(there, function, gated))
    backward = kernels.materialize(ActivationGradient(dy.to(device), there, function, gated))
    torch.testing.assert_close((forward.cpu(), backward.cpu()), (y, x.grad), equal_nan=True)
