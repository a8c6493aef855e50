"""`distfp8.LayerNormMLP`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8 import te_arguments
from distfp8.linear.steps import ACTIVATIONS, Activation, Residual
from distfp8.memory.recompute import checkpoint as recomputed
from distfp8.nn.pre_norm import PreNormModule
from distfp8.nn.tensor_parallel import GemmShape, InitMethod, default_init


class LayerNormMLP(PreNormModule):
    """fc2(activation(fc1(norm(x)))), in which the norm and the activation write FP8 directly.

    A gated activation doubles the rows of `fc1_weight`: each rank has its part of the gate, then its part
    of what is gated. `cache_quantized_input` saves the activation's input in FP8, and `checkpoint` nothing.
    """

    fc1_weight: nn.Parameter
    fc1_bias: nn.Parameter | None
    fc2_weight: nn.Parameter
    fc2_bias: nn.Parameter | None
    _takes_residuals = True

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        activation: str = "gelu",
        output_layer_init_method: InitMethod | None = None,
        set_parallel_mode: bool = False,
        cache_quantized_input: bool = False,
        checkpoint: bool = False,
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
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
        halves = 1 + ACTIVATIONS[activation].gated
        first, second = ("column", "row") if set_parallel_mode else (None, None)
        fc1 = GemmShape(hidden_size, {"fc1_": halves * ffn_hidden_size}, first, (ffn_hidden_size,) * halves)
        fc2 = GemmShape(ffn_hidden_size, {"fc2_": hidden_size}, second)
        super().__init__(
            [fc1, fc2],
            sequence_parallel=sequence_parallel,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            tp_size=tp_size,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=rng_tracker_name,
            name=name,
            delay_wgrad_compute=delay_wgrad_compute,
        )
        if self.tp_size > 1 and not (set_parallel_mode or sequence_parallel):
            warnings.warn("a layer with a tp_group is split only with set_parallel_mode=True", stacklevel=1)
        self.hidden_size, self.ffn_hidden_size = hidden_size, ffn_hidden_size
        self.activation, self.cache_quantized_input = activation, cache_quantized_input
        self.set_parallel_mode, self.return_bias, self.checkpoint = set_parallel_mode, return_bias, checkpoint
        self.init_method = init_method or default_init
        self.output_layer_init_method = output_layer_init_method or default_init
        returns = (return_layernorm_output, return_layernorm_output_gathered)
        self._add_norm(hidden_size, eps, normalization, zero_centered_gamma, *returns, params_dtype, device)
        self._create_parameters(bias, params_dtype, device, fp8_all_gather)

    def _init_methods(self) -> Sequence[InitMethod]:
        return [self.init_method, self.output_layer_init_method]

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        _residual: Residual | None = None,
        **te_options: Any,
    ) -> Any:
        """Returns the output, followed by `fc2_bias` and the norm's output if those were asked for."""
        if te_options:
            te_arguments.check(self, te_options)
        function, gated, _ = ACTIVATIONS[self.activation]
        steps = (
            self._norm_step(),
            self._step(0, True, is_first_microbatch),
            Activation(function, gated, self.cache_quantized_input),
            self._step(1, not self.return_bias, is_first_microbatch),
        )
        if self.checkpoint and torch.is_grad_enabled():
            # The steps hold this call's parameters, which may be others by the time of backward.
            return recomputed(lambda x: self._run(x, *steps), inp)
        return self._run(inp, *steps, _residual)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"
