"""Random numbers that differ between tensor-parallel ranks, which are all seeded alike.

Each draw has a seed from the CPU generator plus the rank. The shared generators therefore stay in step, and
whatever restores them, such as a checkpoint, restores these numbers too.
"""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup


def draw_seed(group: ProcessGroup) -> Tensor:
    return torch.randint(2**62, (), device="cpu") + group.rank()


@contextlib.contextmanager
def seeded(device: torch.device, seed: Tensor) -> Iterator[None]:
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    state = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(state)


def dropout(x: Tensor, probability: float, split_over: ProcessGroup | None) -> Tensor:
    """Ranks that hold parts of `x` get different masks, and ranks that hold replicas the same."""
    if not probability:
        return x
    if split_over is None or probability == 1:
        return F.dropout(x, probability)
    if torch.compiler.is_compiling():
        # Inductor computes only the numbers that are used.
        numbers = torch.rand((split_over.size(), *x.shape), dtype=torch.float32, device=x.device)
        return x * (numbers[split_over.rank()] >= probability) * (1 / (1 - probability))
    with seeded(x.device, draw_seed(split_over)):
        return F.dropout(x, probability)
