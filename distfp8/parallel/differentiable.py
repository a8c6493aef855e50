"""Collectives along dimension 0 with gradients. They are torch's functional ones, so they compile."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

_functional = torch.ops._c10d_functional


def own_result(y: Tensor) -> Tensor:
    """What the `forward` of an autograd function returns if the compiler may trace it.

    In torch 2.11 its gradient is zero if two traced calls returned the same object, as `to` and `wait` may.
    """
    return y.clone() if torch.compiler.is_dynamo_compiling() else y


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
        return own_result(_gather(shard, size, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _scatter(gradient, *ctx.ranks), None, None


class _ReduceScatter(torch.autograd.Function):
    """Forward sums over the ranks and hands each its part. Backward gathers."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, size: int, group: str) -> Tensor:
        ctx.ranks = size, group
        return own_result(_scatter(partial, size, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gather(gradient, *ctx.ranks), None, None


class _AllReduce(torch.autograd.Function):
    """Forward sums over the ranks. Backward passes on the gradient, which all ranks have alike."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: str) -> Tensor:
        return own_result(_functional.wait_tensor(_functional.all_reduce(partial.contiguous(), "sum", group)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def all_gather(shard: Tensor, group: ProcessGroup) -> Tensor:
    return _AllGather.apply(shard, group.size(), group.group_name)


def reduce_scatter(partial: Tensor, group: ProcessGroup) -> Tensor:
    return _ReduceScatter.apply(partial, group.size(), group.group_name)


def all_reduce(partial: Tensor, group: ProcessGroup) -> Tensor:
    return _AllReduce.apply(partial, group.group_name)
