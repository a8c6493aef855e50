"""SIGTERM, SIGHUP or the death of torchrun asks all ranks to save and stop after their current step."""

import os
import signal
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.parallel.collectives import all_reduce_max

# Our launcher names itself, because it may be dead before a rank has imported torch and can ask.
LAUNCHER_VARIABLE = "_DISTFP8_LAUNCHER"
_LAUNCHER = int(os.environ.get(LAUNCHER_VARIABLE, os.getppid()))


def is_orphaned() -> bool:
    """torchrun starts each rank in a session of its own, where it would outlive a torchrun that is killed."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _LAUNCHER


def stop_signals() -> list[signal.Signals]:
    """Under nohup, a terminal that closes must not end the run."""
    return [signal.SIGTERM] + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)


class StopRequest:
    def __init__(self, device: torch.device) -> None:
        self._device, self._signal = device, 0

    def _receive(self, number: int, _frame: object) -> None:
        self._signal = number

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._receive) for number in stop_signals()}
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        # When one rank exits with a failure, torchrun's SIGTERM must not cut off what the others say.
        if kind is None:
            for number, handler in self._previous.items():
                signal.signal(number, handler)

    def of_any_rank(self) -> Tensor:
        """Collective. One element: the number of the signal, or 0."""
        number = torch.full((1,), float(self._signal or is_orphaned() * signal.SIGHUP), device=self._device)
        if dist.get_world_size() > 1:
            assert dist.group.WORLD is not None
            all_reduce_max(number, dist.group.WORLD)
        return number
