"""A cast whose rule is stochastic: its columnwise copy picks a neighbour, and is right on average."""

import numpy as np
import pytest
import torch

import block_oracle
import distfp8_kernels as kernels
import oracle
from distfp8_kernels import Block, ScaleRule, reference
from oracle import E4M3, E5M2

BLOCKS = {
    "tensor": ((None, None), {}),
    "row": ((1, None), {"power_of_two": True}),
    "1x128": ((1, 128), {}),
    "128x128": ((128, 128), {"power_of_two": True}),
    "1x32": ((1, 32), {"e8m0": True}),
}


def values_of(copy, rows):
    """Of a transposed copy, unscaled and the original way round."""
    return copy.data.cpu().double().numpy()[:, :rows].T


def neighbours(scaled, dtype):
    table = oracle.magnitudes(dtype)
    grid, scaled = np.concatenate([-table[:0:-1], table]), np.clip(scaled, -table[-1], table[-1])
    return grid[np.searchsorted(grid, scaled, "right") - 1], grid[np.searchsorted(grid, scaled, "left")]


def wide_ranging(rows, cols):
    return torch.randn(rows, cols) * torch.exp2(torch.randint(-22, 1, (rows, cols)))


def check_copies(x, first, second, block, dtype, rule):
    code, _ = block_oracle.encode(x, block, dtype, **rule)
    assert torch.equal(first.data.view(torch.uint8).cpu(), code)
    scales = block_oracle.scales(block_oracle.amax(x, block[::-1]), dtype, **rule)
    scaled = x.float().numpy() * block_oracle.per_element(scales, block[::-1], x.shape)
    (below, above), found = neighbours(scaled, dtype), values_of(second, len(x))
    assert ((found == below) | (found == above)).all()
    assert not second.data.view(torch.uint8)[:, len(x) :].any()
    # A quarter of evenly spread values go to the farther one.
    farther = np.abs(found - scaled) > (above - below) / 2
    assert 0.1 < farther.mean() < 0.3


@pytest.mark.parametrize("name", BLOCKS)
def test_only_the_columnwise_copy_changes_and_only_to_a_neighbour(device, name):
    (block, rule), dtype = BLOCKS[name], E5M2 if name == "tensor" else E4M3
    x, options = wide_ranging(141, 72), {"rule": ScaleRule(**rule, stochastic=True), "columnwise": True}
    if name == "tensor":
        copies = kernels.cast(x.to(device), dtype, **options)
    else:
        copies = kernels.cast_blocks(x.to(device), dtype, Block(*block), **options)
    check_copies(x, *copies, block, dtype, rule)


@pytest.mark.parametrize("name", ["tensor", "1x32"])
def test_each_expert_is_rounded_as_the_reference_rounds_it_alone(device, name):
    (block, rule), counts, x = BLOCKS[name], [37, 0, 70], wide_ranging(107, 48).bfloat16()
    stochastic, groups = ScaleRule(**rule, stochastic=True), kernels.Groups(counts, 107, device)
    copies = kernels.cast_groups(x.to(device), groups, E4M3, Block(*block), rule=stochastic, columnwise=True)
    for part, first, second in zip(x.split(counts), *(copy.split() for copy in copies), strict=True):
        if len(part):
            check_copies(part, first, second, block, E4M3, rule)
            alone = reference.cast_in_blocks(part, E4M3, Block(*block[::-1]), stochastic, None, True)
            assert (values_of(second, len(part)) == alone.data.double().numpy()).all()


def rounded(x, dtype, device):
    rule, scale = ScaleRule(stochastic=True), torch.ones(1, device=device)
    copy = kernels.cast(x.to(device), dtype, scale=scale, rule=rule, rowwise=False, columnwise=True)[1]
    return values_of(copy, len(x))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_the_mean_over_equal_values_is_that_value(device, dtype):
    table, rows = oracle.magnitudes(dtype), 1024
    # Below the smallest subnormal, among the subnormals, across their end, across a binade, and at the top.
    lower = np.array([0, 1, 3, 7, 8, 63, 64, len(table) - 2]).repeat(8)
    share = np.tile([0.02, 0.1, 0.25, 0.4, 0.5, 0.7, 0.9, 0.98], 8)
    spacing = table[lower + 1] - table[lower]
    values = torch.tensor(
        (table[lower] + share * spacing) * (-1) ** (np.arange(64) // 3), dtype=torch.float32
    )
    errors = (rounded(values.repeat(rows, 1), dtype, device) - values.numpy()) / spacing
    errors /= np.sqrt(share * (1 - share))
    assert np.abs(errors.mean(0)).max() < 4 / rows**0.5
    # Independent of those of the next row and column.
    for product in (errors[1:] * errors[:-1], errors[:, 1:] * errors[:, :-1]):
        assert abs(product.mean()) < 4 / product.size**0.5


def test_one_place_rounds_other_values_independently(device):
    """Else a token's place in the batch would lean the same way in every step."""
    ups = [rounded(torch.full((64, 64), 1.0625 + step / 2**20), E4M3, device) > 1 for step in range(2)]
    assert abs((ups[0] == ups[1]).mean() - 0.5) < 4 * 0.5 / 64


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_exact_values_stay_large_ones_saturate_and_others_are_nan(device, dtype):
    table = oracle.magnitudes(dtype)
    given = [*table, *-table, table[-1] * 1.01, -3e38, np.inf, -np.inf, np.nan]
    expected = np.array([*table, *-table, table[-1], -table[-1], np.nan, np.nan, np.nan])
    found = rounded(torch.tensor(given, dtype=torch.float32).repeat(32, 1), dtype, device)
    np.testing.assert_array_equal(found, np.tile(expected, (32, 1)))
