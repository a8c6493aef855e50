"""Which part of a whole tensor a rank holds."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from distfp8.parallel.layout import Experts
from distfp8.persistence.errors import CheckpointError

# Along one dimension: the (start, length) of each stretch that a rank holds, in the order that it holds them.
Ranges = tuple[tuple[int, int], ...]


class Box(NamedTuple):
    """A block of the whole tensor at `offsets`, which is at `local_offsets` in the rank's own."""

    offsets: torch.Size
    local_offsets: torch.Size
    sizes: torch.Size


class Placement(NamedTuple):
    shape: tuple[int, ...]
    ranges: tuple[Ranges, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Placement":
        return cls(tuple(shape), tuple(((0, size),) if size else () for size in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(map(_length, self.ranges))

    @property
    def is_split(self) -> bool:
        return self.local_shape != self.shape

    def boxes(self) -> Iterator[Box]:
        sides = [
            [(start, _length(ranges[:index]), length) for index, (start, length) in enumerate(ranges)]
            for ranges in self.ranges
        ]
        for corner in itertools.product(*sides):
            yield Box(*(torch.Size(side[field] for side in corner) for field in range(3)))


def block(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        if size != tensor.shape[dim]:
            tensor = tensor.narrow(dim, offset, size)
    return tensor


def local_part(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def _length(ranges: Ranges) -> int:
    return sum(length for _, length in ranges)


def _chunk(ranges: Ranges, parts: int, index: int) -> Ranges:
    """As `torch.chunk` cuts: the last parts may be short or empty."""
    size = -(-_length(ranges) // parts)
    kept, position = [], 0
    for start, length in ranges:
        low, high = max(index * size, position), min((index + 1) * size, position + length)
        if low < high:
            kept.append((start + low - position, high - low))
        position += length
    return tuple(kept)


def _share(ranges: Ranges, parts: int, index: int, stride: int) -> Ranges:
    """Part `index` of each of `stride` sections."""
    if parts == 1:
        return ranges
    sections = (_chunk(ranges, stride, section) for section in range(stride))
    return tuple(run for section in sections for run in _chunk(section, parts, index))


def _mesh_cuts(name: str, tensor: DTensor, dim: int) -> list[tuple[int, int, int]]:
    """The (parts, index, stride) of each cut that the mesh makes along `dim`, in order."""
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if coordinate is None:
        raise CheckpointError(f"{name} is a DTensor on a mesh that this rank is not in")
    cuts: list[tuple[int, int, int]] = []
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_partial():
            raise CheckpointError(f"{name} is a DTensor of partial results ({placement})")
        if not placement.is_replicate() and placement.dim % tensor.ndim == dim:  # type: ignore[attr-defined]
            stride = getattr(placement, "split_factor", 1)
            # This stride is FSDP2's way to say that it cuts what the later axes have cut. Taken
            # literally, it would give other rows where the shards are uneven.
            if stride > 1 and stride == math.prod(parts for parts, _, _ in cuts):
                cuts.append((mesh.size(axis), coordinate[axis], 1))
            else:
                cuts.insert(0, (mesh.size(axis), coordinate[axis], stride))
    return cuts


def placement_of(
    name: str, tensor: Tensor, tags: Any, tp_group: ProcessGroup | None, experts: Experts | None
) -> Placement:
    """`tags` has Megatron's attributes, if there is a `tp_group`. A DTensor splits that TP shard further.

    `experts` are those along the first dimension, if it has any.
    """
    shape, ranges = list(tensor.shape), list(Placement.whole(tensor.shape).ranges)
    if experts is not None:
        shape[0], ranges[0] = experts.local * experts.ep_size, ((experts.indices.start, experts.local),)
    if tp_group is not None:
        dim, stride = getattr(tags, "partition_dim", None), getattr(tags, "partition_stride", 1)
        if dim is None or not -len(shape) <= dim < len(shape) or stride < 1 or shape[dim] % stride:
            raise CheckpointError(
                f"{name} has shape {tuple(shape)}, which does not fit its partition_dim={dim} and "
                f"partition_stride={stride}"
            )
        shape[dim] *= tp_group.size()
        ranges[dim] = _share(Placement.whole(shape).ranges[dim], tp_group.size(), tp_group.rank(), stride)
        if sizes := getattr(tags, "partition_sizes", None):
            # Sections of unequal length, such as queries, keys and values, given as this rank holds them.
            starts = itertools.accumulate(sizes, initial=0)
            ranges[dim] = tuple(
                (start * tp_group.size() + size * tp_group.rank(), size)
                for start, size in zip(starts, sizes, strict=False)
            )
    if isinstance(tensor, DTensor):
        for dim in range(len(shape)):
            for cut in _mesh_cuts(name, tensor, dim):
                ranges[dim] = _share(ranges[dim], *cut)
    placement, local = Placement(tuple(shape), tuple(ranges)), local_part(tensor)
    if local.shape != placement.local_shape and (local.numel() or math.prod(placement.local_shape)):
        raise CheckpointError(
            f"{name} has a shard of shape {tuple(local.shape)}, but its placements give "
            f"{placement.local_shape}"
        )
    return placement
