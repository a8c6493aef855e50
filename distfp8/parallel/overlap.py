"""Collectives in one chunk for each rank, so that a chunk travels while another one is worked on."""

import os
import socket
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8 import _compat
from distfp8.parallel.collectives import all_gather, gather_objects
from distfp8.parallel.group_state import group_state
from distfp8_kernels import Operand, QuantizedMatrix


class Communication(NamedTuple):
    """The arguments of `set_tp_communication`."""

    pipelined: bool = False
    fp8_reduce_scatter: bool = False
    symmetric_memory: bool | None = None


def _obstacle(group: ProcessGroup, device: torch.device) -> str:
    """Why the ranks cannot read each other's memory, or "". All of them find the same."""
    # `get_backend` says "undefined" of a group whose back end was left to torch.
    if device.type != "cuda" or "cuda:nccl" not in dist.get_backend_config(group):
        return "it needs CUDA tensors and NCCL"
    place = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
    ours: Any
    try:
        ours = _compat.nvlinks(device)
    except (RuntimeError, AttributeError) as error:  # The other ranks wait for an answer.
        ours = f"torch cannot count the NVLinks of rank {dist.get_rank()} ({error})"
    answers = gather_objects((place, device.index, ours), group, device)
    places, indices, counts = zip(*answers, strict=True)
    if failure := next((count for count in counts if isinstance(count, str)), ""):
        return failure
    if len(set(places)) > 1 or len(set(indices)) < len(indices):
        return "the ranks must be on one host, see the same GPUs and have one each"
    # Peer access is not enough: torch's barrier takes atomics, and over PCIe it can wait for ever.
    if not all(links[other] for _, index, links in answers for other in indices if other != index):
        return "the GPUs are not all joined by NVLink"
    return ""


def _uses_symmetric_memory(wanted: bool | None, group: ProcessGroup, device: torch.device) -> bool:
    if wanted is False:
        return False
    obstacles = group_state(group).obstacles
    if device not in obstacles:
        obstacles[device] = _obstacle(group, device)
    obstacle = obstacles[device]
    if obstacle and wanted:
        raise RuntimeError(f"symmetric_memory=True does not apply here: {obstacle}")
    if obstacle and device.type == "cuda":
        warnings.warn(f"pipelining does without symmetric memory, because {obstacle}", stacklevel=1)
    return not obstacle


def _shift(outgoing: Tensor, incoming: Tensor, step: int, group: ProcessGroup) -> dist.Work:
    """Sends to the rank `step` ahead, and receives from the one `step` behind."""
    rank, size = group.rank(), group.size()
    sent, received = [0] * size, [0] * size
    sent[(rank + step) % size] = received[(rank - step) % size] = len(outgoing)
    # Unlike send and recv, this takes CUDA tensors on every back end.
    return dist.all_to_all_single(incoming, outgoing, received, sent, group, async_op=True)


def gather_and_consume(
    shard: Tensor, consume: Callable[[Tensor, int], None], group: ProcessGroup, symmetric_memory: bool | None
) -> Tensor:
    """An all-gather that calls `consume(shard, rank)` for each rank's shard as soon as it is here."""
    dtype, rank, size = shard.dtype, group.rank(), group.size()
    raw = shard.contiguous().view(torch.uint8)
    whole = raw.new_empty((size * len(raw), raw.shape[1]))

    def consume_bytes(chunk: Tensor, source: int) -> None:
        consume(chunk.view(dtype), source)

    if _uses_symmetric_memory(symmetric_memory, group, shard.device):
        gather, _ = _compat.symmetric_memory_pipelines()
        with torch.cuda.device(shard.get_device()):
            gather(raw, consume_bytes, whole, group.group_name)
        return whole.view(dtype)
    chunks = whole.chunk(size)
    # Before any GEMM, since a collective waits for all the work that was queued ahead of it.
    arrivals = [_shift(raw, chunks[rank - step], step, group) for step in range(1, size)]
    consume_bytes(raw, rank)
    for step, arrival in enumerate(arrivals, 1):
        arrival.wait()
        consume_bytes(chunks[rank - step], (rank - step) % size)
    chunks[rank].copy_(raw)
    return whole.view(dtype)


def gather_operand(
    shard: Operand,
    consume: Callable[[Operand, int], None],
    group: ProcessGroup,
    symmetric_memory: bool | None,
) -> Operand:
    """`gather_and_consume` for a matrix that may have scales, which go ahead in one piece."""
    if isinstance(shard, Tensor):
        return gather_and_consume(shard, consume, group, symmetric_memory)
    scale_inv, by_rank = shard.scale_inv, [shard.scale_inv] * group.size()
    if shard.block.rows is not None:
        scale_inv = all_gather(scale_inv, group).wait()
        by_rank = list(scale_inv.chunk(group.size()))

    def consume_data(data: Tensor, rank: int) -> None:
        consume(QuantizedMatrix(data, by_rank[rank], shard.block), rank)

    return QuantizedMatrix(
        gather_and_consume(shard.data, consume_data, group, symmetric_memory), scale_inv, shard.block
    )


def produce_and_exchange(
    produce: Callable[[int, Tensor], None],
    received: Tensor,
    group: ProcessGroup,
    symmetric_memory: bool | None,
) -> None:
    """An all-to-all into `received` of the chunks that `produce(rank, chunk)` fills, our own last."""
    rank, size = group.rank(), group.size()
    if _uses_symmetric_memory(symmetric_memory, group, received.device):
        _, exchange = _compat.symmetric_memory_pipelines()
        with torch.cuda.device(received.get_device()):
            exchange(produce, received, group.group_name)
        return
    chunks, arrivals = received.chunk(size), []
    for step in range(1, size):
        outgoing = torch.empty_like(chunks[0])
        produce((rank + step) % size, outgoing)
        arrivals.append(_shift(outgoing, chunks[rank - step], step, group))
    produce(rank, chunks[rank])
    for arrival in arrivals:
        arrival.wait()
