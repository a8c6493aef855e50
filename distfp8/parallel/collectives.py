"""Collectives along dimension 0. FP8 travels as bytes, which every back end accepts."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.capture import refuse_capture
from distfp8_kernels import Operand, QuantizedMatrix
from distfp8_kernels.partial_exchange import pack_partial, packed_width, sum_partials

T = TypeVar("T")


class InFlight(NamedTuple):
    """A collective that has started. `wait` orders later work behind it and returns its result."""

    result: Tensor
    work: dist.Work | None = None
    # The result still holds (ranks, runs of each rank), and belongs the other way round.
    regroup: tuple[int, int] | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result if self.regroup is None else regrouped(self.result, *self.regroup)


def regrouped(tensor: Tensor, outer: int, inner: int) -> Tensor:
    """Rows that are `outer` groups of `inner` runs, as `inner` groups of `outer`."""
    raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return raw.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2).view(tensor.dtype)


def _spelled(new: str, old: str) -> Callable[..., dist.Work | None]:
    # torch 2.13 deprecates the only spelling that 2.11 has.
    return getattr(dist, new, None) or getattr(dist, old)


def all_gather(shard: Tensor, group: ProcessGroup, async_op: bool = False, runs: int = 1) -> InFlight:
    """With several `runs`, such as the sequences of a batch, the ranks hold a part of each."""
    shard = shard.contiguous()
    whole = shard.new_empty((shard.shape[0] * group.size(), *shard.shape[1:]))
    if not whole.numel():
        return InFlight(whole)
    buffers = (whole.view(torch.uint8), shard.view(torch.uint8)) if shard.itemsize == 1 else (whole, shard)
    gather = _spelled("all_gather_single", "all_gather_into_tensor")
    work = gather(*buffers, group=group, async_op=async_op)
    return InFlight(whole, work, (group.size(), runs) if runs > 1 else None)


def all_gather_operand(
    shard: Operand, group: ProcessGroup, async_op: bool, runs: int
) -> Callable[[], Operand]:
    """Starts gathering a matrix with its scales, and returns the function that waits for it."""
    if isinstance(shard, Tensor):
        return all_gather(shard, group, async_op, runs).wait
    data = all_gather(shard.data, group, async_op, runs)
    # Scales that cover all rows come from an amax that was reduced over the group, so all ranks have them.
    scale_inv = (
        InFlight(shard.scale_inv)
        if shard.block.rows is None
        else all_gather(shard.scale_inv, group, async_op, runs)
    )
    return lambda: QuantizedMatrix(data.wait(), scale_inv.wait(), shard.block)


def reduce_scatter(partial: Tensor, group: ProcessGroup, async_op: bool = False, runs: int = 1) -> InFlight:
    shard = partial.new_empty((partial.shape[0] // group.size(), *partial.shape[1:]))
    if not shard.numel():
        return InFlight(shard)
    if runs > 1:
        partial = regrouped(partial, runs, group.size())
    scatter = _spelled("reduce_scatter_single", "reduce_scatter_tensor")
    return InFlight(shard, scatter(shard, partial.contiguous(), group=group, async_op=async_op))


def reduce_scatter_in_fp8(
    partial: Tensor, group: ProcessGroup, async_op: bool, runs: int
) -> Callable[[], Tensor]:
    """Sends each rank its rows as block-scaled bytes. Returns the function that waits and adds them up."""
    rank, size = group.rank(), group.size()
    if runs > 1:
        partial = regrouped(partial, runs, size)
    start, end = rank * len(partial) // size, (rank + 1) * len(partial) // size
    outgoing = partial.new_empty((len(partial), packed_width(partial.shape[1])), dtype=torch.uint8)
    for others in (slice(None, start), slice(end, None)):
        pack_partial(partial[others], outgoing[others])
    received = torch.empty_like(outgoing)
    arrival = InFlight(received, dist.all_to_all_single(received, outgoing, group=group, async_op=async_op))
    return lambda: sum_partials(arrival.wait(), partial[start:end], rank, size)


def all_reduce(partial: Tensor, group: ProcessGroup, async_op: bool = False) -> InFlight:
    """Sums a contiguous tensor in place."""
    if not partial.numel():
        return InFlight(partial)
    return InFlight(partial, dist.all_reduce(partial, group=group, async_op=async_op))


def all_reduce_max(values: Tensor, group: ProcessGroup) -> None:
    """In place. `values` must hold no NaN: back ends keep or drop it depending on the rank."""
    dist.all_reduce(values, op=dist.ReduceOp.MAX, group=group)


def all_reduce_max_each(tensors: list[Tensor], group: ProcessGroup) -> None:
    """`all_reduce_max` of several contiguous tensors in one collective."""
    parts = [tensor.view(-1) for tensor in tensors if tensor.numel()]
    if len(parts) == 1:
        all_reduce_max(parts[0], group)
    elif parts:
        flat = torch.cat(parts)
        all_reduce_max(flat, group)
        _compat.foreach_copy_(parts, list(flat.split([len(part) for part in parts])))


def gather_objects(value: T, group: ProcessGroup | None, device: torch.device) -> list[T]:
    """Every rank's `value`. This waits for the device, so it is for set-up only."""
    refuse_capture("the ranks' first comparison of their settings")
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(values, value, group=group)
    return values
