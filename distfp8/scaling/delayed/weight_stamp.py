"""Tells whether a weight is still the one under which its layer's delayed scales were measured.

Scales follow a weight through its own optimizer's small steps. After any other change they describe other
tensors. A layer that trains goes by its weight's address and version, which cost nothing. One that got its
scales from a load or a copy goes by the weight's extremes: averages are often written through `.data`, which
leaves no version, and DDP's broadcast leaves one with no change.
"""

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from distfp8._compat import FakeTensor, is_under_fsdp
from distfp8.parallel.distributed_tensors import plain_local
from distfp8.quantization.weight import Float8Weight
from distfp8.scaling import optimizer_steps


class Change(enum.IntFlag):
    """The values are bits of the stored state."""

    NONE = 0
    # By anything but its optimizer, which may be a hand-written one.
    EDITED = 8
    # By another model's values.
    REPLACED = 16


def _stamp(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _extremes(weight: Tensor | None) -> Tensor | None:
    if weight is None or weight.is_meta or not (values := plain_local(weight).detach()).numel():
        return None
    return torch.stack(torch.aminmax(values)).float()


class _WeakTensor:
    """Finds a weight while a tracer has put a fake in its place. A `weakref` would stop `swap_tensors`."""

    def __init__(self, weight: Tensor) -> None:
        alias = plain_local(weight).detach()
        self._storage = weakref.ref(alias.untyped_storage())
        self._geometry = alias.storage_offset(), alias.shape, alias.stride()
        with torch.inference_mode(alias.is_inference()):
            alias.data = alias.new_empty(0)
        # It goes on sharing the version.
        self._empty, self.has_version = alias, plain_local(weight) is weight

    def get(self) -> Tensor | None:
        if (storage := self._storage()) is None:
            return None
        alias = self._empty.detach()
        alias.data = alias.new_empty(0).set_(storage, *self._geometry)
        return alias


class WeightStamp:
    def __init__(self) -> None:
        self.module: Callable[[], nn.Module | None] = lambda: None
        self.name = "weight"
        self._stamp: tuple[int, int] | None = None
        self._real: _WeakTensor | None = None
        # What a load has told, or done.
        self._known = Change.NONE
        # From a load or a copy until the layer trains: the optimizer steps up to then, and the extremes.
        self._restored_at: int | None = None
        self._extremes: Tensor | None = None
        # The state that was last stored, and the extremes of the weights that it was stored with.
        self._stored: tuple[int, list[list[float]]] = (0, [])

    def watch(self, module: Callable[[], nn.Module | None], name: str) -> None:
        """A copy gets its scales before it has a module."""
        self.module, self.name = module, name
        if self._restored_at is not None:
            self.take()

    def parameter(self) -> Tensor | None:
        module = self.module()
        return None if module is None else module._parameters.get(self.name)

    def _weight(self) -> Tensor | None:
        """None under FSDP2, which swaps it in every pass."""
        module = self.module()
        if module is None or is_under_fsdp(module):
            return None
        weight = module._parameters.get(self.name)
        if weight is None or type(weight) is nn.Parameter or not isinstance(plain_local(weight), FakeTensor):
            return weight
        return None if self._real is None else self._real.get()

    def take(self) -> None:
        """Notes that the scales fit the weight as it is."""
        weight, before, self._stamp = self._weight(), self._stamp, None
        if weight is not None:
            self._stamp = _stamp(weight)
            if (before is None or before[0] != self._stamp[0]) and type(weight) is not Float8Weight:
                self._real = _WeakTensor(weight)
        if self._restored_at is not None:
            self._restored_at, self._extremes = optimizer_steps.count(), _extremes(weight)

    def forget(self) -> None:
        self._stamp = self._restored_at = self._extremes = None
        self._known = Change.NONE

    def note_training(self) -> None:
        self._restored_at, self._extremes, self._known = None, None, Change.NONE

    def note_restore(self, known: Change) -> None:
        self._restored_at, self._known = optimizer_steps.count(), known
        self.take()

    def note_replacement(self) -> None:
        self._known = Change.REPLACED

    def note_stored(self, state: bytes) -> None:
        if (extremes := _extremes(self._weight())) is not None:
            earlier = self._stored[1] if self._stored[0] == hash(state) else []
            self._stored = hash(state), [*earlier[-8:], extremes.tolist()]

    def was_stored_with_other_values(self, state: bytes) -> bool:
        """Tells the layer's own state dict, into which other weights have been put."""
        extremes = _extremes(self._weight()) if self._stored[0] == hash(state) else None
        return extremes is not None and extremes.tolist() not in self._stored[1]

    @contextlib.contextmanager
    def same_values(self, is_split: bool) -> Iterator[None]:
        """Around what moves or wraps the weight."""
        self._known = self.change(is_split)
        yield
        if self._stamp is not None:
            self._stamp = None
            self.take()

    def _has_other_stamp(self) -> bool:
        weight = self._weight()
        # What `_WeakTensor` finds inside a wrapper has a version of its own.
        if weight is None or (weight is not self.parameter() and not (self._real and self._real.has_version)):
            return False
        return self._stamp not in (None, _stamp(weight))

    @property
    def is_new(self) -> bool:
        """Whether a load, a copy or a move has come since the layer last trained."""
        return self._restored_at is not None or self._known is not Change.NONE

    @property
    def was_replaced(self) -> bool:
        return self._known is Change.REPLACED

    def others_have_trained(self) -> bool:
        """Since the layer got its scales from a load or a copy, which it has not trained on."""
        return self._restored_at is not None and self._restored_at != optimizer_steps.count()

    def known_change(self, is_split: bool) -> Change:
        """Without the device. The ranks of a weight that `is_split` must agree, and one alone may edit it."""
        is_edited = not is_split and self._restored_at is None and self._has_other_stamp()
        return self._known or (Change.EDITED if is_edited else Change.NONE)

    def suspected_change(self, is_split: bool) -> Tensor | None:
        """On the device, 1 if the weight has changed and else 0. None if nothing suggests that it has."""
        if self._extremes is None or not (
            self.others_have_trained() or (not is_split and self._has_other_stamp())
        ):
            return None
        extremes = _extremes(self._weight())
        if extremes is None:
            return None
        return (extremes != self._extremes.to(extremes.device)).any(0, keepdim=True).float()

    def change(self, is_split: bool) -> Change:
        """This may wait for the device."""
        if not self.was_replaced and self.suspected_change(is_split):
            return Change.REPLACED if self.others_have_trained() else Change.EDITED
        return self.known_change(is_split)
