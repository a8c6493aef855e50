"""Weight gradients that wait for `backward_dw`."""

import collections
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from distfp8.scaling import optimizer_steps

_FORGOTTEN = (
    "an optimizer has stepped while weight gradients were still waiting. With delay_wgrad_compute, call "
    "backward_dw() once for each backward pass, before the step."
)


def split_like(wgrad: Tensor | None, parts: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """The gradient of each of a weight's Parameters."""
    if wgrad is None or len(parts) == 1:
        return [wgrad] * len(parts)
    return wgrad.split([part.shape[0] for part in parts])


class WgradQueue:
    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Callable[[], Tensor | None], Sequence[Tensor]]] = (
            collections.deque()
        )

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, compute: Callable[[], Tensor | None], weight: Sequence[Tensor]) -> None:
        self._waiting.append((compute, weight))
        optimizer_steps.tell(self)

    def run_oldest(self) -> None:
        compute, weight = self._waiting.popleft()
        with torch.no_grad():
            gradients = split_like(compute(), weight)
        # Through autograd, so that gradients add up and hooks on the Parameters fire.
        for part, gradient in zip(weight, gradients, strict=True):
            if gradient is not None and part.requires_grad:
                part.backward(gradient)

    def stepped(self, optimizer: Optimizer, parameters: set[int]) -> None:
        if self._waiting and id(self._waiting[0][1][0]) in parameters:
            warnings.warn(_FORGOTTEN, stacklevel=1)
