"""Brings a sharded model's tensors to rank 0, whole and one at a time."""

import math
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8.persistence.errors import CheckpointError, gather, sharing_errors, world
from distfp8.persistence.inventory import Inventory, LocalTensor
from distfp8.persistence.placement import Placement, block
from distfp8.quantization.sharded_weight import Float8Shard
from distfp8.quantization.weight import Float8Weight

T = TypeVar("T")

_SAMPLES = 64
# Copies may drift apart in their last bits. Different tensors are much further apart than this.
_DRIFT = 0.01


def from_first_rank(value: T) -> T:
    values = [value]
    if world()[1] > 1:
        dist.broadcast_object_list(values, 0)
    return values[0]


def entries_of_all_ranks(ours: dict[str, T]) -> list[tuple[str, T]]:
    """Rank 0's, then those that differ. Most do not, so this stays small with many ranks."""
    first = from_first_rank(ours)
    others = gather([(name, value) for name, value in ours.items() if first.get(name) != value])
    return [*first.items(), *(entry for entries in others for entry in entries)]


class _Part(NamedTuple):
    placement: Placement
    dtype: torch.dtype
    # Some of a Parameter's values. Buffers may differ between ranks, and DDP takes rank 0's too.
    sample: list[float]

    @classmethod
    def of(cls, held: LocalTensor) -> "_Part":
        local, sample = held.local, []
        if isinstance(held.owner, nn.Parameter) and local.is_floating_point() and world()[1] > 1:
            sample = local.reshape(-1)[:: local.numel() // _SAMPLES + 1].tolist()
        return cls(held.placement, local.dtype, sample)

    def differs_from(self, other: "_Part") -> bool:
        return math.dist(self.sample, other.sample) > _DRIFT * math.hypot(*self.sample)


def _senders(name: str, parts: dict[int, _Part]) -> dict[int, Placement]:
    """The lowest rank that holds each part."""
    if len({(part.placement.shape, part.dtype) for part in parts.values()}) > 1:
        raise CheckpointError(f"the ranks disagree on the shape or dtype of {name}")
    holders: dict[Placement, int] = {}
    for rank, part in parts.items():
        first = holders.setdefault(part.placement, rank)
        if part.differs_from(parts[first]):
            raise CheckpointError(
                f"ranks {first} and {rank} should hold copies of {name}, but hold different values. If those "
                "are shards, mark them tensor_model_parallel. Pipeline stages need names of their own."
            )
    if sum(math.prod(each.local_shape) for each in holders) != math.prod(next(iter(holders)).shape):
        raise CheckpointError(f"the ranks' shards of {name} do not add up to one tensor")
    return {rank: placement for placement, rank in holders.items() if math.prod(placement.local_shape)}


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class WholeTensors:
    """All ranks build it, and then all `fetch` the same names in the same order."""

    def __init__(self, inventory: Inventory) -> None:
        self._held = inventory.tensors
        forms = {name: (held.placement.shape, held.local.dtype) for name, held in self._held.items()}
        # On the meta device.
        self.blanks = {
            name: torch.empty(shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in entries_of_all_ranks(forms)
        }
        # gloo sends only from the host, and NCCL only from a GPU.
        on_gpu = dist.is_initialized() and "nccl" in dist.get_backend_config()
        self._device = torch.device("cuda" if on_gpu else "cpu")

    def _values(self, name: str) -> Tensor:
        local = self._held[name].local
        return local.clone() if isinstance(local, Float8Weight | Float8Shard) else local

    def fetch(self, name: str) -> Tensor | None:
        """None on the other ranks. It may be the model's own memory."""
        with sharing_errors():
            ours = _Part.of(self._held[name]) if name in self._held else None
        senders = _senders(name, {rank: part for rank, part in enumerate(gather(ours)) if part is not None})
        rank = world()[0]
        if list(senders) == [0]:
            return self._values(name) if rank == 0 else None
        # All that can fail on one rank alone comes before the first message.
        with sharing_errors():
            if rank in senders:
                local = self._values(name).to(self._device).contiguous()
            if rank == 0:
                whole = torch.empty_like(self.blanks[name], device=self._device)
                inbox = whole.new_empty(max((math.prod(p.local_shape) for p in senders.values()), default=0))
        if rank != 0:
            if rank in senders:
                dist.send(_bytes(local), 0)
            return None
        for sender, placement in senders.items():
            part = inbox[: math.prod(placement.local_shape)].view(placement.local_shape) if sender else local
            if sender:
                dist.recv(_bytes(part), sender)
            for box in placement.boxes():
                block(whole, box.offsets, box.sizes).copy_(block(part, box.local_offsets, box.sizes))
        return whole
