"""Groups, and their casts: each group gets the bytes and the scales that the oracle gives it alone."""

import math
import pickle

import numpy as np
import pytest
import torch

import block_oracle
import distfp8_kernels as kernels
import oracle
import producer_oracle
from distfp8_kernels import PER_TENSOR, Activated, ActivationGradient, Groups, QuantizedMatrix
from group_checks import CASTS, COUNTS, FEW, cast, groups_of, parts, poisoned, round_trips, values  # noqa: F401
from kernel_checks import as_bytes
from oracle import E4M3, E5M2
from producer_oracle import array, assert_rounded

pytestmark = pytest.mark.usefixtures("poisoned")


def check_copies(copies, x, counts, name, fp8):
    block, rule = CASTS[name]
    for axis, copy in enumerate(copies):
        if copy is None:
            continue
        assert copy.form == (block, copy.groups, axis) and copy.data.is_contiguous()
        step, start = max(block.cols or 1, 16) if axis else 1, 0
        for part, matrix in zip(parts(x, counts), copy.split(), strict=True):
            code, scale_inv = block_oracle.encode(part.t() if axis else part, block, fp8, **rule._asdict())
            padded = torch.nn.functional.pad(code, (0, -len(part) % step))
            assert torch.equal(as_bytes(copy).narrow(axis, start, padded.shape[axis]), padded)
            scales = torch.atleast_2d(matrix.scale_inv).float().cpu()
            assert torch.equal(scales[:, : scale_inv.shape[1]], scale_inv)
            start += padded.shape[axis]
        assert start == copy.shape[axis] or copy.groups.counts is None
        nobodys = torch.zeros(len(x) - sum(counts), x.shape[1]).transpose(0, axis)
        expected = torch.cat([*round_trips(x, counts, name, fp8, axis), nobodys], axis).float()
        for matrix in copy, kernels.join(copy.split(), copy.groups, axis):
            torch.testing.assert_close(matrix.dequantize().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", CASTS)
def test_each_group_is_cast_as_if_alone(device, name):
    x = values(COUNTS, 144 if "128" in name else 48, device)
    x[3, 4], x[20, 5] = math.inf, math.nan
    check_copies(cast(x, groups_of(COUNTS, device), name, E4M3), x, COUNTS, name, E4M3)


@pytest.mark.parametrize("name", ["tensor", "row", "1x128", "32x32"])
def test_counts_on_the_device_with_a_given_amax(device, name):
    x, groups, block = values(FEW, 35, device, 9), groups_of(FEW, device, 9), CASTS[name][0]
    amax = kernels.group_amax(x, groups, block, columnwise=True)
    for grid, shape in zip(amax, (block, block.transposed()), strict=True):
        expected = np.concatenate([block_oracle.amax(part, shape) for part in parts(x, FEW)]).ravel()
        assert grid.is_contiguous() and not grid.flatten()[len(expected) :].any()
        assert grid.flatten()[: len(expected)].tolist() == expected.tolist()
    check_copies(cast(x, groups, name, E5M2, amax=amax), x, FEW, name, E5M2)


@pytest.mark.parametrize(("name", "rowwise"), [("tensor", 0), ("tensor", 1), ("row", 1), ("128x128", 0)])
def test_one_copy_of_a_strided_matrix(device, name, rowwise):
    x = values(FEW, 20, device).t().contiguous().t()
    copies = cast(x, groups_of(FEW, device), name, E4M3, rowwise=bool(rowwise), columnwise=not rowwise)
    assert copies[rowwise] is None
    check_copies(copies, x, FEW, name, E4M3)


@pytest.mark.parametrize(("counts", "cols"), [([0, 0], 16), ([3, 0], 0)], ids=str)
@pytest.mark.parametrize("name", ["tensor", "row", "1x128"])
def test_empty_matrices(device, name, counts, cols):
    x = values(counts, cols, device)
    check_copies(cast(x, groups_of(counts, device), name, E4M3), x, counts, name, E4M3)


def test_delayed_scales_are_used_and_recorded_for_each_group(device):
    x, groups = values(FEW, 16, device, 3), groups_of(FEW, device, 3)
    scale, amax, used = torch.tensor([[3, 5, 7, 300, 11.0], [0, 2, 100, 0, 0], [9] * 5], device=device)
    # As in a table of delayed scales, whose other slots are the other operands'.
    scale, amax = (vector.repeat_interleave(stride)[1::stride] for vector, stride in ((scale, 2), (amax, 3)))
    copies = cast(x, groups, "tensor", E4M3, scale=scale, record_amax=amax, record_scale=used)
    largest = [oracle.amax(part) for part in parts(x, FEW)]
    assert amax.tolist() == [largest[0], 2, 100, largest[3], 0] and used.tolist() == [3, 5, 7, 300, 11]
    for part, factor, matrix in zip(parts(x, FEW), scale.tolist(), copies[0].split(), strict=True):
        assert torch.equal(as_bytes(matrix), oracle.encode(part, factor, E4M3))
        assert matrix.scale_inv.item() == np.float32(1) / np.float32(factor)
    # Another rank has rows of the second group.
    given = torch.tensor([1, 2, 4, 8, 0.0], device=device)
    cast(x, groups, "tensor", E4M3, amax=(given, given), record_amax=amax.zero_(), record_scale=used)
    assert amax.tolist() == given.tolist() and used.tolist() == [448, 224, 112, 56, 1]


# The widths give tiles in pairs that overlap, tiles across both halves, and tiles within one half.
@pytest.mark.parametrize(
    ("name", "width", "gated"),
    [("tensor", 80, True), ("1x32", 21, True), ("1x128", 128, True), ("row", 24, False)],
)
def test_an_activation_times_its_probability(device, name, width, gated):
    counts, kind = [19, 0, 5], ("silu", gated)
    x, dy = (torch.randn(26, cols, device=device) for cols in (width * (1 + gated), width))
    probs, groups = torch.rand(26, 2, device=device)[:, 0], groups_of(counts, device, 2)
    activated, column = producer_oracle.activated(array(x), *kind), array(probs)[:, None]
    y = kernels.materialize(Activated(x, *kind, probs))
    assert_rounded(y, activated * column)
    check_copies(cast(Activated(x, *kind, probs), groups, name, E4M3), y, counts, name, E4M3)

    alone, fused = (ActivationGradient(dy, x, *kind, sums_columns=True, probs=probs) for _ in range(2))
    dx, terms = kernels.materialize(alone), array(dy) * activated
    assert_rounded(dx, producer_oracle.activation_gradient(array(dy) * column, array(x), *kind))
    check_copies(cast(fused, groups, name, E5M2), dx, counts, name, E5M2)
    assert fused.probs_sums is not None and torch.equal(fused.value, dx)
    for gradient in alone, fused:
        assert_rounded(kernels.probs_gradient(gradient), terms.sum(1), np.abs(terms).sum(1))
    sums = torch.stack([part.double().sum(0) for part in parts(dx, counts)])
    oracle.assert_close(kernels.group_column_sums(fused, groups, torch.float32), sums, 1e-6)


def test_a_norm_is_cast_in_groups(device):
    x, gain = values(FEW, 32, device), torch.rand(32, device=device)
    fused, alone = (kernels.Normalized(x, gain, None, 1e-5, True, False, x.dtype) for _ in range(2))
    check_copies(
        cast(fused, groups_of(FEW, device), "row", E4M3), kernels.materialize(alone), FEW, "row", E4M3
    )


@pytest.mark.parametrize(
    ("counts", "clamped"),
    [([5, -3, 4], (5, 0, 4)), ([7, 2**62, 2**62], (7, 13, 0)), ([-(2**63), 0, 0], (0, 0, 0))],
    ids=str,
)
def test_bad_counts_on_the_device_are_clamped(device, counts, clamped):
    groups = Groups.unchecked(torch.tensor(counts, device=device), 20)
    assert groups.counts is None and groups.read_counts() == clamped
    assert groups.ends.dtype == torch.int32 and groups.ends.tolist() == np.cumsum(clamped).tolist()
    x = values(clamped, 16, device, 20 - sum(clamped))
    check_copies(cast(x, groups, "tensor", E4M3), x, list(clamped), "tensor", E4M3)


@pytest.mark.gpu
def test_counts_on_a_gpu_are_taken_as_they_come():
    assert Groups(torch.tensor([3, -1], device="cuda"), 5, "cuda").read_counts() == (3, 0)


def cast_of(rows=3, block=PER_TENSOR, device="cpu", **options):
    return kernels.cast_groups(torch.ones(rows, 4), Groups([1, 2], 3, device), E4M3, block, **options)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "group 1 has -1 rows", lambda: Groups([4, -1], 3, "cpu")),
        (ValueError, "sum to 4, but there are 3 rows", lambda: Groups(torch.tensor([2, 2]), 3, "cpu")),
        (ValueError, "at least one", lambda: Groups([], 0, "cpu")),
        (ValueError, "one count for each", lambda: Groups(torch.tensor([[3]]), 3, "cpu")),
        (TypeError, "integers", lambda: Groups([1.5, 1.5], 3, "cpu")),
        (TypeError, "integers", lambda: Groups.unchecked(torch.ones(3), 3)),
        (ValueError, "of 3 rows, but the matrix has 2", lambda: cast_of(rows=2)),
        (ValueError, "groups are on meta", lambda: cast_of(device="meta")),
        (ValueError, r"scale must be .* \(2,\)", lambda: cast_of(scale=torch.ones(3))),
        (ValueError, "for per-tensor", lambda: cast_of(block=kernels.PER_ROW, scale=torch.ones(2))),
        (ValueError, "the amax of", lambda: cast_of(block=kernels.PER_ROW, amax=(torch.ones(2, 1), None))),
    ],
)
def test_misfits_raise(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_pickles_keep_the_groups_and_those_without_any_load():
    for groups in groups_of(FEW, "cpu"), groups_of(FEW, "cpu", 2):
        copy = pickle.loads(pickle.dumps(groups))
        assert copy.matches(groups) and torch.equal(copy.table, groups.table)
    old = QuantizedMatrix.__new__(QuantizedMatrix)
    old.__setstate__((None, {"data": None, "scale_inv": None, "block": PER_TENSOR}))
    assert old.form == (PER_TENSOR, None, 0)
