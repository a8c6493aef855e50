"""What the ranks do together on a logged step."""

import logging
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.debug import world
from distfp8.debug.output.messages import Messages
from distfp8.debug.output.reader import Record
from distfp8.debug.stats import maxloc, reduction
from distfp8.debug.stats.collector import Collector, Measurement
from distfp8.debug.stats.non_finite import first_non_finite
from distfp8.debug.stats.reduction import Key, Reduced


def _collective_device(own: torch.device) -> torch.device:
    """The same kind on all ranks, also on one that saw no tensor."""
    if world.size() == 1:
        return own
    if "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    return own if own.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _ranks_of(group: ProcessGroup | None) -> list[int]:
    return [world.rank()] if group is None else dist.get_process_group_ranks(group)


class Exchange:
    """Keeps the list of keys that all ranks agree on. Each may hold any of them, and skip any."""

    def __init__(self, messages: Messages) -> None:
        self.messages = messages
        self.reduction_group: ProcessGroup | None = None
        self._rows: dict[Key, int] = {}
        # For each expert, and under None for each layer: the TP group of the first rank that logged it.
        self._first_holders: dict[tuple[str, int | None], list[int]] = {}
        self._non_finite_reported = False

    def run(self, collector: Collector, step: int, forward_order: list[str]) -> Iterable[Record]:
        """Collective over all ranks. The records are made only if they are read."""
        accumulators = collector.accumulators(_collective_device(collector.device))
        keyed = [
            (Key(m.layer, m.tensor, m.source, step - m.step, m.expert), m) for m in collector.measurements
        ]
        new_keys = {key: measurement.tp_group for key, measurement in keyed if key not in self._rows}
        if world.size() == 1:
            self._share(new_keys, forward_order, accumulators.device)
        # A flag for new keys or messages travels with the statistics, so a steady step does not ask first.
        reduced = self._reduce(
            keyed, accumulators, world.size() > 1 and bool(new_keys or self.messages.unsent)
        )
        if reduced.has_unshared:
            self._share(new_keys, forward_order, accumulators.device)
            reduced = self._reduce(keyed, accumulators, False)
        if reduced.has_non_finite and not self._non_finite_reported:
            self._report_non_finite(collector.measurements, accumulators)
        keys = list(self._rows)
        if any(key.age for key in keys):
            # Keys of other steps come and go, and must not pile up in the messages.
            used = (reduced.highest != maxloc.ABSENT).any(1).tolist()
            kept = (key for row, key in enumerate(keys) if used[row] or not key.age)
            self._rows = {key: row for row, key in enumerate(kept)}
        return reduction.records(reduced, keys, step)

    def _share(
        self, new_keys: dict[Key, ProcessGroup | None], layers: list[str], device: torch.device
    ) -> None:
        """Tells all ranks this one's new keys, the TP ranks of their layers, and its messages."""
        # The log lists layers in forward order, even if only their gradients are watched.
        position = {layer: index for index, layer in enumerate(layers)}
        keys = sorted(new_keys, key=lambda key: position.get(key.layer, len(position)))
        holders = {key.layer: _ranks_of(new_keys[key]) for key in keys}
        answers = world.gather((keys, holders, self.messages.take_unsent(), set(layers)), device)
        layers_of = [names for *_, names in answers]
        for rank, (keys, holders, messages, names) in enumerate(answers):
            for layer in sorted(holders.keys() & names):
                if missing := [peer for peer in holders[layer] if layer not in layers_of[peer]]:
                    raise RuntimeError(
                        f"layer {layer} of rank {rank} has another name, or did not run, on rank "
                        f"{missing[0]} of its tp_group, so its shards cannot be put together. "
                        "Name the layers."
                    )
            for key in keys:
                self._rows.setdefault(key, len(self._rows))
                for expert in (None, key.expert):
                    self._first_holders.setdefault((key.layer, expert), holders[key.layer])
            self.messages.receive(rank, messages)

    def _reduce(
        self, keyed: list[tuple[Key, Measurement]], accumulators: Tensor, has_unshared: bool
    ) -> Reduced:
        counted = [(self._rows[key], measurement) for key, measurement in keyed if key in self._rows]
        if self.reduction_group is not None:
            members = set(_ranks_of(self.reduction_group))
            # A group that has one of a layer's TP ranks takes in the others, so that tensors stay whole.
            counted = [
                (row, each)
                for row, each in counted
                if each.tensor == "weight"
                or not members.isdisjoint(self._first_holders[each.layer, each.expert])
            ]
        watched = [measurement.row for _, measurement in keyed]
        return reduction.reduce(list(self._rows), counted, watched, accumulators, has_unshared)

    def _report_non_finite(self, measurements: list[Measurement], accumulators: Tensor) -> None:
        self._non_finite_reported = True
        stage = min((min(self._first_holders[each.layer, None]) for each in measurements), default=0)
        message = first_non_finite(measurements, accumulators, stage)
        if message is not None and world.rank() == 0:
            self.messages.write(logging.WARNING, message)
