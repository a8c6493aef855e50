"""The embedding, with the vocabulary split over the tensor-parallel group."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.parallel.collectives import all_gather, all_reduce, reduce_scatter


def _local_ids(ids: Tensor, shard_size: int, group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """Indices into this rank's shard, and where they are real rather than clamped."""
    shifted = ids - shard_size * (group.rank() if group else 0)
    local = shifted.clamp(0, shard_size - 1)
    return local, local == shifted


class _SumLookups(torch.autograd.Function):
    """Forward sums the ranks' lookups, scattered under SP. Backward hands each rank the whole gradient."""

    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: ProcessGroup, scatter: bool) -> Tensor:
        ctx.group, ctx.scatter = group, scatter
        if scatter:
            return reduce_scatter(partial, group).wait()
        return all_reduce(partial.clone(memory_format=torch.contiguous_format), group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return all_gather(grad, ctx.group).wait() if ctx.scatter else grad, None, None


class VocabParallelEmbedding(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        std: float,
        group: ProcessGroup | None,
        sequence_parallel: bool,
    ) -> None:
        super().__init__()
        self.tp_group, self.scatter = group, sequence_parallel
        # Drawn whole, so that the values do not depend on the number of ranks.
        whole = torch.empty(vocab_size, hidden_size).normal_(std=std)
        self.weight = nn.Parameter(whole.chunk(group.size())[group.rank()].clone() if group else whole)
        self._tag_parameters()

    def _tag_parameters(self) -> None:
        vars(self.weight).update(
            tensor_model_parallel=True, partition_dim=0, partition_stride=1, sequence_parallel=False
        )

    def forward(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if self.tp_group is None:
            return F.embedding(ids, self.weight).to(dtype)
        local, mine = _local_ids(ids, len(self.weight), self.tp_group)
        # One rank is non-zero at each token, so rounding before the sum loses nothing.
        partial = F.embedding(local, self.weight).to(dtype) * mine.unsqueeze(-1)
        return _SumLookups.apply(partial, self.tp_group, self.scatter)
