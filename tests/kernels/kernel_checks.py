"""Checks of one back end on one device. The CPU tests and the GPU tests both run them."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

import distfp8_kernels as kernels
import oracle
from distfp8_kernels import reference, statistics_buffer

FP8 = [oracle.E4M3, oracle.E5M2]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = {
    "aligned": lambda x: x[:128, :256].contiguous(),
    "ragged": lambda x: x[:131, :267].contiguous(),
    "transposed": lambda x: x[:140, :70].t(),
    "stepped": lambda x: x[3::2, 1::3],
    "broadcast": lambda x: x[:1, :40].expand(33, 40),
    "one element": lambda x: x[:1, :1],
    "no rows": lambda x: x[:0, :48],
    "no columns": lambda x: x[:5, :0],
}
# A type decides how values are loaded and a layout from where, so each layout takes one type in turn.
LAYOUTS_AND_DTYPES = [*zip(LAYOUTS, itertools.cycle(DTYPES)), ("aligned", torch.bfloat16)]
BLOCKS = {
    "row": (kernels.PER_ROW, kernels.ScaleRule(power_of_two=True)),
    "1x128": (kernels.BLOCK_1X128, kernels.PLAIN_RULE),
    "128x128": (kernels.BLOCK_128X128, kernels.PLAIN_RULE),
    "1x32": (kernels.BLOCK_1X32, kernels.MX_RULE),
    "32x32": (kernels.BLOCK_32X32, kernels.MX_RULE),
}


def sample(layout, dtype, device):
    x = torch.randn(140, 270) * torch.logspace(-4, 2, 270)
    x[5, 4], x[7, 7], x[9, 10], x[11, 13] = math.inf, -math.inf, math.nan, -0.0
    return LAYOUTS[layout](x.to(device, dtype))


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256).to(device)


def near_ties(fp8, device):
    """fp32 values at and next to every midpoint between FP8 codes, where double rounding shows."""
    table = oracle.magnitudes(fp8)
    ties = torch.tensor((table[1:] + table[:-1]) / 2, dtype=torch.float32).view(torch.int32)
    values = (ties[:, None] + torch.tensor([-4097, -1, 0, 1, 4097], dtype=torch.int32)).view(torch.float32)
    return torch.cat([values, -values]).to(device)


def as_bytes(matrix):
    return matrix.data.view(torch.uint8).cpu()


def assert_transposed(matrix, expected):
    rows, cols = expected.shape
    assert matrix.data.shape == (cols, -(-rows // 16) * 16) and matrix.data.is_contiguous()
    assert torch.equal(as_bytes(matrix)[:, :rows], expected.t())
    assert not as_bytes(matrix)[:, rows:].any()


def check_given_scale(x, fp8, scale):
    scale_tensor, recorded = torch.tensor([scale], device=x.device), torch.tensor([1e-3], device=x.device)
    rowwise, columnwise = kernels.cast(x, fp8, scale=scale_tensor, columnwise=True, record_amax=recorded)
    expected = oracle.encode(x, scale, fp8)
    assert torch.equal(as_bytes(rowwise), expected) and rowwise.data.is_contiguous()
    assert_transposed(columnwise, expected)
    assert_transposed(kernels.transpose(rowwise), expected)
    assert recorded.item() == max(oracle.amax(x), np.float32(1e-3))
    assert rowwise.scale_inv.item() == np.float32(1) / np.float32(scale)
    plain = reference.cast(
        x.cpu(), fp8, scale_tensor.cpu(), None, kernels.PLAIN_RULE, True, False, None, None
    )[0]
    assert torch.equal(as_bytes(rowwise), plain.view(torch.uint8))


def check_own_scale(x, fp8, rule=kernels.PLAIN_RULE):
    parts = kernels.amax(x, out=torch.full((kernels.AMAX_PARTS,), math.inf, device=x.device))
    assert parts.max().item() == oracle.amax(x)
    used, recorded = torch.empty(1, device=x.device), torch.zeros(1, device=x.device)
    rowwise, columnwise = kernels.cast(x, fp8, amax=parts, rule=rule, record_scale=used, record_amax=recorded)
    assert recorded.item() == oracle.amax(x)
    scale = oracle.scale_for(max(oracle.amax(x), rule.epsilon), fp8, rule.margin)
    if rule.power_of_two:
        scale = 2.0 ** (math.frexp(scale)[1] - 1)
    assert used.item() == scale and columnwise is None
    assert rowwise.scale_inv.item() == np.float32(1) / np.float32(scale)
    assert torch.equal(as_bytes(rowwise), oracle.encode(x, scale, fp8))
    unaided = kernels.cast(x, fp8, rule=rule, record_amax=recorded.zero_())[0]
    assert torch.equal(as_bytes(unaided), as_bytes(rowwise)) and torch.equal(
        unaided.scale_inv, rowwise.scale_inv
    )
    assert recorded.item() == oracle.amax(x)


def check_update(length, slots, margin, most_recent, device, power_of_two=False):
    history = torch.rand(length, slots) * torch.logspace(-39, 30, slots)
    history[0, 1::3] = 0
    scale = torch.rand(slots)
    new_history, new_scale = history.to(device, copy=True), scale.to(device, copy=True)
    rule = kernels.ScaleRule(margin, power_of_two=power_of_two)
    kernels.update_scales(new_history, new_scale, 448.0, rule, most_recent)
    for slot, column in enumerate(history.t().tolist()):
        expected = scale[slot].item()
        if column[0]:
            expected = oracle.scale_for(column[0] if most_recent else max(column), oracle.E4M3, margin)
            if power_of_two:
                expected = 2.0 ** (math.frexp(expected)[1] - 1)
            column = [0, *column[2:], column[0]][:length]
        assert new_history[:, slot].tolist() == column
        assert new_scale[slot].item() == expected


def check_statistics(x):
    """Counts and extremes are exact. Sums differ from the reference's by their order alone."""
    scale = torch.tensor([3.3], device=x.device)
    copy = kernels.cast(x, oracle.E4M3, scale=scale, rowwise=False, columnwise=True)[1].untransposed(len(x))
    actual, expected = statistics_buffer.blank(2, x.device), statistics_buffer.blank(2, "cpu")
    kernels.statistics(x, actual[0])
    kernels.fp8_statistics(x, copy, actual[1])
    if x.numel():
        copy = kernels.QuantizedMatrix(copy.data.cpu(), copy.scale_inv.cpu())
        reference.statistics(x.cpu(), expected[0])
        reference.fp8_statistics(x.cpu(), copy, expected[1])
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-11, atol=0, equal_nan=True)


