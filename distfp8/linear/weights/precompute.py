"""FP8 weights that the optimizer's step casts, all at once, for the next step's passes.

A layer casts its weight itself the first time, and whenever the copies that it finds do not fit. From then on
each step writes into those copies. Either way they have the bytes of a first microbatch's cast.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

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


def _scales_version(row: Row | None) -> object:
    return row and row.table and (row, row.table.forward_updates)


class PrecomputedWeight:
    """One layer's. While it trains, this takes the place of its `WeightCache`."""

    def __init__(self) -> None:
        self.owner: Precompute | None = None
        self.recast: Recast | None = None
        self._stamp: object = None
        self._caster: Caster | None = None
        # The `id` of the Parameter, and the steps since the layer last trained.
        self.parameter, self.idle_steps = 0, 0
        self._has_one_copy = False
        # From a step's cast until its first use: under delayed scaling, which scales it read and its amax.
        self._unused: tuple[object, Tensor | None] | None = None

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
            fits = self._unused[1] is None or self._unused[0] == _scales_version(caster.row)
        if not fits or owner is not self.owner or one_copy != self._has_one_copy:
            self.clear()
        self.owner, self.parameter, self.idle_steps = owner, id(weight), 0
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

    def _row(self) -> Row | None:
        return None if self._caster is None or self._delayed_cast() is None else self._caster.scales.home

    def awaits_update_scales(self) -> bool:
        table = row.table if (row := self._row()) else None
        return table is not None and table.updated_by == "update_scales" and bool(table.waiting[FORWARD])

    def can_join(self) -> bool:
        """Whether a batch can make what the layer would."""
        assert self.recast is not None and self._caster is not None
        (weight, uses, *_), scales, delayed = self.recast, self._caster.scales, self._delayed_cast()
        if not fits_batch(weight, uses, scales.identity.experts is not None):
            scales.identity.notify(_ALONE)
            return False
        if delayed is None:
            return True
        return uses.rowwise == uses.columnwise and (not delayed.warm_start or scales.has_scale("weight"))

    def scale(self) -> Tensor | None:
        return row.scale_and_amax("weight")[0] if (row := self._row()) else None

    def note_cast(self, amax: Tensor | None) -> None:
        assert self.recast is not None
        weight, uses, copies, *_ = self.recast
        before, self._stamp = self._stamp, stamp(weight, uses)
        self._unused = _scales_version(self._row()), amax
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
        self._layers: dict[PrecomputedWeight, None] = {}
        self._batches: list[tuple[WeightBatch, list[PrecomputedWeight]]] | None = None
        self._scale_addresses: list[int] = []
        optimizer_steps.tell(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled Parameter belongs to no optimizer, and must load under `weights_only`."""
        return set, ()

    def claim(self, parameters: Iterable[tuple[Tensor, bool]]) -> None:
        """Each comes with whether only its rowwise copy is kept."""
        for parameter, one_copy in parameters:
            self.keeps_one_copy[id(parameter)] = one_copy
            vars(parameter)[_OWNER] = self

    def add(self, layer: PrecomputedWeight) -> None:
        self._layers[layer], self._batches = None, None

    def remove(self, layer: PrecomputedWeight) -> None:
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
        if self.is_outdated and not self._waits and not any(x.awaits_update_scales() for x in self._layers):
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
        addresses = [scale.data_ptr() for layer in self._layers if (scale := layer.scale()) is not None]
        if self._batches is None or addresses != self._scale_addresses:
            self._batches, self._scale_addresses = self._new_batches(), addresses
        for batch, layers in self._batches:
            batch.run()
            for layer, amax in zip(layers, batch.recorded, strict=True):
                layer.note_cast(amax)

    def _new_batches(self) -> list[tuple[WeightBatch, list[PrecomputedWeight]]]:
        by_device: dict[torch.device, dict[PrecomputedWeight, Recast]] = {}
        for layer in list(self._layers):
            if layer.recast is not None and layer.can_join():
                recasts = by_device.setdefault(layer.recast.weight[0].device, {})
                recasts[layer] = layer.recast._replace(scale=layer.scale())
            else:
                layer.clear()
        return [(WeightBatch(list(recasts.values())), list(recasts)) for recasts in by_device.values()]


def can_transpose(uses: Uses, layer: LayerIdentity) -> bool:
    """Whether the columnwise copy is the rowwise one's bytes, with no padding between experts."""
    cast = uses.rowwise
    if not (isinstance(cast, Cast) and cast == uses.columnwise and cast.is_symmetric):
        return False
    rows = layer.out_features // (layer.layout.size if layer.layout.mode == "column" else 1)
    return layer.experts is None or not rows % alignment(cast.block)


def can_measure_in_backward(cast: object) -> bool:
    return isinstance(cast, Cast) and cast.source != "delayed" and cast.reach < Reach.GROUP
