"""Whether the ranks that should hold the same part of a weight do. It rides on the statistics' messages."""

from typing import Any

import torch
from torch import Tensor

from distfp8.debug.stats import maxloc
from distfp8.debug.stats.collector import Measurement
from distfp8.debug.stats.stat_names import COLUMNS

_STATS = ("max", "min", "mean")
_COLUMNS = [COLUMNS.index(stat) for stat in _STATS]
# Of the weight's amax. Equal values give the same extremes, but the order of a sum may differ.
_ROUNDING = 1e-6
# The message must not grow with the ranks, so those of a larger TP group are not all compared.
_PARTS = 8


class ReplicaCheck:
    """Rows for the tensor-parallel parts of each weight. `weights` has their rows among the keys."""

    def __init__(self, weights: list[int]) -> None:
        self._keys = [key for key in weights for _ in range(_PARTS)]
        self._first = {key: index * _PARTS for index, key in enumerate(weights)}

    def message(self, counted: list[tuple[int, Measurement]], own: Tensor, rank: int) -> Tensor:
        """For a MAX all-reduce. `own` has this rank's statistics for each key."""
        held = {}
        for key, measurement in counted:
            group = measurement.tp_group
            part = group.rank() if measurement.sharded and group is not None else 0
            if key in self._first and part < _PARTS:
                held[self._first[key] + part] = key
        message = torch.full((len(self._keys), 2 * len(_STATS)), maxloc.ABSENT, device=own.device)
        if held:
            parts, keys = torch.tensor([list(held), list(held.values())], device=own.device)
            values = own[keys][:, _COLUMNS]
            message[parts] = maxloc.pack(torch.cat([-values, values], dim=1), rank)
        return message.flatten()

    def differences(self, message: Tensor) -> dict[int, dict[str, Any]]:
        """For the keys whose replicas differ, the `replicas` field of a record."""
        packed = message.view(-1, 2, len(_STATS))
        values, ranks = maxloc.unpack_values(packed), maxloc.unpack_ranks(packed)
        lowest, highest = -values[:, 0], values[:, 1]
        differs = highest - lowest > _ROUNDING * values.abs().amax((1, 2))[:, None]
        differs &= (packed != maxloc.ABSENT).all(1) & values.isfinite().all(1)
        found: dict[int, dict[str, Any]] = {}
        for part, column in differs.nonzero().tolist():
            ends = {
                name: {"rank": int(ranks[part, end, column]), "value": float(f"{value[part, column]:.9g}")}
                for end, (name, value) in enumerate((("lowest", lowest), ("highest", highest)))
            }
            found.setdefault(self._keys[part], {"stat": _STATS[column], **ends})
        return found
