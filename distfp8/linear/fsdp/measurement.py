"""The scales of sharded weights, which all ranks agree on in one collective before they cast their shards."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.parallel.collectives import all_reduce_max
from distfp8.parallel.group_state import group_state
from distfp8.parallel.layout import Layout
from distfp8.quantization.plan import Cast, Reach

# A weight that was not gathered in this many rounds leaves the message.
_IDLE_ROUNDS = 4


class Copy(NamedTuple):
    """An FP8 copy of the weight. A symmetric cast has only the one that is not `columnwise`."""

    cast: Cast
    columnwise: bool

    @classmethod
    def of(cls, cast: Cast, columnwise: bool) -> "Copy":
        return cls(cast, columnwise and not cast.is_symmetric)

    def spans_tp(self, layout: Layout) -> bool:
        return self.cast.reach >= Reach.TP and self.cast.reduces(
            self.columnwise, layout.split_axes.get("weight")
        )


@dataclass(eq=False)
class Measurement:
    """Valid for the weight's values at `stamp` and, if a cast is delayed, for the scales of `epoch`."""

    stamp: object
    epoch: object
    # Of the whole weight: a grid of blocks, or the parts of one amax.
    amax: dict[Copy, Tensor] = field(default_factory=dict)
    scale: dict[Copy, Tensor] = field(default_factory=dict)


class Piece(NamedTuple):
    copy: Copy
    values: Tensor
    spans_tp: bool


# This rank's share of a new measurement.
Measured = tuple[Measurement, list[Piece]]


def sizes_of(measured: Measured) -> list[tuple[int, bool]]:
    return [(piece.values.numel(), piece.spans_tp) for piece in measured[1]]


class Member(Protocol):
    def measure_again(self, sizes: list[tuple[int, bool]]) -> Measured | None:
        """None if its pieces no longer have these `sizes`."""

    def accept(self, measurement: Measurement) -> None: ...


@dataclass
class _Place:
    member: "weakref.ref[Member]"
    # (size, whether it spans the TP ranks) for each piece.
    pieces: list[tuple[int, bool]]
    last_round: int


class AmaxBucket:
    """The weights that are sharded over the same ranks.

    Ranks collect garbage at different times, so only gathers, which they do together, change the message.
    """

    def __init__(self, group: ProcessGroup, tp_group: ProcessGroup | None, device: torch.device) -> None:
        self._group, self.tp_group, self.device = weakref.ref(group), tp_group, device
        self._places: dict[int, _Place] = {}
        self._round = 0

    def note_gather(self, key: int) -> bool:
        """Notes that a weight is being gathered, and tells whether it has a place."""
        if key in self._places:
            self._places[key].last_round = self._round
        return key in self._places

    def reduce_alone(self, key: int, member: Member, measured: Measured, joins: bool) -> None:
        """Completes one weight's measurement by itself. If it `joins`, later ones go with the others'."""
        place = _Place(weakref.ref(member), sizes_of(measured), self._round)
        if joins:
            self._places[key] = place
        else:
            self._places.pop(key, None)
        self._reduce([(place, member, measured)])

    def measure_all(self) -> None:
        self._round += 1
        self._places = {
            key: place
            for key, place in self._places.items()
            if self._round - place.last_round <= _IDLE_ROUNDS
        }
        members = [(place, place.member()) for place in self._places.values()]
        self._reduce(
            [
                (place, member, None if member is None else member.measure_again(place.pieces))
                for place, member in members
            ]
        )

    def _reduce(self, entries: list[tuple[_Place, Member | None, Measured | None]]) -> None:
        parts: list[tuple[bool, Tensor, Measurement | None, Copy | None]] = []
        for place, _, measured in entries:
            if measured is None:
                parts += [
                    (spans, torch.zeros(size, dtype=torch.float32, device=self.device), None, None)
                    for size, spans in place.pieces
                ]
            else:
                parts += [(piece.spans_tp, piece.values, measured[0], piece.copy) for piece in measured[1]]
        parts.sort(key=lambda part: not part[0])
        if parts:
            flat = torch.cat([values.reshape(-1) for _, values, _, _ in parts])
            group, spanning = self._group(), sum(values.numel() for spans, values, _, _ in parts if spans)
            assert group is not None
            reduce_amax(flat, spanning, group, self.tp_group)
            reduced = flat.split([values.numel() for _, values, _, _ in parts])
            for (_, values, measurement, copy), result in zip(parts, reduced, strict=True):
                if measurement is not None and copy is not None:
                    measurement.amax[copy] = result.view(values.shape)
        for _, member, measured in entries:
            if member is not None and measured is not None:
                member.accept(measured[0])


def reduce_amax(flat: Tensor, spanning: int, group: ProcessGroup, tp_group: ProcessGroup | None) -> None:
    """The first `spanning` values are also reduced over the TP ranks."""
    tp_group = tp_group if spanning else None
    if (
        tp_group is not None
        and spanning == len(flat)
        and group.size() * tp_group.size() == dist.get_world_size()
    ):
        assert dist.group.WORLD is not None
        group, tp_group = dist.group.WORLD, None
    all_reduce_max(flat, group)
    if tp_group is not None:
        all_reduce_max(flat[:spanning], tp_group)


def bucket_for(group: ProcessGroup, tp_group: ProcessGroup | None, device: torch.device) -> AmaxBucket:
    return group_state(group).amax_buckets.setdefault((tp_group, device), AmaxBucket(group, tp_group, device))
