"""What `convert` makes of GPT-2's `Conv1D`, a linear layer whose weight is [in, out]."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from distfp8.linear.function import linear
from distfp8.linear.state import LinearState
from distfp8.linear.steps import LinearStep
from distfp8.nn.converted import OWN_FORWARD, ConvertedModule
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.parallel.layout import Layout


class ConvertedConv1D(ConvertedModule, Conv1D):
    _original: type = Conv1D
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        if is_dtensor(self.weight):
            raise TypeError(
                f"{self.name}: the weight of a converted Conv1D cannot be a DTensor. Under FSDP2, call the "
                "module that was given to fully_shard."
            )
        return linear(x, LinearStep(self._linear_state, (self.weight.t(),), self.bias, is_first_microbatch))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self.extra_repr()})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()


def obstacle(module: nn.Module) -> str | None:
    return None if type(module).forward is Conv1D.forward else OWN_FORWARD


def weight_names(module: nn.Module) -> tuple[str]:
    return ("weight",)


def take_over(module: Any) -> None:
    original: type = type(module)
    module.__class__ = _converted_class(original)
    module._own(LinearState(None, module.nx, module.nf, Layout(None, False, None)))


@functools.cache
def _converted_class(original: type) -> type[ConvertedConv1D]:
    """A subclass keeps its own methods."""
    if original is Conv1D:
        return ConvertedConv1D
    return type(f"Converted{original.__name__}", (original, ConvertedConv1D), {"_original": original})


def _blank(original: type) -> ConvertedConv1D:
    return object.__new__(_converted_class(original))
