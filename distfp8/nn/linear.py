"""`distfp8.Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import te_arguments
from distfp8.linear.function import linear
from distfp8.nn.tensor_parallel import (
    GemmShape,
    InitMethod,
    ParametersSplit,
    TensorParallelModule,
    default_init,
    split_parts,
)


class Linear(TensorParallelModule):
    """y = x @ weight.T + bias: in FP8 inside `autocast`, and in high precision outside it.

    Sizes are those of the whole layer. `parallel_mode` "column" splits the output features over
    `tp_group` and "row" the input features; `sequence_parallel` splits dimension 0 of the other side.
    With `fp8_all_gather`, FSDP2 gathers the weight in FP8.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        parallel_mode: str | None = None,
        parameters_split: ParametersSplit = None,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        name: str | None = None,
        fp8_all_gather: bool = False,
        delay_wgrad_compute: bool = False,
        **te_options: Any,
    ) -> None:
        te_arguments.check(self, te_options)
        super().__init__(
            [GemmShape(in_features, split_parts(out_features, parameters_split), parallel_mode)],
            sequence_parallel=sequence_parallel,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            tp_size=tp_size,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=rng_tracker_name,
            name=name,
            delay_wgrad_compute=delay_wgrad_compute,
        )
        self.in_features, self.out_features = in_features, out_features
        self.parallel_mode, self.return_bias = parallel_mode, return_bias
        self.init_method = init_method or default_init
        self._create_parameters(bias, params_dtype, device, fp8_all_gather)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **te_options: Any) -> Any:
        """`is_first_microbatch`: None casts the weight, True casts and caches it, False reuses the cache.

        Returns the output, or with `return_bias` (the output without the bias, the bias or None).
        """
        if te_options:
            te_arguments.check(self, te_options)
        output = linear(inp, self._step(0, not self.return_bias, is_first_microbatch))
        return (output, self._returned_bias()) if self.return_bias else output
