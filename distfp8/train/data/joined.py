"""Several token files as one sequence."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

# Each map holds a file descriptor, and a corpus can have more files than a process may open.
_OPEN_FILES = 64


class JoinedTokens:
    """Slices like an array, and copies only what a slice covers."""

    dtype = np.dtype(np.int64)

    def __init__(self, paths: Sequence[str], map_file: Callable[[str], np.ndarray]) -> None:
        self._paths, self._map = paths, functools.lru_cache(_OPEN_FILES)(map_file)
        self._starts = [0, *itertools.accumulate(len(self._map(path)) for path in paths)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        pieces = [np.empty(0, self.dtype)]
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            offset = self._starts[index]
            pieces.append(self._map(self._paths[index])[start - offset : stop - offset].astype(self.dtype))
            start = self._starts[index + 1]
        return np.concatenate(pieces)
