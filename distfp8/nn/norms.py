"""`distfp8.LayerNorm` and `distfp8.RMSNorm`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distfp8.linear.fusion import fused
from distfp8.linear.steps import Norm, NormStep
from distfp8.nn.tagged import TaggedModule


def checked_eps(eps: float) -> float:
    if isinstance(eps, bool) or not isinstance(eps, int | float) or not 0 <= eps < float("inf"):
        raise ValueError(f"eps must be a finite number that is not negative, not {eps!r}")
    return float(eps)


def reset_norm(weight: Tensor, bias: Tensor | None, zero_centered: bool) -> None:
    nn.init.constant_(weight, 0.0 if zero_centered else 1.0)
    if bias is not None:
        nn.init.zeros_(bias)


class WithoutScales(nn.Module):
    """Has Transformer Engine's `_extra_state` key with nothing in it, and loads with or without."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        pass

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        state_dict.setdefault(prefix + "_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Norm(WithoutScales, TaggedModule):
    _rms: ClassVar[bool]
    bias: nn.Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        zero_centered_gamma: bool = False,
        sequence_parallel: bool = False,
        dtype: torch.dtype | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        if None not in (dtype, params_dtype) and dtype != params_dtype:
            raise ValueError(f"dtype and params_dtype mean the same, but are {dtype} and {params_dtype}")
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        self.normalized_shape, self.eps = shape, checked_eps(eps)
        self.zero_centered_gamma, self.sequence_parallel = zero_centered_gamma, sequence_parallel
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype or params_dtype, device=device))
        self.register_parameter("bias", None if self._rms else nn.Parameter(torch.empty_like(self.weight)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_norm(self.weight, self.bias, self.zero_centered_gamma)
        self._tag_parameters()

    def _step(self) -> NormStep:
        weight, bias = self.weight, self.bias
        if weight.dim() != 1:
            weight, bias = weight.flatten(), None if bias is None else bias.flatten()  # type: ignore[assignment]
        return NormStep(Norm(self.eps, self._rms, self.zero_centered_gamma), weight, bias)

    def forward(self, inp: Tensor) -> Tensor:
        dims = len(self.normalized_shape)
        if dims == 1:
            return fused(inp, self._step())
        if tuple(inp.shape[-dims:]) != self.normalized_shape:
            raise ValueError(f"the input of a norm over {self.normalized_shape} has shape {tuple(inp.shape)}")
        return fused(inp.flatten(-dims), self._step()).view(inp.shape)

    def _tags(self) -> dict[str, Any]:
        return {"tensor_model_parallel": False, "sequence_parallel": self.sequence_parallel}

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}" + (
            ", zero_centered_gamma=True" * self.zero_centered_gamma
        )


class LayerNorm(_Norm):
    """Over the last dimensions, in fp32. With `zero_centered_gamma` the gain is 1 + `weight`."""

    _rms = False


class RMSNorm(_Norm):
    """As `LayerNorm`, with no mean and no bias."""

    _rms = True
