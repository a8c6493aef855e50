"""Tells whether a weight is still the one under which its layer's delayed scales were measured.

Scales follow a weight through its own optimizer's small steps. After any other change, such as an average
or a swap of weights, they describe other tensors. A write through `.data` leaves no trace to go by.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from distfp8.quantization import optimizer_steps


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


def _version_counter(weight: Tensor) -> Tensor | None:
    """An empty tensor that shares it. A weak reference to the weight would stop `swap_tensors`."""
    if type(weight) is not nn.Parameter or weight.is_inference():
        return None
    alias = weight.detach()
    alias.data = alias.new_empty(0)
    return alias


class Change(enum.IntFlag):
    """The values are bits of the stored state."""

    NONE = 0
    # By anything but its optimizer, which may be a hand-written one.
    EDITED = 8
    # By another model's values.
    REPLACED = 16


class WeightStamp:
    def __init__(self) -> None:
        self.module: Callable[[], nn.Module | None] = lambda: None
        self.name = "weight"
        self._address: int | None = None
        self._version = 0
        self._counter: Tensor | None = None
        # What a load has told, or done.
        self._known = Change.NONE
        # The optimizer steps up to the load or copy that brought the scales, until the layer trains.
        self._restored_at: int | None = None

    def watch(self, module: Callable[[], nn.Module | None], name: str) -> None:
        """A copy gets its scales before it has a module."""
        self.module, self.name = module, name
        if self._restored_at is not None:
            self.take()

    @contextlib.contextmanager
    def same_values(self) -> Iterator[None]:
        """Around what moves or wraps the weight."""
        is_taken, differed = self._address is not None, self._differs()
        yield
        if is_taken:
            self._address = None
            self.take()
            self._version -= differed

    def parameter(self) -> Tensor | None:
        module = self.module()
        return None if module is None else module._parameters.get(self.name)

    def _weight(self) -> Tensor | None:
        """None under FSDP2, which swaps it in every pass."""
        module = self.module()
        if module is None or "_is_fsdp_managed_module" in vars(module):
            return None
        return module._parameters.get(self.name)

    def take(self) -> None:
        weight = self._weight()
        if weight is None:
            self._address = self._counter = None
            return
        if (address := weight.data_ptr()) != self._address:
            self._address, self._counter = address, _version_counter(weight)
        self._version = _version(weight)

    def forget(self) -> None:
        self._address = self._counter = self._restored_at = None
        self._known = Change.NONE

    def note_training(self) -> None:
        self._restored_at, self._known = None, Change.NONE
        self.take()

    def note_restore(self, known: Change) -> None:
        self._restored_at, self._known = optimizer_steps.count(), known
        self.take()

    def note_replacement(self) -> None:
        self._known = Change.REPLACED

    def _differs(self) -> bool:
        weight = self._weight()
        if weight is None or self._address is None:
            return False
        if isinstance(weight, torch._subclasses.FakeTensor):
            # A tracer has put it in the place of the real one.
            return self._counter is not None and self._counter._version != self._version
        return (weight.data_ptr(), _version(weight)) != (self._address, self._version)

    def was_replaced(self) -> bool:
        """Also if it has changed while others trained and this layer did not, as an average does."""
        if self._known is Change.REPLACED:
            return True
        return (
            self._restored_at is not None and self._restored_at != optimizer_steps.count() and self._differs()
        )

    def change(self) -> Change:
        if self.was_replaced():
            return Change.REPLACED
        return Change.EDITED if self._differs() else self._known
