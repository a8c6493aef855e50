"""What the ranks do together on a logged step."""

import logging
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.debug.output.messages import Messages
from distfp8.debug.output.reader import Record
from distfp8.debug.stats import reduction
from distfp8.debug.stats.collector import Collector, Measurement
from distfp8.debug.stats.non_finite import first_non_finite
from distfp8.debug.stats.reduction import Key, Reduced, world
from distfp8.debug.stats.replicas import Parts
from distfp8.parallel.collectives import gather_objects

_WEIGHT_VALUES = "weight", "ordinary"


def _collective_device(own: torch.device) -> torch.device:
    """The same kind on all ranks, also on one that saw no tensor."""
    if world()[1] == 1:
        return own
    if "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    return own if own.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _tp_ranks(measurement: Measurement) -> list[int]:
    return (
        [world()[0]] if measurement.tp_group is None else dist.get_process_group_ranks(measurement.tp_group)
    )


def _check_known(layer: str, rank: int, missing: list[int]) -> None:
    if missing:
        raise RuntimeError(
            f"layer {layer} of rank {rank} has another name, or did not run, on rank {missing[0]} of its "
            "tp_group, so its shards cannot be put together. Name the layers."
        )


class Exchange:
    """Keeps the list of keys that all ranks agree on. Each may hold any of them, and skip any."""

    def __init__(self, messages: Messages) -> None:
        self.messages = messages
        self.reduction_group: ProcessGroup | None = None
        self._rows: dict[Key, int] = {}
        # For each layer, the TP group of the first rank that logged it.
        self._first_holders: dict[str, list[int]] = {}
        self._non_finite_reported = False

    def run(self, collector: Collector, step: int, forward_order: list[str]) -> Iterable[Record]:
        """Collective over all ranks. The records are made only if they are read."""
        accumulators = collector.accumulators(_collective_device(collector.device))
        keyed = [(Key.of(measurement, step), measurement) for measurement in collector.measurements]
        new_keys = {key: measurement for key, measurement in keyed if key not in self._rows}
        if world()[1] == 1:
            self._share(new_keys, forward_order, accumulators.device)
        # A flag for new keys or messages travels with the statistics, so a steady step does not ask first.
        reduced = self._reduce(keyed, accumulators, world()[1] > 1 and bool(new_keys or self.messages.unsent))
        if reduced.has_unshared:
            self._share(new_keys, forward_order, accumulators.device)
            reduced = self._reduce(keyed, accumulators, False)
        if reduced.has_non_finite and not self._non_finite_reported:
            self._report_non_finite(collector.measurements, accumulators)
        keys = list(self._rows)
        if any(key.age for key in keys):
            # Keys of other steps come and go, and must not pile up in the messages.
            kept = (key for key, used in zip(keys, reduced.used_rows(), strict=True) if used or not key.age)
            self._rows = {key: row for row, key in enumerate(kept)}
        return reduction.records(reduced, keys, step)

    def _share(
        self, new_keys: dict[Key, Measurement], forward_order: list[str], device: torch.device
    ) -> None:
        # The log lists layers in forward order, even if only their gradients are watched.
        position = {layer: index for index, layer in enumerate(forward_order)}
        keys = sorted(new_keys, key=lambda key: position.get(key.layer, len(position)))
        own = (
            keys,
            {key.layer: _tp_ranks(new_keys[key]) for key in keys},
            self.messages.take_unsent(),
            set(position),
        )
        answers = gather_objects(own, None, device) if world()[1] > 1 else [own]
        for rank, (keys, holders, messages, names) in enumerate(answers):
            for layer in sorted(holders.keys() & names):
                _check_known(layer, rank, [peer for peer in holders[layer] if layer not in answers[peer][3]])
            for key in keys:
                self._rows.setdefault(key, len(self._rows))
                self._first_holders.setdefault(key.layer, holders[key.layer])
            self.messages.receive(rank, messages)

    def _reduce(
        self, keyed: list[tuple[Key, Measurement]], accumulators: Tensor, has_unshared: bool
    ) -> Reduced:
        known = [(key, measurement) for key, measurement in keyed if key in self._rows]
        if self.reduction_group is not None:
            members = set(dist.get_process_group_ranks(self.reduction_group))
            # A group that has one of a layer's TP ranks takes in the others, so that tensors stay whole.
            known = [
                (key, measurement)
                for key, measurement in known
                if key.tensor == "weight" or not members.isdisjoint(self._first_holders[key.layer])
            ]
        targets = [self._rows[key] for key, _ in known]
        counted = [measurement for _, measurement in known]
        watched = [measurement.row for _, measurement in keyed]
        weights = [row for key, row in self._rows.items() if (key.tensor, key.source.kind) == _WEIGHT_VALUES]
        parts = Parts(weights if world()[1] > 1 else [])
        return reduction.reduce(counted, targets, watched, accumulators, len(self._rows), has_unshared, parts)

    def _report_non_finite(self, measurements: list[Measurement], accumulators: Tensor) -> None:
        self._non_finite_reported = True
        stage = min((min(self._first_holders[measurement.layer]) for measurement in measurements), default=0)
        message = first_non_finite(measurements, accumulators, stage)
        if message is not None and world()[0] == 0:
            self.messages.write(logging.WARNING, message)
