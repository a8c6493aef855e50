"""The packed output of a QKV projection."""

from typing import NamedTuple

from torch import Tensor


class Packing(NamedTuple):
    """How heads lie in a tensor of [sequence, batch, features]. `batch_first` swaps the first two."""

    queries_per_group: int
    channels: int
    # A group at a time: its queries, its key, its value. Else all queries, all keys, all values.
    interleaved: bool
    batch_first: bool

    def heads(self, features: int) -> tuple[int, int, int]:
        groups = features // (self.channels * (self.queries_per_group + 2))
        return groups * self.queries_per_group, groups, groups

    def views(self, packed: Tensor) -> list[Tensor]:
        """Queries, keys and values as [..., heads, channels]. Interleaved queries may be a copy."""
        counts = self.heads(packed.shape[2])
        if not self.interleaved:
            return list(packed.unflatten(2, (sum(counts), self.channels)).split(counts, dim=2))
        grouped = packed.unflatten(2, (counts[1], self.queries_per_group + 2, self.channels))
        return [part.flatten(2, 3) for part in grouped.split([self.queries_per_group, 1, 1], dim=3)]
