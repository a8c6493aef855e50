"""Collectives along dimension 0. FP8 travels as bytes, which every back end accepts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class InFlight(NamedTuple):
    """A collective that has started. `wait` orders later work behind it and returns its result."""

    result: Tensor
    work: dist.Work | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result


def _spelled(new: str, old: str) -> Callable[..., dist.Work | None]:
    # torch 2.13 deprecates the only spelling that 2.11 has.
    return getattr(dist, new, None) or getattr(dist, old)


def all_gather(shard: Tensor, group: ProcessGroup, async_op: bool = False) -> InFlight:
    shard = shard.contiguous()
    whole = shard.new_empty((shard.shape[0] * group.size(), *shard.shape[1:]))
    if not whole.numel():
        return InFlight(whole)
    buffers = (whole.view(torch.uint8), shard.view(torch.uint8)) if shard.itemsize == 1 else (whole, shard)
    gather = _spelled("all_gather_single", "all_gather_into_tensor")
    return InFlight(whole, gather(*buffers, group=group, async_op=async_op))


def reduce_scatter(partial: Tensor, group: ProcessGroup, async_op: bool = False) -> InFlight:
    shard = partial.new_empty((partial.shape[0] // group.size(), *partial.shape[1:]))
    if not shard.numel():
        return InFlight(shard)
    scatter = _spelled("reduce_scatter_single", "reduce_scatter_tensor")
    return InFlight(shard, scatter(shard, partial.contiguous(), group=group, async_op=async_op))


def all_reduce(partial: Tensor, group: ProcessGroup, async_op: bool = False) -> InFlight:
    """Sums a contiguous tensor in place."""
    if not partial.numel():
        return InFlight(partial)
    return InFlight(partial, dist.all_reduce(partial, group=group, async_op=async_op))


def all_reduce_max(values: Tensor, group: ProcessGroup) -> None:
    """In place. `values` must hold no NaN: back ends keep or drop it depending on the rank."""
    dist.all_reduce(values, op=dist.ReduceOp.MAX, group=group)
