"""`ops.AllGather`, `ops.ReduceScatter` and `ops.AllReduce`. No `process_group` means all ranks."""

from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.ops.operation import BasicOperation
from distfp8.ops.ranks import Ranks
from distfp8.parallel import differentiable
from distfp8.quantization.tensor import plain


class _Collective(BasicOperation):
    def __init__(self, process_group: ProcessGroup | None = None) -> None:
        super().__init__()
        self._ranks = Ranks(process_group, "process_group")
        self.process_group_size = self._ranks.size

    @property
    def process_group(self) -> ProcessGroup | None:
        return self._ranks.given


class AllGather(_Collective):
    """Joins the ranks' inputs along dimension 0. Backward is a reduce-scatter."""

    def _run(self, x: Tensor) -> Tensor:
        if not x.dim():
            raise ValueError("AllGather joins along dimension 0, which a scalar lacks")
        return x if self._ranks.group is None else differentiable.all_gather(plain(x), self._ranks.group)


class ReduceScatter(_Collective):
    """Sums over the ranks, and hands each its part of dimension 0. Backward is an all-gather."""

    def _run(self, x: Tensor) -> Tensor:
        if not x.dim() or x.shape[0] % self._ranks.size:
            raise ValueError(
                f"ReduceScatter splits dimension 0 over {self._ranks.size} ranks, which shape "
                f"{tuple(x.shape)} does not allow"
            )
        return x if self._ranks.group is None else differentiable.reduce_scatter(plain(x), self._ranks.group)


class AllReduce(_Collective):
    """Sums over the ranks into a new tensor. Backward passes the gradient on."""

    def __init__(self, process_group: ProcessGroup | None = None, reduce_in_backward: bool = False) -> None:
        if reduce_in_backward:
            raise ValueError(
                "reduce_in_backward=True is not supported. Leave it out: the gradient passes unchanged, as "
                "it does in Transformer Engine with either value."
            )
        super().__init__(process_group)

    def _run(self, x: Tensor) -> Tensor:
        return x if self._ranks.group is None else differentiable.all_reduce(plain(x), self._ranks.group)
