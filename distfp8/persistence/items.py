"""A rank's share of one named thing in a checkpoint."""

import functools
import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.persistence.placement import Placement, block
from distfp8.persistence.values import JSON, dtype_name, to_json

_WORDS_AT_ONCE = 2**20


class Item(NamedTuple):
    local: Tensor
    placement: Placement
    # A torch dtype's name, or JSON for text in a uint8 tensor.
    dtype: str
    # It describes this rank's shard, so it is no replica of another rank's, even if they are equal.
    per_rank: bool = False

    @classmethod
    def of_tensor(cls, local: Tensor, placement: Placement | None = None) -> "Item":
        return cls(local, placement or Placement.whole(local.shape), dtype_name(local.dtype))

    @classmethod
    def of_value(cls, value: Any, where: str) -> "Item":
        return cls.of_tensor(to_json(value, where))._replace(dtype=JSON)

    def block_at(self, offsets: torch.Size | None) -> Tensor:
        """The part of `local` that lies at `offsets` in the whole tensor."""
        box = next(box for box in self.placement.boxes() if box.offsets == offsets)
        return block(self.local, box.local_offsets, box.sizes)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_WORDS_AT_ONCE,), generator=generator, device="cpu") * 2 + 1).to(device)


def fingerprint(tensor: Tensor) -> bytes:
    """Tells whether replicas are equal, on their own device: a copy to the host takes as long as a save."""
    if not tensor.numel():
        return b""
    # A dense copy, because a subclass or a view at an odd offset cannot be read as integers.
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    words = dense.view(-1).view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
    multipliers = _multipliers(tensor.device)
    sums = [(part.long() * multipliers[: len(part)]).sum() for part in words.split(_WORDS_AT_ONCE)]
    return hashlib.blake2b(torch.stack(sums).cpu().numpy().tobytes(), digest_size=8).digest()
