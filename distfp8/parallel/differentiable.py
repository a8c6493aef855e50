"""Collectives along dimension 0 with gradients. They are torch's functional ones, so they compile."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8._compat import functional_collectives as _functional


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


class _GatherOrScatter(torch.autograd.Function):
    """A gather and a reduce-scatter: each is the backward pass of the other."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collective: Any, opposite: Any, size: int, group: str) -> Tensor:
        ctx.opposite, ctx.ranks = opposite, (size, group)
        return own_result(collective(tensor, size, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return ctx.opposite(gradient, *ctx.ranks), None, None, None, None


class _AllReduce(torch.autograd.Function):
    """Forward sums over the ranks. Backward passes on the gradient, which all ranks have alike."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: str) -> Tensor:
        return own_result(_functional.wait_tensor(_functional.all_reduce(partial.contiguous(), "sum", group)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _exchange(chunks: Tensor, group: str) -> Tensor:
    ones = [1] * len(chunks)
    return _functional.wait_tensor(_functional.all_to_all_single(chunks.contiguous(), ones, ones, group))


class _AllToAll(torch.autograd.Function):
    """Forward sends row i to rank i. Backward sends the gradients back."""

    @staticmethod
    def forward(ctx: Any, chunks: Tensor, group: str) -> Tensor:
        ctx.group = group
        return own_result(_exchange(chunks, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _exchange(gradient, ctx.group), None


class _SumGradient(torch.autograd.Function):
    """Forward passes on a replica. Backward sums what the ranks have made of it."""

    @staticmethod
    def forward(ctx: Any, replica: Tensor, group: str) -> Tensor:
        ctx.group = group
        return replica.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _functional.wait_tensor(_functional.all_reduce(gradient.contiguous(), "sum", ctx.group)), None


def all_to_all(chunks: Tensor, group: ProcessGroup) -> Tensor:
    return _AllToAll.apply(chunks, group.group_name)


def sum_gradient(replica: Tensor, group: ProcessGroup | None) -> Tensor:
    return replica if group is None else _SumGradient.apply(replica, group.group_name)


def all_gather(shard: Tensor, group: ProcessGroup) -> Tensor:
    return _GatherOrScatter.apply(shard, _gather, _scatter, group.size(), group.group_name)


def reduce_scatter(partial: Tensor, group: ProcessGroup) -> Tensor:
    return _GatherOrScatter.apply(partial, _scatter, _gather, group.size(), group.group_name)


def all_reduce(partial: Tensor, group: ProcessGroup) -> Tensor:
    return _AllReduce.apply(partial, group.group_name)


def _gather_features(shard: Tensor, size: int, group: str) -> Tensor:
    return torch.cat(_gather(shard[None], size, group).unbind(), dim=-1)


class _JoinFeatures(torch.autograd.Function):
    """Forward gathers along the last dimension. Every rank gets the same gradient, and keeps its part."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, size: int, group: str, rank: int) -> Tensor:
        ctx.place = size, rank
        return _gather_features(shard, size, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient.chunk(ctx.place[0], -1)[ctx.place[1]], None, None, None


class _SplitFeatures(torch.autograd.Function):
    """Forward keeps this rank's part of the last dimension. Backward gathers."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, size: int, group: str, rank: int) -> Tensor:
        ctx.ranks = size, group
        return whole.chunk(size, -1)[rank].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _gather_features(gradient, *ctx.ranks), None, None, None


def join_features(shard: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None:
        return shard
    return _JoinFeatures.apply(shard, group.size(), group.group_name, group.rank())


def split_features(whole: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None:
        return whole
    if whole.shape[-1] % group.size():
        raise ValueError(f"{whole.shape[-1]} input features cannot be split over {group.size()} ranks")
    return _SplitFeatures.apply(whole, group.size(), group.group_name, group.rank())