def check_fp8_statistics(x, copy):
    actual, expected = statistics_buffer.blank(1, x.device)[0], statistics_buffer.blank(1, "cpu")[0]
    kernels.fp8_statistics(x, copy, actual)
    if x.numel():
        reference.fp8_statistics(
            x.cpu(), replace(copy, data=copy.data.cpu(), scale_inv=copy.scale_inv.cpu()), expected
        )
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-11, atol=0, equal_nan=True)


def check_gemm(rows, depth, cols, dtype, device, tolerance):
    x, weight = torch.randn(depth, rows, device=device), torch.randn(cols, depth, device=device)
    bias, scale = torch.randn(cols, device=device).to(dtype), torch.tensor([37.0], device=device)
    a = kernels.cast(x, oracle.E5M2, scale=scale, rowwise=False, columnwise=True)[1]
    b = kernels.cast(weight, oracle.E4M3, scale=scale)[0]
    product = oracle.round_trip(x, 37, oracle.E5M2).T @ oracle.round_trip(weight, 37, oracle.E4M3).T
    result = kernels.gemm(a, b, dtype, bias=bias)
    assert result.dtype == dtype and result.is_contiguous()
    oracle.assert_close(result, product + bias.double().cpu(), tolerance)
    for offset in (0, 1):
        out = torch.full((rows * cols + offset,), math.nan, dtype=dtype, device=device)[offset:]
        kernels.gemm(a, b, dtype, out=out.view(rows, cols))
        oracle.assert_close(out.view(rows, cols), product, tolerance)
