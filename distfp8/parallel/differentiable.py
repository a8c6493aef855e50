"""Collectives along dimension 0 with gradients. They are torch's functional ones, so they compile."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

_functional = torch.ops._c10d_functional


def _gather(shard: Tensor, size: int, group: str) -> Tensor:
    return _functional.wait_tensor(_functional.all_gather_into_tensor(shard.contiguous(), size, group))


def _scatter(partial: Tensor, size: int, group: str) -> Tensor:
    return _functional.wait_tensor(
        _functional.reduce_scatter_tensor(partial.contiguous(), "sum", size, group)
    )


class _AllGather(torch.autograd.Function):
    """Forward gathers. Backward sums the ranks' gradients and hands each its part."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, size: int, group: str) -> Tensor:
        ctx.ranks = size, group
        return _gather(shard, size, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _scatter(gradient, *ctx.ranks), None, None


class _ReduceScatter(torch.autograd.Function):
    """Forward sums over the ranks and hands each its part. Backward gathers."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, size: int, group: str) -> Tensor:
        ctx.ranks = size, group
        return _scatter(partial, size, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, *ctx.ranks), None, None


class _AllReduce(torch.autograd.Function):
    """Forward sums over the ranks. Backward passes on the gradient, which all ranks have alike."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: str) -> Tensor:
        return _functional.wait_tensor(_functional.all_reduce(partial.contiguous(), "sum", group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def all_gather(shard: Tensor, group: ProcessGroup) -> Tensor:
    return _AllGather.apply(shard, group.size(), group.group_name)


def reduce_scatter(partial: Tensor, group: ProcessGroup) -> Tensor:
    return _ReduceScatter.apply(partial, group.size(), group.group_name)


def all_reduce(partial: Tensor, group: ProcessGroup) -> Tensor:
    return _AllReduce.apply(partial, group.group_name)
