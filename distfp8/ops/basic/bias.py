"""`ops.Bias`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.nn.tagged import TaggedModule, parallel_tags
from distfp8.ops.operation import BasicOperation, check_floating
from distfp8.ops.ranks import Ranks


class Bias(BasicOperation, TaggedModule):
    """x + bias along the last dimension, in the type of x. With `tensor_parallel`, a rank has its part.

    `sequence_parallel` marks a bias that sees only this rank's tokens, for `reduce_sequence_parallel_grads`.
    """

    def __init__(
        self,
        size: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: ProcessGroup | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__()
        if tensor_parallel_group is not None and not tensor_parallel:
            raise ValueError("tensor_parallel_group needs tensor_parallel=True")
        if tensor_parallel and sequence_parallel:
            raise ValueError("ranks split the features (tensor_parallel) or the tokens (sequence_parallel)")
        self._ranks = Ranks(tensor_parallel_group, "tensor_parallel_group", tensor_parallel)
        if size % self._ranks.size:
            raise ValueError(
                f"size ({size}) must be divisible by the tensor-parallel size ({self._ranks.size})"
            )
        self.size, self.local_size = size, size // self._ranks.size
        self.tensor_parallel, self.tensor_parallel_size = tensor_parallel, self._ranks.size
        self.sequence_parallel = sequence_parallel
        self.bias = nn.Parameter(torch.empty(self.local_size, dtype=dtype, device=device))
        self.reset_parameters()

    @property
    def tensor_parallel_group(self) -> ProcessGroup | None:
        return self._ranks.given

    @property
    def tp_group(self) -> ProcessGroup | None:
        return self._ranks.group

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)
        self._tag_parameters()

    def _run(self, x: Tensor) -> Tensor:
        check_floating(self, x)
        if not x.dim() or x.shape[-1] != self.local_size:
            raise ValueError(f"the input of a Bias of {self.local_size} features has shape {tuple(x.shape)}")
        # In the wider type, so that an fp32 bias gets its gradient summed in fp32.
        return (x + self.bias).to(x.dtype)

    def _tags(self) -> dict[str, Any]:
        return parallel_tags(0 if self.tensor_parallel else -1, self.sequence_parallel)

    def extra_repr(self) -> str:
        return str(self.size) + ", tensor_parallel=True" * self.tensor_parallel
