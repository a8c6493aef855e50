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
from distfp8.debug.stats.collector import Collector, Observation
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


def _tp_ranks(seen: Observation) -> list[int]:
    return [world()[0]] if seen.tp_group is None else dist.get_process_group_ranks(seen.tp_group)


def _check_known(layer: str, rank: int, strangers: list[int]) -> None:
    if strangers:
        raise RuntimeError(
            f"layer {layer} of rank {rank} has another name, or did not run, on rank {strangers[0]} of its "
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
        tallies = collector.tallies(_collective_device(collector.device))
        observed = [(Key.of(seen, step), seen) for seen in collector.observations]
        news = {key: seen for key, seen in observed if key not in self._rows}
        if world()[1] == 1:
            self._share(news, forward_order, tallies.device)
        # Whether anyone has news travels with the statistics, so that a steady step does not ask first.
        reduced = self._reduce(observed, tallies, world()[1] > 1 and bool(news or self.messages.unsent))
        if reduced.has_news:
            self._share(news, forward_order, tallies.device)
            reduced = self._reduce(observed, tallies, False)
        if reduced.has_non_finite and not self._non_finite_reported:
            self._report_non_finite(collector.observations, tallies)
        keys = list(self._rows)
        if any(key.age for key in keys):
            # Keys of other steps come and go, and must not pile up in the messages.
            kept = (key for key, used in zip(keys, reduced.used_rows(), strict=True) if used or not key.age)
            self._rows = {key: row for row, key in enumerate(kept)}
        return reduction.records(reduced, keys, step)

    def _share(self, news: dict[Key, Observation], forward_order: list[str], device: torch.device) -> None:
        # The log lists layers in forward order, even if only their gradients are watched.
        position = {layer: index for index, layer in enumerate(forward_order)}
        keys = sorted(news, key=lambda key: position.get(key.layer, len(position)))
        own = (
            keys,
            {key.layer: _tp_ranks(news[key]) for key in keys},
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

    def _reduce(self, observed: list[tuple[Key, Observation]], tallies: Tensor, has_news: bool) -> Reduced:
        known = [(key, seen) for key, seen in observed if key in self._rows]
        if self.reduction_group is not None:
            members = set(dist.get_process_group_ranks(self.reduction_group))
            # A group that has one of a layer's TP ranks takes in the others, so that tensors stay whole.
            known = [
                (key, seen)
                for key, seen in known
                if key.tensor == "weight" or not members.isdisjoint(self._first_holders[key.layer])
            ]
        targets = [self._rows[key] for key, _ in known]
        counted = [seen for _, seen in known]
        watched = [seen.row for _, seen in observed]
        weights = [row for key, row in self._rows.items() if (key.tensor, key.source.kind) == _WEIGHT_VALUES]
        parts = Parts(weights if world()[1] > 1 else [])
        return reduction.reduce(counted, targets, watched, tallies, len(self._rows), has_news, parts)

    def _report_non_finite(self, observations: list[Observation], tallies: Tensor) -> None:
        self._non_finite_reported = True
        stage = min((min(self._first_holders[seen.layer]) for seen in observations), default=0)
        message = first_non_finite(observations, tallies, stage)
        if message is not None and world()[0] == 0:
            self.messages.write(logging.WARNING, message)
