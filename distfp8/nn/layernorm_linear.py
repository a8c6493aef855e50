"""`distfp8.LayerNormLinear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import te_arguments
from distfp8.linear.steps import Residual
from distfp8.nn.pre_norm import PreNormModule
from distfp8.nn.tensor_parallel import GemmShape, InitMethod, ParametersSplit, default_init, split_parts


class LayerNormLinear(PreNormModule):
    """A norm and a `Linear`. The norm writes the GEMM's FP8 operand, and its output is never stored."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    _takes_residuals = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        parallel_mode: str | None = None,
        parameters_split: ParametersSplit = None,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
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
        if parallel_mode == "row":
            raise ValueError("parallel_mode cannot be 'row': a norm needs all of a token's features")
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
        returns = (return_layernorm_output, return_layernorm_output_gathered)
        self._add_norm(in_features, eps, normalization, zero_centered_gamma, *returns, params_dtype, device)
        self._create_parameters(bias, params_dtype, device, fp8_all_gather)

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        _residual: Residual | None = None,
        **te_options: Any,
    ) -> Any:
        """Returns the output, followed by the bias and the norm's output if those were asked for."""
        if te_options:
            te_arguments.check(self, te_options)
        step = self._step(0, not self.return_bias, is_first_microbatch)
        return self._run(inp, self._norm_step(), step, None, None, _residual)
