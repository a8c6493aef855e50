"""FP8 weights that the optimizer's step casts, all at once, for the next step's passes.

A layer casts its weight itself the first time, and whenever the copies that it finds do not fit. From then on
each step writes into those copies. Either way they have the bytes of a first microbatch's cast.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from distfp8.linear.weights.batch import Recast, WeightBatch, fits_batch
from distfp8.linear.weights.cache import stamp
from distfp8.quantization.plan import Cast, Reach, Uses
from distfp8.scaling import optimizer_steps
from distfp8.scaling.caster import Caster
from distfp8.scaling.delayed.scale_bank import FORWARD
from distfp8.scaling.delayed.state import Row
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.requests import Copies
from distfp8_kernels.groups import alignment

# On a Parameter, so that it lives as long on every rank, whenever each collects a discarded optimizer.
_OWNER = "_distfp8_precompute"
# A layer that has not trained in this many steps loses its copies.
_IDLE_STEPS = 4
_ALONE = (
    "a weight whose parts are not whole blocks, or that has no contiguous axis, is cast once a step by its "
    "layer, and not by the optimizer"
)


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


class PrecomputedWeight:
    """One layer's. While it trains, this takes the place of its `WeightCache`."""

    def __init__(self) -> None:
        # Weak, so that a discarded model's copies do not wait for the garbage collector.
        self._owner: Callable[[], Precompute | None] = lambda: None
        self.recast: Recast | None = None
        self._stamp: object = None
        self._caster: Caster | None = None
        self.parameter, self.idle_steps = 0, 0
        self._has_one_copy = False
        # From a step's cast until its first use: under delayed scaling, which scales it read and its amax.
        self._unused: tuple[object, Tensor | None] | None = None

    @property
    def owner(self) -> "Precompute | None":
        return self._owner()

    def clear(self) -> None:
        self.recast = self._stamp = self._unused = None
        if self.owner is not None:
            self.owner.remove(self)

    def begin(
        self, owner: "Precompute", weight: Tensor, caster: Caster, one_copy: bool, is_first: bool
    ) -> None:
        """Before a forward pass in training."""
        if owner.is_outdated:
            owner.refresh()
        if self._unused is None:
            fits = not is_first
        else:
            fits = self._unused[1] is None or self._unused[0] == scales_version(caster.row)
        if not fits or owner is not self.owner or one_copy != self._has_one_copy:
            self.clear()
        self._owner, self.parameter, self.idle_steps = weakref.ref(owner), id(weight), 0
        self._caster, self._has_one_copy = caster, one_copy

    def get(self, weight: Sequence[Tensor], uses: Uses, training: bool) -> Copies | None:
        recast, caster = self.recast, self._caster
        if recast is None or caster is None:
            return None
        is_same = recast.layout is caster.layout and recast.amax_group is caster.amax_group
        if not is_same or self._stamp != stamp(weight, uses):
            self.clear()
            return None
        if self._unused is not None and self._unused[1] is not None:
            caster.scales.record_weight(self._unused[1])
        self._unused = None
        return recast.copies

    def put(self, weight: Sequence[Tensor], uses: Uses, training: bool, copies: Copies) -> None:
        caster = self._caster
        assert caster is not None and self.owner is not None
        parts, experts = [part.detach() for part in weight], caster.scales.identity.experts
        self.recast = Recast(parts, uses, copies, caster.layout, experts, caster.amax_group)
        self._stamp, self._unused = stamp(weight, uses), None
        self.owner.add(self)

    def _delayed_cast(self) -> Cast | None:
        casts = () if self.recast is None else self.recast.uses
        return next((cast for cast in casts if isinstance(cast, Cast) and cast.source == "delayed"), None)

    def row(self) -> Row | None:
        return None if self._caster is None or self._delayed_cast() is None else self._caster.scales.home

    def memory(self) -> object:
        return None  # It leaves its owner before it gets other copies.

    def batch_key(self) -> Hashable | None:
        assert self.recast is not None and self._caster is not None
        (weight, uses, *_), scales, delayed = self.recast, self._caster.scales, self._delayed_cast()
        if not fits_batch(weight, uses, scales.identity.experts is not None):
            scales.identity.notify(_ALONE)
            return None
        if delayed and (
            uses.rowwise != uses.columnwise or (delayed.warm_start and not scales.has_scale("weight"))
        ):
            return None
        return weight[0].device

    @classmethod
    def batch(cls, members: Sequence[Self]) -> Callable[[], None]:
        batch = WeightBatch([m.recast._replace(scale=weight_scale(m.row())) for m in members if m.recast])

        def run() -> None:
            batch.run()
            for member, amax in zip(members, batch.recorded, strict=True):
                member._note_cast(amax)

        return run

    def _note_cast(self, amax: Tensor | None) -> None:
        assert self.recast is not None
        weight, uses, copies, *_ = self.recast
        before, self._stamp = self._stamp, stamp(weight, uses)
        self._unused = scales_version(self.row()), amax
        if before != self._stamp:
            # As with `nn.Linear`, a graph from before the change must not run backward.
            torch.autograd.graph.increment_version([copy.data for copy in copies if copy is not None])


class Precompute:
    """The FP8 weights of one optimizer's parameters."""

    any_was_built = False

    def __init__(self) -> None:
        Precompute.any_was_built = True
        # By the `id` of each parameter that it casts.
        self.keeps_one_copy: dict[int, bool] = {}
        self.is_outdated = False
        # Set once anything else has followed a step. The next forward pass then starts the cast.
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

    def step(self) -> None:
        """After the optimizer has written the weights."""
        self.is_outdated, self._thread = True, threading.get_ident()
        for layer in list(self._layers):
            layer.idle_steps += 1
            if layer.idle_steps > _IDLE_STEPS or layer.parameter not in self.keeps_one_copy:
                layer.clear()
        self.refresh_unless_waiting()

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
            self.postpone()

    @torch.no_grad()
    def refresh(self) -> None:
        """Collective, if a weight's scales span ranks."""
        self.is_outdated = False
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


def can_transpose(uses: Uses, layer: LayerIdentity) -> bool:
    """Whether the columnwise copy is the rowwise one's bytes, with no padding between experts."""
    cast = uses.rowwise
    if not (isinstance(cast, Cast) and cast == uses.columnwise and cast.is_symmetric):
        return False
    rows = layer.out_features // (layer.layout.size if layer.layout.mode == "column" else 1)
    return layer.experts is None or not rows % alignment(cast.block)


def can_measure_in_backward(cast: object) -> bool:
    return isinstance(cast, Cast) and cast.source != "delayed" and cast.reach < Reach.GROUP
