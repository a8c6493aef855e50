"""Block casts on both back ends against the oracle, bit for bit."""

import math

import pytest
import torch

import block_oracle
import distfp8_kernels as kernels
import oracle
import probes
from distfp8_kernels import MX_RULE, PLAIN_RULE, ScaleRule
from kernel_checks import BLOCKS, DTYPES, FP8, LAYOUTS, as_bytes, assert_transposed, every_value, sample


def assert_copy(copy, x, fp8, block, rule, largest=None, transposed=False):
    code, scale_inv = block_oracle.encode(x, block, fp8, largest, **rule._asdict())
    assert copy.data.dtype == fp8
    assert copy.scale_inv.dtype == (torch.float8_e8m0fnu if rule.e8m0 else torch.float32)
    assert copy.block == (block.transposed() if transposed else block)
    assert torch.equal(copy.scale_inv.cpu().float(), scale_inv.t() if transposed else scale_inv)
    if transposed:
        assert_transposed(copy, code)
    else:
        assert torch.equal(as_bytes(copy), code) and copy.data.is_contiguous()


def check_both_copies(x, fp8, block, rule):
    first, second = kernels.cast_blocks(x, fp8, block, rule=rule, columnwise=True)
    assert_copy(first, x, fp8, block, rule)
    assert_copy(second, x, fp8, block.transposed(), rule, transposed=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", BLOCKS)
def test_any_shape_and_stride(device, name, layout):
    # Every block meets every input type, and so does every layout.
    dtype = DTYPES[(list(BLOCKS).index(name) + list(LAYOUTS).index(layout)) % 3]
    x, (block, rule) = sample(layout, dtype, device), BLOCKS[name]
    check_both_copies(x, oracle.E4M3, block, rule)
    grids = kernels.block_amax(x, block, columnwise=True)
    for grid, shape in zip(grids, (block, block.transposed()), strict=True):
        assert grid.dtype == torch.float32 and grid.is_contiguous()
        assert torch.equal(grid.cpu(), torch.from_numpy(block_oracle.amax(x, shape)))


@pytest.mark.parametrize(("rowwise", "columnwise"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("name", BLOCKS)
def test_copies_that_keep_the_layout(device, name, rowwise, columnwise):
    x, (block, rule) = sample("ragged", torch.bfloat16, device)[:, :140], BLOCKS[name]
    wanted = {"rowwise": rowwise, "columnwise": columnwise}
    copies = kernels.cast_blocks(x, oracle.E5M2, block, rule=rule, transposed=False, **wanted)
    assert [copy is not None for copy in copies] == [rowwise, columnwise]
    for copy, shape in zip(copies, (block, block.transposed()), strict=True):
        if copy is not None:
            assert_copy(copy, x, oracle.E5M2, shape, rule)


@pytest.mark.parametrize("cols", [0, 1, 300, 8193, 16385])
def test_rows_of_any_length(device, cols):
    x, (block, rule) = torch.randn(3, cols, device=device), BLOCKS["row"]
    x[0, -1:], x[1], x[2, :1] = 100.0, math.nan, math.inf
    assert_copy(kernels.cast_blocks(x, oracle.E4M3, block, rule=rule)[0], x, oracle.E4M3, block, rule)


@pytest.mark.parametrize(
    ("cols", "columnwise", "reads"), [(16384, False, 1), (16385, False, 2), (64, True, 2)]
)
def test_what_a_row_cast_launches(triton_backend, cols, columnwise, reads):
    x = torch.ones(2, cols)
    with probes.launches() as trace:
        kernels.cast_blocks(x, oracle.E4M3, kernels.PER_ROW, columnwise=columnwise)
    assert trace.work == ["zero_", "_block_amax_kernel"] * (reads - 1) + ["_block_cast_kernel"]


@pytest.mark.parametrize("name", BLOCKS)
def test_a_given_amax_decides_the_scales(device, name):
    x, (block, rule) = sample("ragged", torch.float32, device)[:, :140], BLOCKS[name]
    # Too small, so that values saturate, and not contiguous.
    given = tuple((grid.t() * 0.3).contiguous().t() for grid in kernels.block_amax(x, block, columnwise=True))
    first, second = kernels.cast_blocks(x, oracle.E4M3, block, rule=rule, columnwise=True, amax=given)
    assert_copy(first, x, oracle.E4M3, block, rule, given[0].cpu().numpy())
    assert_copy(second, x, oracle.E4M3, block.transposed(), rule, given[1].cpu().numpy(), transposed=True)


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize(
    "rule",
    [PLAIN_RULE, ScaleRule(margin=2), ScaleRule(epsilon=0.5), ScaleRule(power_of_two=True), MX_RULE],
    ids=["plain", "margin", "epsilon", "power of two", "e8m0"],
)
def test_scale_rules_over_the_whole_range(device, fp8, rule):
    # Blocks whose amax is at, just below and just above each point where a rounded scale changes.
    edges = (oracle.limit(fp8) * 2.0 ** torch.arange(-165.0, 113, dtype=torch.float64)).float()
    sizes = torch.cat([edges.nextafter(torch.tensor(side)) for side in (0.0, math.inf)] + [edges])
    sizes = torch.cat([sizes, torch.tensor([torch.finfo(torch.float32).max, math.inf, math.nan])])
    x = (sizes[:, None] * torch.tensor([1, -0.7, 0.013])).to(device)
    copy = kernels.cast_blocks(x, fp8, kernels.BLOCK_1X32, rule=rule)[0]
    assert_copy(copy, x, fp8, kernels.BLOCK_1X32, rule)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["1x128", "1x32"])
def test_cast_of_every_16_bit_value(device, name, dtype):
    check_both_copies(every_value(dtype, device), oracle.E4M3, *BLOCKS[name])


def test_a_block_that_no_kernel_tiles_is_refused():
    with pytest.raises(ValueError, match="divide 128"):
        kernels.cast_blocks(torch.ones(4, 96), oracle.E4M3, kernels.Block(1, 48))


@pytest.mark.parametrize("amax", [None, torch.ones(3, 1), torch.ones(4, 1, dtype=torch.bfloat16)])
def test_an_amax_that_does_not_fit_is_refused(amax):
    with pytest.raises(ValueError, match=r"float32 tensor of shape \(4, 1\)"):
        kernels.cast_blocks(torch.ones(4, 96), oracle.E4M3, kernels.PER_ROW, amax=(amax, None))
