"""The embedding, with the vocabulary split over the tensor-parallel group."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.nn.tagged import TaggedModule
from distfp8.nn.tensor_parallel import InitMethod
from distfp8.parallel.differentiable import all_reduce, reduce_scatter


class VocabParallelEmbedding(TaggedModule):
    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        init_method: InitMethod,
        group: ProcessGroup | None,
        sequence_parallel: bool,
    ) -> None:
        super().__init__()
        self.tp_group, self.scatter = group, sequence_parallel
        # Drawn whole, so that the values do not depend on the number of ranks.
        whole = torch.empty(vocab_size, hidden_size)
        init_method(whole)
        self.weight = nn.Parameter(whole.chunk(group.size())[group.rank()].clone() if group else whole)
        self._tag_parameters()

    def _tags(self) -> dict[str, Any]:
        return {
            "tensor_model_parallel": True,
            "partition_dim": 0,
            "partition_stride": 1,
            "sequence_parallel": False,
        }

    def forward(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if self.tp_group is None:
            return F.embedding(ids, self.weight).to(dtype)
        shifted = ids - len(self.weight) * self.tp_group.rank()
        in_shard = shifted.clamp(0, len(self.weight) - 1)
        # One rank is non-zero at each token, so rounding before the sum loses nothing.
        partial = F.embedding(in_shard, self.weight).to(dtype) * (in_shard == shifted).unsqueeze(-1)
        return reduce_scatter(partial, self.tp_group) if self.scatter else all_reduce(partial, self.tp_group)
