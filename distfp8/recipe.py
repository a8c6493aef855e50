"""Formats and recipes. A recipe is frozen data and compares by value."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from torch import Tensor

__all__ = ["DelayedScaling", "Float8CurrentScaling", "Format", "MMParams", "Recipe"]


class _Limits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """HYBRID is E4M3 for activations and weights, and E5M2 for gradients."""

    E4M3 = _Limits(448.0, 448.0)
    E5M2 = _Limits(57344.0, 57344.0)
    HYBRID = _Limits(448.0, 57344.0)


@dataclass(frozen=True)
class MMParams:
    """How a GEMM accumulates. Without the split accumulator it is faster and less precise."""

    use_split_accumulator: bool = True


class Recipe:
    """The base class of all recipes."""

    fp8_format: Format
    reduce_amax: bool

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return False

    def mxfp8(self) -> bool:
        return False

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}: {field} must be {expected}, not {getattr(self, field)!r}"
            )

    def _check_common(self, *flags: str) -> None:
        self._require(
            "fp8_format", self.fp8_format in (Format.E4M3, Format.HYBRID), "Format.E4M3 or Format.HYBRID"
        )
        for flag in ("reduce_amax", *flags):
            self._require(flag, isinstance(getattr(self, flag), bool), "True or False")
        for field in ("fp8_dpa", "fp8_mha"):
            self._require(field, not getattr(self, field), "False (FP8 attention is not supported)")


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale a tensor, from the amax of earlier steps: `fp8_max / amax / 2**margin`.

    The first scale is 1, or with `warm_start` comes from the tensor itself. `amax_compute_algo` may be a
    function of a layer's history, and `scaling_factor_compute_algo` one of (amax, scale, fp8_max, recipe).
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, "DelayedScaling"], Tensor] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    _: KW_ONLY
    warm_start: bool = False

    def __post_init__(self) -> None:
        self._check_common("warm_start")
        margin, length = self.margin, self.amax_history_len
        self._require("margin", type(margin) in (int, float) and abs(margin) <= 64, "a number from -64 to 64")
        self._require("amax_history_len", type(length) is int and length > 0, "a positive integer")
        pick, compute = self.amax_compute_algo, self.scaling_factor_compute_algo
        self._require(
            "amax_compute_algo",
            callable(pick) or pick in ("max", "most_recent"),
            "'max', 'most_recent' or a function",
        )
        self._require("scaling_factor_compute_algo", compute is None or callable(compute), "a function")


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """One scale a tensor, from its own amax."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    _: KW_ONLY
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        self._check_common("use_power_2_scales")
        for field in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            self._require(field, isinstance(getattr(self, field), MMParams), "an MMParams")
