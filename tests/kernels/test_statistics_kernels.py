import pytest
import torch

import distfp8_kernels as kernels
import oracle
from kernel_checks import BLOCKS, LAYOUTS_AND_DTYPES, check_fp8_statistics, check_statistics, sample


@pytest.mark.parametrize(("layout", "dtype"), LAYOUTS_AND_DTYPES, ids=str)
def test_statistics(device, layout, dtype):
    x = sample(layout, dtype, device)
    check_statistics(x)
    check_statistics(x.nan_to_num(1.0, 2.0, 3.0))


@pytest.mark.parametrize("name", BLOCKS)
def test_statistics_of_block_scales(device, name):
    x, (block, rule) = sample("ragged", torch.bfloat16, device), BLOCKS[name]
    # Only blocks of 128 need that many rows to have a second.
    x = x if 128 in block else x[:35]
    # An amax that is too small makes overflows to count.
    amax = tuple(grid * 0.4 for grid in kernels.block_amax(x, block, columnwise=True))
    check_fp8_statistics(x, kernels.cast_blocks(x, oracle.E5M2, block, rule=rule)[0])
    finite = x.nan_to_num(1.0, 2.0, 3.0)
    first, second = kernels.cast_blocks(finite, oracle.E4M3, block, rule=rule, columnwise=True, amax=amax)
    check_fp8_statistics(finite, first)
    check_fp8_statistics(finite, second.untransposed(len(x)))


def test_statistics_of_the_smallest_e8m0_scale(device):
    x = torch.tensor([[0.0, 1e-37], [3.0, 4.0]], device=device)
    check_fp8_statistics(x, kernels.cast_blocks(x, oracle.E4M3, kernels.BLOCK_1X32, rule=kernels.MX_RULE)[0])
