"""FP8 weights kept from one microbatch to the next."""

import threading
import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from distfp8.capture import is_capturing
from distfp8.quantization.plan import Uses
from distfp8.scaling import optimizer_steps
from distfp8.scaling.requests import Copies

_UNSEEN_STEPS = (
    "is_first_microbatch=False casts the weight again outside a CUDA graph, because the replay of a captured "
    "optimizer step may have changed it"
)


def stamp(weight: Sequence[Tensor], uses: Uses) -> tuple[object, ...]:
    # The storage and not its address, which FSDP2 changes at will and differently on each rank.
    parts = [
        (
            weakref.ref(part.untyped_storage()),
            part.storage_offset(),
            0 if part.is_inference() else part._version,
        )
        for part in weight
    ]
    # A graph's bytes do not exist until it is replayed, and no replay would renew those of eager code.
    return parts, uses, is_capturing()


class WeightCache:
    """Evaluation has an entry of its own, so that it never changes the bytes that training reuses."""

    def __init__(self) -> None:
        self._entries: dict[bool, tuple[tuple[object, ...], Copies]] = {}
        # Who filled it last, and the `id` of each part of the weight.
        self._thread, self._parts = 0, set[int]()

    def stepped(self, optimizer: Optimizer, parameters: set[int]) -> None:
        """Any optimizer may hold this weight's master copy, but one in another thread has its own model."""
        if threading.get_ident() == self._thread or not self._parts.isdisjoint(parameters):
            self.clear()

    def clear(self) -> None:
        self._entries.clear()

    def discard(self, training: bool) -> None:
        self._entries.pop(False, None)
        self._entries.pop(training, None)

    def get(self, weight: Sequence[Tensor], uses: Uses, training: bool) -> Copies | None:
        entry = self._entries.get(training)
        # Training's entry may be another graph's, which the optimizer has run after.
        if not is_capturing():
            if optimizer_steps.captured:
                warnings.warn(_UNSEEN_STEPS, stacklevel=1)
                return None
            entry = entry or self._entries.get(True)
        known, copies = entry or (None, None)
        return copies if known == stamp(weight, uses) else None

    def put(self, weight: Sequence[Tensor], uses: Uses, training: bool, copies: Copies) -> None:
        optimizer_steps.tell(self)
        self._thread, self._parts = threading.get_ident(), set(map(id, weight))
        self._entries[training] = stamp(weight, uses), copies
