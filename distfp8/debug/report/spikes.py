"""Finds a spike that has passed, while the delayed scale that it set is still in use."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# Of a spike to ordinary values.
_SPIKE = 100.0
# Of what a scale makes room for in E4M3, to the tensor's amax.
_TOO_WIDE, _E4M3_MAX = 10.0, 448.0


class Spike(NamedTuple):
    """It came in one of the steps from `first` to `last`, and its harm was seen up to `until`."""

    first: int
    last: int
    until: int


@dataclass(slots=True)
class SpikeFinder:
    found: Spike | None = None
    _peak: float = 0.0
    _peak_step: int = 0
    _step: int = 0
    _scale_inv: float = math.inf
    # The steps between two logged ones over which `scale_inv` leapt, and the value before.
    _leap: tuple[int, int, float] | None = None

    def add(
        self, step: int, amax: float | None, scale_inv: float | None, is_bad: bool, is_preset: bool
    ) -> None:
        """`is_bad`: the cast flushed or blurred too much. `is_preset`: it is known not to be current."""
        if scale_inv is not None:
            if scale_inv >= _SPIKE * self._scale_inv:
                self._leap = self._step, step - 1, self._scale_inv
            self._step, self._scale_inv = step, scale_inv
        if amax is not None and amax > self._peak:
            self._peak, self._peak_step = amax, step
        if amax is not None and scale_inv is not None:
            is_preset = scale_inv * _E4M3_MAX >= _TOO_WIDE * amax
        if not (is_bad and is_preset):
            return
        if amax and self._peak >= _SPIKE * amax:
            self.found = Spike(self._peak_step, self._peak_step, step)
        elif self._leap is not None and self._scale_inv >= _SPIKE * self._leap[2]:
            self.found = Spike(*self._leap[:2], step)
