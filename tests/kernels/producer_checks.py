"""Holds each fused cast of a producer to the cast of its materialized values, bit for bit."""

import torch

import distfp8_kernels as kernels
import oracle
from distfp8_kernels import reference
from kernel_checks import BLOCKS

# The kind of scale, and whether the transposed copy is wanted too.
CASTS = [(name, both) for name in ("delayed", "current", *BLOCKS) for both in (False, True)]


def random(rows, cols, dtype, device, layout="contiguous"):
    if layout == "transposed":
        return torch.randn(cols, rows).to(device, dtype).t()
    if layout == "stepped":
        return torch.randn(2 * rows, 3 * cols + 1).to(device, dtype)[::2, 1::3]
    if layout == "broadcast":
        return torch.randn(1, cols).to(device, dtype).expand(rows, cols)
    return torch.randn(rows, cols).to(device, dtype)


def fused_cast(x, name, both):
    """The two copies, and the amax that was recorded."""
    recorded = torch.empty(1, device=x.device).zero_()
    if name in BLOCKS:
        block, rule = BLOCKS[name]
        return kernels.cast_blocks(x, oracle.E4M3, block, rule=rule, columnwise=both), None
    scaling = {"amax": kernels.amax(x)} if name == "current" else {"scale": recorded + 37}
    return kernels.cast(x, oracle.E4M3, columnwise=both, record_amax=recorded, **scaling), recorded


def _plain_cast(x, name, both):
    if name in BLOCKS:
        return reference.cast_blocks(x, oracle.E4M3, *BLOCKS[name], True, both, True, None, None)
    scale = oracle.scale_for(oracle.amax(x), oracle.E4M3) if name == "current" else 37
    scale = torch.tensor([scale], dtype=torch.float32)
    *copies, scale_inv = reference.cast(
        x, oracle.E4M3, scale, None, kernels.PLAIN_RULE, True, both, None, None
    )
    return [None if data is None else kernels.QuantizedMatrix(data, scale_inv) for data in copies]


def check_cast(producer, values, name, both):
    copies, recorded = fused_cast(producer, name, both)
    assert recorded is None or recorded.item() == oracle.amax(values)
    for copy, expected in zip(copies, _plain_cast(values.cpu(), name, both), strict=True):
        assert (copy is None) == (expected is None)
        if copy is not None:
            assert torch.equal(copy.data.view(torch.uint8).cpu(), expected.data.view(torch.uint8))
            assert torch.equal(copy.scale_inv.cpu().float(), expected.scale_inv.float())
