"""`ops.BasicLinear`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.linear.function import linear
from distfp8.linear.steps import LinearStep
from distfp8.nn.tensor_parallel import GemmShape, TensorParallelModule
from distfp8.ops.operation import BasicOperation
from distfp8.ops.ranks import Ranks


def _like_torch(weight: Tensor) -> None:
    nn.init.kaiming_uniform_(weight, a=math.sqrt(5))


class BasicLinear(TensorParallelModule, BasicOperation):
    """x @ weight.T, as `distfp8.Linear` computes it. Sizes are those of the whole layer."""

    weight: nn.Parameter
    init_method = staticmethod(_like_torch)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: ProcessGroup | None = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        name: str | None = None,
        delay_wgrad_compute: bool = False,
    ) -> None:
        if tensor_parallel_mode not in (None, "column", "row"):
            raise ValueError(
                f"tensor_parallel_mode must be None, 'column' or 'row', not {tensor_parallel_mode!r}"
            )
        if sequence_parallel and tensor_parallel_mode is None and tensor_parallel_group is None:
            raise ValueError("sequence_parallel needs tensor_parallel_mode or tensor_parallel_group")
        ranks = Ranks(tensor_parallel_group, "tensor_parallel_group", tensor_parallel_mode is not None)
        super().__init__(
            [GemmShape(in_features, {"": out_features}, tensor_parallel_mode)],
            sequence_parallel=sequence_parallel,
            fuse_wgrad_accumulation=accumulate_into_main_grad,
            tp_group=ranks.group,
            tp_size=1,
            get_rng_state_tracker=rng_state_tracker_function,
            rng_tracker_name=None,
            name=name,
            delay_wgrad_compute=delay_wgrad_compute,
        )
        self.in_features, self.out_features, self._ranks = in_features, out_features, ranks
        self.tensor_parallel_mode, self.tensor_parallel_size = tensor_parallel_mode, ranks.size
        self._create_parameters(False, dtype, device, fp8_all_gather=False)
        self.local_out_features, self.local_in_features = self.weight.shape

    @property
    def tensor_parallel_group(self) -> ProcessGroup | None:
        return self._ranks.given

    def _linear_step(self, bias: Tensor | None) -> LinearStep:
        return LinearStep(
            self._linear_state,
            [self.weight],
            bias,
            None,
            self.fuse_wgrad_accumulation,
            self.delay_wgrad_compute,
        )

    def _run(self, x: Tensor) -> Tensor:
        return linear(x, self._linear_step(None))
