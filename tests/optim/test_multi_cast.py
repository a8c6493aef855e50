"""Many matrices in one launch, against the definition of each one's cast."""

import pytest
import torch

import block_oracle
from distfp8_kernels import Block, QuantizedMatrix, ScaleRule
from distfp8_kernels.multi_cast import multi_amax, multi_cast
from distfp8_kernels.multi_cast_jobs import CastJob
from layers import uneven
from oracle import E4M3

KINDS = {
    "tensor": ((None, None), {}),
    "row": ((1, None), {"power_of_two": True}),
    "1x128": ((1, 128), {}),
    "128x128": ((128, 128), {"power_of_two": True}),
    "1x32": ((1, 32), {"e8m0": True}),
}


def destination(shape, block, rule, device):
    grid = (1,) if block == Block() else block.grid(*shape)
    scale_inv = torch.empty(grid[::-1], dtype=torch.float8_e8m0fnu if rule.e8m0 else None, device=device).t()
    return QuantizedMatrix(torch.full(shape, 7.0, device=device).to(E4M3), scale_inv, block)


@pytest.mark.parametrize("name", KINDS)
def test_each_matrix_gets_its_own_bytes_and_scales(device, name):
    (block, options), jobs = KINDS[name], []
    block, rule = Block(*block), ScaleRule(**options)
    wide = uneven(144, 160).to(device, torch.bfloat16)
    wide[3, 5], wide[7, 9] = torch.inf, torch.nan
    for x in (wide, wide[:16] * 3, wide[:0], uneven(35, 17).to(device).t()):
        rows, cols = x.shape
        copies = [destination(shape, block, rule, device) for shape in (x.shape, (cols, -(-rows // 16) * 16))]
        grids = [torch.zeros(each.grid(rows, cols), device=device) for each in (block, block.transposed())]
        grids = [None] * 2 if None not in block else grids[:1] * 2 if name == "tensor" else grids
        jobs.append(CastJob(x, rule, *copies, *grids, dtype=torch.bfloat16))
    multi_amax([job.measurement for job in jobs if job.has_amax])()
    multi_cast(jobs)()
    for job in (job for job in jobs if job.x.numel()):
        for x, copy in ((job.x, job.rowwise), (job.x.t(), job.columnwise)):
            code, scale_inv = block_oracle.encode(x.bfloat16(), block, E4M3, **options)
            found, padding = copy.data.view(torch.uint8).cpu().tensor_split([x.shape[1]], 1)
            is_nan = code & 0x7F == 0x7F
            assert torch.equal(found[~is_nan], code[~is_nan]) and (found[is_nan] & 0x7F == 0x7F).all()
            assert torch.equal(copy.scale_inv.float().cpu().reshape(scale_inv.shape), scale_inv)
            assert not padding.any()


def test_a_misfit_is_refused_before_a_kernel_writes_past_it():
    copy = destination((16, 16), Block(1, 32), ScaleRule(), "cpu")
    with pytest.raises(ValueError, match=r"must be \(32, 16\)"):
        multi_cast([CastJob(torch.ones(32, 16), ScaleRule(), copy)])
