"""Every statistic over time, in a fixed amount of memory."""

import math
from array import array

import numpy as np

MAX_COLUMNS, MIN_COLUMNS = 1024, 16
MAX_CELLS = 2_000_000

Key = tuple[str, str, str]


def _keeps_smallest(key: Key) -> bool:
    return "scale_inv_min" in key[2]


class Timeline:
    """A row of cells for each (layer, tensor, stat), with NaN for "not logged" and inf for "not finite".

    When the rows outgrow the budget, neighbouring columns merge. A cell keeps the most extreme value of its
    steps, never their mean, so a spike of one step survives.
    """

    def __init__(self) -> None:
        self.rows: dict[Key, array[float]] = {}
        self.spans: list[tuple[int, int]] = []
        self.steps_per_column = 1
        self._steps = 0

    def _affordable(self) -> int:
        return max(MIN_COLUMNS, min(MAX_COLUMNS, MAX_CELLS // max(len(self.rows), 1)))

    def start_step(self, step: int) -> None:
        if self._steps % self.steps_per_column == 0:
            if len(self.spans) >= self._affordable() and len(self.spans) % 2 == 0:
                self._halve()
            self.spans.append((step, step))
        else:
            self.spans[-1] = (self.spans[-1][0], step)
        self._steps += 1

    def add(self, key: Key, value: float) -> None:
        row = self.rows.get(key)
        if row is None:
            # A single late step may bring most of the rows.
            if len(self.spans) > 2 * self._affordable():
                self._halve()
            row = self.rows[key] = array("f")
        if not math.isfinite(value):
            value = math.inf
        missing = len(self.spans) - len(row)
        if missing:
            row.extend([math.nan] * (missing - 1) + [value])
        elif math.isnan(row[-1]):
            row[-1] = value
        elif _keeps_smallest(key):
            row[-1] = min(row[-1], value)
        elif abs(value) > abs(row[-1]):
            row[-1] = value

    def cells(self, key: Key) -> np.ndarray:
        cells = np.full(len(self.spans), np.nan, np.float32)
        cells[: len(self.rows[key])] = self.rows[key]
        return cells

    def _halve(self) -> None:
        if len(self.spans) % 2:
            self.spans.append(self.spans[-1])
        for key in self.rows:
            cells = self.cells(key)
            left, right = cells[::2], cells[1::2]
            wins = right < left if _keeps_smallest(key) else np.abs(right) > np.abs(left)
            self.rows[key] = array("f", np.where(wins | np.isnan(left), right, left).tobytes())
        self.spans = [(a[0], b[1]) for a, b in zip(self.spans[::2], self.spans[1::2], strict=True)]
        self.steps_per_column *= 2
