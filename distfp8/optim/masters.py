"""The masters of weights that exist only in FP8. The step updates those, and then casts them all at once."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from distfp8.linear.weights.batch import Recast, WeightBatch, fits_batch
from distfp8.parallel.layout import Experts
from distfp8.quantization.weight import Float8Weight
from distfp8.scaling.requests import Copies

States = Mapping[Tensor, dict[str, Any]]


def _with_masters(states: States) -> Iterator[tuple[Float8Weight, dict[str, Any]]]:
    return (
        (each, state)
        for each, state in states.items()
        if isinstance(each, Float8Weight) and "master" in state
    )


def _is_masters_own(values: Tensor, weight: Float8Weight, master: Tensor) -> bool:
    """Whether what was written is the master, or FP8 values of it under any scale that fits."""
    fp8_step, smallest = torch.finfo(weight.copies.rowwise.dtype).eps, master.abs().max().item() * 2.0**-14
    is_fp8 = torch.allclose(values, weight.dequantize(), 2.0**-6, smallest)
    return torch.equal(values, master) or (is_fp8 and torch.allclose(values, master, fp8_step, smallest))


def check_castable(weight: Float8Weight) -> None:
    if not fits_batch([weight], weight.uses, weight.dim() == 3):
        raise ValueError("experts that exist only in FP8 can train only with blocks of 16 or more columns")


class Masters:
    def __init__(self) -> None:
        # How often others had written each weight when its master last agreed with it.
        self._writes: dict[Tensor, int] = {}
        self._batches: list[WeightBatch] = []
        self._made_for: list[object] = []

    def accept(self, states: States) -> None:
        for weight, _ in _with_masters(states):
            self._writes[weight] = weight.writes

    def follow_writes(self, states: States) -> None:
        """A weight that was loaded gives its master new values, unless it got that master's own, rounded."""
        for weight, state in _with_masters(states):
            if self._writes.get(weight) != weight.writes and weight.numel():
                values = weight.take_master()
                if not _is_masters_own(values, weight, state["master"].to(values)):
                    state["master"].copy_(values)
                    if "remainder" in state:
                        state["remainder"].zero_()
        self.accept(states)

    def cast(self, states: States) -> None:
        """Collective, if a weight's scales span ranks."""
        pairs = [
            (w, state["master"]) for w, state in _with_masters(states) if w.device == state["master"].device
        ]
        memory: list[object] = [(w.copies, w.tp_layout, w.dtype, master.data_ptr()) for w, master in pairs]
        if memory != self._made_for:
            by_device: dict[torch.device, list[Recast]] = {}
            for weight, master in pairs:
                experts = Experts(len(weight)) if weight.dim() == 3 else None
                recast = Recast([master], weight.uses, Copies(*weight.copies), weight.tp_layout, experts)
                by_device.setdefault(master.device, []).append(recast._replace(dtype=weight.dtype))
            self._batches, self._made_for = [WeightBatch(each) for each in by_device.values()], memory
        for batch in self._batches:
            batch.run()
