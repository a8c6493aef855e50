"""FP8 weights kept from one microbatch to the next."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from distfp8.quantization import optimizer_steps
from distfp8.quantization.caster import Copies
from distfp8.quantization.plan import Uses


def _stamp(weight: Sequence[Tensor], uses: Uses) -> tuple[object, ...]:
    # The storage and not its address, which FSDP2 changes at will and differently on each rank.
    parts = [
        (
            weakref.ref(part.untyped_storage()),
            part.storage_offset(),
            0 if part.is_inference() else part._version,
        )
        for part in weight
    ]
    return parts, uses


class WeightCache:
    """Evaluation has an entry of its own, so that it never changes the bytes that training reuses."""

    def __init__(self) -> None:
        self._entries: dict[bool, tuple[tuple[object, ...], Copies]] = {}

    def clear(self) -> None:
        self._entries.clear()

    def discard(self, training: bool) -> None:
        self._entries.pop(False, None)
        self._entries.pop(training, None)

    def get(self, weight: Sequence[Tensor], uses: Uses, training: bool) -> Copies | None:
        stamp, copies = self._entries.get(training) or self._entries.get(True) or (None, None)
        return copies if stamp == _stamp(weight, uses) else None

    def put(self, weight: Sequence[Tensor], uses: Uses, training: bool, copies: Copies) -> None:
        optimizer_steps.clear_after_next(self)
        self._entries[training] = _stamp(weight, uses), copies
