"""FP8 weights that the optimizer's step casts, all at once, for the next step's passes.

A layer casts its weight itself the first time, and whenever the copies that it finds do not fit. From then on
each step writes into those copies. Either way they have the bytes of a first microbatch's cast.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from distfp8.scaling import optimizer_steps
from distfp8.scaling.delayed.scale_bank import FORWARD
from distfp8.scaling.delayed.state import Row

# On a Parameter, so that it lives as long on every rank, whenever each collects a discarded optimizer.
_OWNER = "_distfp8_precompute"
# A layer that has not trained in this many steps loses its copies.
_IDLE_STEPS = 4


def owner_of(weight: Tensor | None) -> "Precompute | None":
    owner = None if weight is None else weight.__dict__.get(_OWNER)
    return owner if owner and id(weight) in owner.keeps_one_copy else None


def scales_version(row: Row | None) -> object:
    """The same for as long as the delayed forward scales in `row` are."""
    return row and (row, row.forward_updates)


class Member(Protocol):
    """One layer's FP8 copies, or those of its shard under FSDP2."""

    # The `id` of the Parameter, and the steps since the layer last trained.
    parameter: int
    idle_steps: int

    def clear(self) -> None:
        """Frees the copies, and leaves its owner."""

    def is_made_from(self, parameter: Tensor) -> bool:
        """Not if the passes see other memory than the optimizer, as under DDP's mixed precision."""

    def row(self) -> Row | None:
        """Where its scale is, if that is delayed."""

    def memory(self) -> object:
        """Changes if a batch would have to be made anew for any other reason than a moved scale."""

    def batch_key(self) -> Hashable | None:
        """Equal for members that go into one batch. None if a batch cannot make what the layer would."""

    @classmethod
    def batch(cls, members: Sequence[Self]) -> Callable[[], None]: ...


def _awaits_update_scales(row: Row | None) -> bool:
    table = None if row is None else row.table
    return table is not None and table.updated_by == "update_scales" and bool(table.waiting[FORWARD])


def weight_scale(row: Row | None) -> Tensor | None:
    return None if row is None else row.scale_and_amax("weight")[0]


class Precompute:
    """The FP8 weights of one optimizer's parameters."""

    any_was_built = False

    def __init__(self) -> None:
        Precompute.any_was_built = True
        # By the `id` of each parameter that it casts.
        self.keeps_one_copy: dict[int, bool] = {}
        self.is_outdated = False
        # Set once a callback has followed a step. The next forward pass then starts the cast.
        self._waits = False
        self._thread = threading.get_ident()
        self._layers: dict[Member, None] = {}
        self._batches: list[Callable[[], None]] | None = None
        self._memory: list[object] = []
        optimizer_steps.tell(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled Parameter belongs to no optimizer, and must load under `weights_only`."""
        return set, ()

    def claim(self, parameters: Iterable[tuple[Tensor, bool]]) -> None:
        """Each comes with whether only its rowwise copy is kept."""
        for parameter, one_copy in parameters:
            self.keeps_one_copy[id(parameter)] = one_copy
            vars(parameter)[_OWNER] = self

    def add(self, layer: Member) -> None:
        if layer not in self._layers:
            self._layers[layer], self._batches = None, None

    def remove(self, layer: Member) -> None:
        if layer in self._layers:
            del self._layers[layer]
            self._batches = None

    def step(self, parameters: Iterable[Tensor]) -> None:
        """After the optimizer has written them."""
        self.is_outdated, self._thread = True, threading.get_ident()
        stepped = {id(parameter): parameter for parameter in parameters}
        for layer in list(self._layers):
            layer.idle_steps += 1
            parameter = stepped.get(layer.parameter)
            if layer.idle_steps > _IDLE_STEPS or parameter is None or not layer.is_made_from(parameter):
                layer.clear()
        self.refresh_unless_waiting()

    def outdate_if_used(self) -> None:
        """For the end of a step that may not be this optimizer's. Right after its own, nothing changes."""
        self.is_outdated |= any(not layer.idle_steps for layer in self._layers)

    def refresh_unless_waiting(self) -> None:
        if (
            self.is_outdated
            and not self._waits
            and not any(_awaits_update_scales(x.row()) for x in self._layers)
        ):
            self.refresh()

    def postpone(self) -> None:
        """For whoever may write the weights between a step and the next forward pass."""
        self.is_outdated = self._waits = True

    def stepped(self, optimizer: torch.optim.Optimizer, parameters: set[int]) -> None:
        """Another kind of optimizer may hold these weights, or their master copies."""
        if getattr(optimizer, "writes_fp8_weights", False):
            return
        for key in parameters.intersection(self.keeps_one_copy):
            del self.keeps_one_copy[key]
        for layer in list(self._layers):
            if layer.parameter not in self.keeps_one_copy:
                layer.clear()
        if threading.get_ident() == self._thread:
            self.outdate_if_used()

    # FSDP2 may start it in an evaluation, and its buffers outlive that.
    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        """Collective, if a weight's scales span ranks."""
        self.is_outdated = False
        # The cast overwrites any amax that still waits for an update.
        for table in {row.table for layer in self._layers if (row := layer.row()) and row.table}:
            table.record_weights()
        if self._batches is None or self._memory != self._memory_now():
            self._batches, self._memory = self._new_batches(), self._memory_now()
        for batch in self._batches:
            batch()

    def _memory_now(self) -> list[object]:
        scales = [weight_scale(layer.row()) for layer in self._layers]
        addresses = [scale.data_ptr() for scale in scales if scale is not None]
        return [addresses, *(layer.memory() for layer in self._layers)]

    def _new_batches(self) -> list[Callable[[], None]]:
        members: dict[tuple[type[Member], Hashable], list[Member]] = {}
        for layer in list(self._layers):
            if (key := layer.batch_key()) is None:
                layer.clear()
            else:
                members.setdefault((type(layer), key), []).append(layer)
        return [kind.batch(alike) for (kind, _), alike in members.items()]
