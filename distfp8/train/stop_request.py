"""SIGTERM, or the death of torchrun, asks all ranks to save and stop after the step that they are in."""

import os
import signal
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.parallel.collectives import all_reduce_max

# torchrun starts each rank in a session of its own, where it would outlive a torchrun that is killed.
_LAUNCHER = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None


class StopRequest:
    def __init__(self, device: torch.device) -> None:
        self._device, self._signal = device, 0

    def _receive(self, number: int, _frame: object) -> None:
        self._signal = number

    def __enter__(self) -> Self:
        self._previous = signal.signal(signal.SIGTERM, self._receive)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        # When one rank exits with a failure, torchrun's SIGTERM must not cut off what the others say.
        if kind is None:
            signal.signal(signal.SIGTERM, self._previous)

    def of_any_rank(self) -> Tensor:
        """Collective. One element: the number of the signal, or 0."""
        orphaned = _LAUNCHER not in (None, os.getppid())
        number = torch.full((1,), float(self._signal or orphaned * signal.SIGHUP), device=self._device)
        if dist.get_world_size() > 1:
            assert dist.group.WORLD is not None
            all_reduce_max(number, dist.group.WORLD)
        return number
