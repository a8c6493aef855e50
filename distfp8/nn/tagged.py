"""Modules whose Parameters carry Megatron's attributes."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn


def parallel_tags(partition_dim: int, sequence_parallel: bool) -> dict[str, Any]:
    """`partition_dim` is -1 for a Parameter that is not split."""
    tags = {"tensor_model_parallel": partition_dim >= 0, "partition_dim": partition_dim}
    return tags | {"partition_stride": 1, "sequence_parallel": sequence_parallel}


class TaggedModule(nn.Module):
    """Sets the attributes again where torch drops them: in a move and in a copy. The user's stay."""

    def _tags(self) -> dict[str, Any]:
        raise NotImplementedError

    def _tag_parameters(self) -> None:
        for parameter in self.parameters():
            vars(parameter).update(self._tags() | vars(parameter))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._tag_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._tag_parameters()
