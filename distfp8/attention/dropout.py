"""Random numbers that differ between tensor-parallel ranks, which are all seeded alike.

Each draw takes one seed from a shared generator. Those therefore stay in step, and whatever restores them,
such as a checkpoint, restores these numbers too.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.capture import refuse_capture
from distfp8.memory.selective_checkpoint import unseen
from distfp8_kernels.dropout import dropout


class Dropout(NamedTuple):
    """Of attention's weights. `rank` is None unless ranks that are seeded alike need different masks."""

    probability: float
    rank: int | None


def draw_seed(rank: int) -> Tensor:
    return torch.randint(2**62, (1,), device="cpu") + rank


@contextlib.contextmanager
def seeded(device: torch.device, seed: Tensor) -> Iterator[None]:
    """For torch's attention kernels, which take their seed from the host."""
    refuse_capture("attention dropout under tensor parallelism", "Set attention_dropout=0.")
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    state = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(state)


class _AddDropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, probability: float, part: int) -> Tensor:
        seed = torch.randint(2**62, (), device=x.device)
        ctx.save_for_backward(seed)
        ctx.probability, ctx.part = probability, part
        return dropout(x, probability, seed, part, residual)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dropout(dy, ctx.probability, ctx.saved_tensors[0], ctx.part) if ctx.needs_input_grad[1] else None
        return dy, dx, None, None


def add_dropped(residual: Tensor, x: Tensor, probability: float, split_over: list[ProcessGroup]) -> Tensor:
    """residual + dropout(x). Ranks that hold parts of `x` get different masks, and replicas the same."""
    if not probability:
        return residual + x
    part, parts = 0, 1
    for group in split_over:
        part, parts = part * group.size() + group.rank(), parts * group.size()
    if probability == 1 or (parts == 1 and torch.compiler.is_compiling()):
        return residual + F.dropout(x, probability)
    if torch.compiler.is_compiling():
        # Inductor computes only the numbers that are used.
        numbers = torch.rand((parts, *x.shape), dtype=torch.float32, device=x.device)
        return residual + x * (numbers[part] >= probability) * (1 / (1 - probability))
    return unseen(_AddDropped.apply, residual, x, probability, part)
