"""What the tests of grouped kernels share: counts, inputs, and the oracle applied to one group at a time."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import block_oracle
import distfp8_kernels as kernels
from distfp8_kernels import Block, Groups
from kernel_checks import BLOCKS

COUNTS = [0, 1, 17, 300]
FEW = [19, 0, 1, 32, 0]
CASTS = {
    **BLOCKS,
    "tensor": (kernels.PER_TENSOR, kernels.PLAIN_RULE),
    "column": (Block(None, 1), kernels.PLAIN_RULE),
    "2x4": (Block(2, 4), kernels.PLAIN_RULE),
}


class _Poison(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__:
            # All bits set is NaN in every float type.
            result.untyped_storage().fill_(255)
        return result


@pytest.fixture
def poisoned():
    """Whatever is allocated and not written holds NaN."""
    with _Poison():
        yield


def groups_of(counts, device, unused=None):
    """With a number of `unused` rows, the counts are on the device."""
    if unused is None:
        return Groups(counts, sum(counts), device)
    return Groups.unchecked(torch.tensor(counts, device=device), sum(counts) + unused)


def values(counts, cols, device, unused=None, dtype=torch.bfloat16):
    """Each group has another size, and each block too. Nobody's rows are huge or NaN."""
    parts = [
        torch.randn(count, cols) * 2.0 ** (i % 3) * (1 + torch.rand(count, 1))
        for i, count in enumerate(counts)
    ]
    nobodys = torch.full((unused or 0, cols), 1e4)
    nobodys[:, ::2] = math.nan
    return (torch.cat([*parts, nobodys]) * torch.linspace(1, 3, cols)).to(device, dtype)


def parts(x, counts):
    return x[: sum(counts)].cpu().split(counts)


def round_trips(x, counts, name, fp8, transposed=False):
    block, rule = CASTS[name]
    return [
        block_oracle.round_trip(part.t() if transposed else part, block, fp8, **rule._asdict())
        for part in parts(x, counts)
    ]


def cast(x, groups, name, fp8, **options):
    block, rule = CASTS[name]
    return kernels.cast_groups(x, groups, fp8, block, rule=rule, **{"columnwise": True} | options)
