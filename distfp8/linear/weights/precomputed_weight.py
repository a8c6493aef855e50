"""One layer's FP8 copies, which the optimizer's step casts into."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import torch
from torch import Tensor

from distfp8.linear.weights.batch import Recast, WeightBatch, fits_batch
from distfp8.linear.weights.cache import stamp
from distfp8.linear.weights.precompute import Precompute, scales_version, weight_scale
from distfp8.parallel.distributed_tensors import is_dtensor, plain_local
from distfp8.quantization.plan import Cast, Reach, Uses
from distfp8.scaling.caster import Caster
from distfp8.scaling.delayed.state import Row
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.requests import Copies
from distfp8_kernels.groups import alignment

_ALONE = (
    "a weight whose parts are not whole blocks, or that has no contiguous axis, is cast once a step by its "
    "layer, and not by the optimizer"
)


class PrecomputedWeight:
    """While the layer trains, this takes the place of its `WeightCache`."""

    def __init__(self) -> None:
        # Weak, so that a discarded model's copies do not wait for the garbage collector.
        self._owner: Callable[[], Precompute | None] = lambda: None
        self.recast: Recast | None = None
        self._stamp: object = None
        self._caster: Caster | None = None
        self.parameter, self.idle_steps = 0, 0
        self._has_one_copy = False
        # Under `parallelize_module`, what has the Parameter's version, and that when the copies were made.
        self._dtensor: tuple[Tensor, int] | None = None
        # From a step's cast until its first use: under delayed scaling, which scales it read and its amax.
        self._unused: tuple[object, Tensor | None] | None = None

    @property
    def owner(self) -> Precompute | None:
        return self._owner()

    def clear(self) -> None:
        self.recast = self._stamp = self._unused = self._dtensor = None
        if self.owner is not None:
            self.owner.remove(self)

    def begin(
        self, owner: Precompute, weight: Tensor, caster: Caster, one_copy: bool, is_first: bool
    ) -> None:
        """Before a forward pass in training."""
        if owner.is_outdated:
            owner.refresh()
        if self._unused is None:
            fits = not is_first
        else:
            fits = self._unused[1] is None or self._unused[0] == scales_version(caster.row)
        if self._dtensor is not None and self._dtensor[1] != weight._version:
            fits = False
        if not fits or owner is not self.owner or one_copy != self._has_one_copy:
            self.clear()
        self._owner, self.parameter, self.idle_steps = weakref.ref(owner), id(weight), 0
        self._caster, self._has_one_copy = caster, one_copy
        if self._dtensor is None and is_dtensor(weight):
            self._dtensor = weight.detach(), weight._version

    def get(self, weight: Sequence[Tensor], uses: Uses, training: bool) -> Copies | None:
        recast, caster = self.recast, self._caster
        if recast is None or caster is None:
            return None
        is_same = recast.layout is caster.layout and recast.amax_group is caster.amax_group
        if not is_same or self._stamp != stamp(weight, uses):
            dtensor = self._dtensor
            self.clear()
            self._dtensor = dtensor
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

    def is_made_from(self, parameter: Tensor) -> bool:
        storage = plain_local(parameter).untyped_storage()
        return self.recast is not None and self.recast.weight[0].untyped_storage() is storage

    def memory(self) -> object:
        """Offloading frees a storage, and gives it another address."""
        return self.recast and [part.untyped_storage().data_ptr() for part in self.recast.weight]

    def batch_key(self) -> Hashable | None:
        assert self.recast is not None and self._caster is not None
        (weight, uses, *_), scales, delayed = self.recast, self._caster.scales, self._delayed_cast()
        if any(part.numel() and not part.untyped_storage().nbytes() for part in weight):
            return None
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
        self._dtensor = self._dtensor and (self._dtensor[0], self._dtensor[0]._version)
        if before != self._stamp:
            # As with `nn.Linear`, a graph from before the change must not run backward.
            torch.autograd.graph.increment_version([copy.data for copy in copies if copy is not None])


def can_transpose(uses: Uses, layer: LayerIdentity) -> bool:
    """Whether the columnwise copy is the rowwise one's bytes, with no padding between experts."""
    cast = uses.rowwise
    if not (isinstance(cast, Cast) and cast == uses.columnwise and cast.is_symmetric):
        return False
    rows = layer.out_features // (layer.layout.size if layer.layout.mode == "column" else 1)
    return layer.experts is None or not rows % alignment(cast.block)


def can_measure_in_backward(cast: object) -> bool:
    return isinstance(cast, Cast) and cast.source != "delayed" and cast.reach < Reach.GROUP
