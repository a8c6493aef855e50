"""The base of the modules that begin with a norm."""

from typing import Any

import torch
from torch import Tensor, nn

from distfp8 import _compat
from distfp8.linear.fusion import fused
from distfp8.linear.steps import Activation, LinearStep, Norm, NormStep, Residual
from distfp8.nn.norms import checked_eps, reset_norm
from distfp8.nn.tensor_parallel import TensorParallelModule
from distfp8.parallel.differentiable import all_gather


class PreNormModule(TensorParallelModule):
    layer_norm_weight: nn.Parameter
    layer_norm_bias: nn.Parameter | None
    return_bias: bool

    def _add_norm(
        self,
        size: int,
        eps: float,
        normalization: str,
        zero_centered_gamma: bool,
        return_output: bool,
        return_gathered: bool,
        dtype: torch.dtype | None,
        device: Any,
    ) -> None:
        if normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(f"normalization must be 'LayerNorm' or 'RMSNorm', not {normalization!r}")
        if return_gathered and not return_output:
            raise ValueError("return_layernorm_output_gathered needs return_layernorm_output=True")
        self.eps, self.normalization = checked_eps(eps), normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output, self.return_layernorm_output_gathered = return_output, return_gathered
        self.layer_norm_weight = nn.Parameter(torch.empty(size, dtype=dtype, device=device))
        shift = None if normalization == "RMSNorm" else nn.Parameter(torch.empty_like(self.layer_norm_weight))
        self.register_parameter("layer_norm_bias", shift)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        reset_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)

    def _norm_step(self) -> NormStep:
        settings = Norm(self.eps, self.normalization == "RMSNorm", self.zero_centered_gamma)
        return NormStep(settings, self.layer_norm_weight, self.layer_norm_bias)

    def _run(
        self,
        x: Tensor,
        norm: NormStep,
        first: LinearStep,
        activation: Activation | None,
        second: LinearStep | None,
        residual: Residual | None = None,
    ) -> Any:
        extras = [self._returned_bias()] if self.return_bias else []
        if not self.return_layernorm_output:
            y = fused(x, norm, first, activation, second, residual)
            return (y, *extras) if extras else y
        normalized, layout = fused(x, norm), first.state.identity.layout
        y = fused(normalized, None, first, activation, second)
        if self.return_layernorm_output_gathered and layout.sequence_parallel and layout.group is not None:
            normalized = all_gather(normalized, layout.group)
        return y, *extras, normalized

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, normalization={self.normalization!r}"


def with_residual(
    module: nn.Module, x: Tensor, is_first_microbatch: bool | None, branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A module's output for `x` + `branch`, and what that output is to be added to.

    That is the norm's output if the module returns it, and else the module's input.
    """
    is_direct = not torch.compiler.is_compiling() and "_takes_residuals" in vars(type(module))
    # A wrapper or a hook, such as FSDP2's, may change the input or watch its gradient.
    on_input, on_output, _ = _compat.hooks_on(module) if is_direct else (False, False, False)
    is_direct = is_direct and not on_input
    # A forward hook would be shown `x` as the input.
    if branch is not None and not (is_direct and not on_output and _norm_can_add(module, x, branch)):
        x, branch = x + branch, None
    if is_direct:
        residual = Residual(branch)
        result = module(x, is_first_microbatch, _residual=residual)
        x = x if residual.stream is None else residual.stream
    else:
        result = module(x, is_first_microbatch)
    return result if isinstance(result, tuple) else (result, x)


def _norm_can_add(module: nn.Module, x: Tensor, branch: Tensor) -> bool:
    return (
        type(x) is type(branch) is Tensor
        and (x.shape, x.dtype) == (branch.shape, branch.dtype)
        # Else the sum would come to need a gradient.
        and (x.requires_grad or branch.requires_grad or not torch.is_grad_enabled())
        and not (module.return_layernorm_output or getattr(module, "checkpoint", False))
    )
