"""What the ranks do together on a logged step."""

import logging
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.debug import reduction
from distfp8.debug.collector import Collector, Observation
from distfp8.debug.messages import Messages
from distfp8.debug.non_finite import first_non_finite
from distfp8.debug.reader import Record
from distfp8.debug.reduction import Key, Reduced, world
from distfp8.parallel.roll_call import gather_objects


def _collective_device(own: torch.device) -> torch.device:
    """The same kind on all ranks, also on one that saw no tensor."""
    if world()[1] == 1:
        return own
    if "nccl" not in dist.get_backend_config():
        return torch.device("cpu")
    return own if own.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


class Exchange:
    """Keeps the list of keys that all ranks agree on. Each may hold any of them, and skip any."""

    def __init__(self, messages: Messages) -> None:
        self.messages = messages
        self.reduction_group: ProcessGroup | None = None
        self._rows: dict[Key, int] = {}
        self._first_holder: dict[str, int] = {}
        self._non_finite_reported = False

    def run(self, collector: Collector, step: int) -> Iterable[Record]:
        """Collective over all ranks. The records are made only if they are read."""
        tallies = collector.tallies(_collective_device(collector.device))
        observations = collector.observations
        keys = [Key.of(seen, step) for seen in observations]
        news = [key for key in dict.fromkeys(keys) if key not in self._rows]
        # Whether anyone has news travels with the statistics, so that a steady step does not ask first.
        reduced = None
        if self._rows and world()[1] > 1:
            reduced = self._reduce(observations, keys, tallies, bool(news or self.messages.unsent))
        if reduced is None or reduced.has_news:
            self._share(news, tallies.device)
            if not self._rows:
                return []
            reduced = self._reduce(observations, keys, tallies, False)
        if reduced.has_non_finite and not self._non_finite_reported:
            self._non_finite_reported = True
            stage = min((self._first_holder[seen.layer] for seen in observations), default=0)
            message = first_non_finite(observations, tallies, stage)
            if message is not None and world()[0] == 0:
                self.messages.write(logging.WARNING, message)
        return reduction.records(reduced, list(self._rows), step)

    def _share(self, news: list[Key], device: torch.device) -> None:
        own = (news, self.messages.take_unsent())
        for rank, (keys, messages) in enumerate(
            gather_objects(own, None, device) if world()[1] > 1 else [own]
        ):
            for key in keys:
                self._rows.setdefault(key, len(self._rows))
                self._first_holder.setdefault(key.layer, rank)
            self.messages.receive(rank, messages)

    def _reduce(
        self, observations: list[Observation], keys: list[Key], tallies: Tensor, has_news: bool
    ) -> Reduced:
        group = self.reduction_group
        members = None if group is None else set(dist.get_process_group_ranks(group))
        counted = [
            (seen, self._rows[key])
            for seen, key in zip(observations, keys, strict=True)
            if key in self._rows
            and (members is None or key.tensor == "weight" or self._first_holder[key.layer] in members)
        ]
        observed, targets = [seen for seen, _ in counted], [row for _, row in counted]
        return reduction.reduce(observed, targets, tallies, len(self._rows), has_news)
