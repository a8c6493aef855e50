"""A plan says how each of the six operands of a layer's three GEMMs is quantized."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from distfp8.recipe import DelayedScaling, Float8CurrentScaling, Format, Recipe
from distfp8_kernels import PER_TENSOR, PLAIN_RULE, Block, Fp8Matrix, ScaleRule

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Reach(enum.IntEnum):
    """The ranks over which a cast reduces an amax that it measures itself."""

    GATHER = 0  # TP ranks, and only for an operand that is gathered
    TP = 1
    GROUP = 2  # also the amax_reduction_group


class Cast(NamedTuple):
    """One way to quantize. Slots with equal casts share one launch.

    `rule` and `reach` apply when the scale is measured: always for "current", and for "delayed" in a
    warm start.
    """

    dtype: torch.dtype
    source: Literal["current", "delayed"]
    block: Block = PER_TENSOR
    rule: ScaleRule = PLAIN_RULE
    reach: Reach = Reach.TP
    warm_start: bool = False


class Transform(NamedTuple):
    """A user's function in place of the cast `default`.

    It takes the 2-D tensor and a function that casts as `default` would, or None in high precision.
    """

    function: Callable[[Tensor, Callable[[Tensor], Fp8Matrix] | None], Tensor | Fp8Matrix]
    default: Cast | None


# None keeps the operand in high precision.
Slot = Cast | Transform | None


class Uses(NamedTuple):
    """A tensor's two slots: in the GEMM that contracts its last axis, and in the other."""

    rowwise: Slot
    columnwise: Slot


@dataclass(frozen=True)
class Gemm:
    """left @ right.T. It runs in FP8 if `fp8` and both operands are FP8, and else on their decoded values.

    `result` is applied to the product, once that is complete, and decoded again.
    """

    left: Slot = None
    right: Slot = None
    fp8: bool = False
    fast_accum: bool = False
    result: Slot = None


@dataclass(frozen=True)
class Plan:
    fprop: Gemm = Gemm()  # activation, weight
    dgrad: Gemm = Gemm()  # gradient, weight
    wgrad: Gemm = Gemm()  # gradient, activation

    @functools.cached_property
    def uses(self) -> dict[str, Uses]:
        return {
            "activation": Uses(self.fprop.left, self.wgrad.right),
            "weight": Uses(self.fprop.right, self.dgrad.right),
            "gradient": Uses(self.dgrad.left, self.wgrad.left),
        }

    @functools.cached_property
    def is_delayed(self) -> bool:
        slots = (slot for uses in self.uses.values() for slot in uses)
        casts = (slot.default if isinstance(slot, Transform) else slot for slot in slots)
        return any(cast is not None and cast.source == "delayed" for cast in casts)


HIGH_PRECISION = Plan()
# The left operand, the right operand and the result of each GEMM.
GEMM_TENSORS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}


def gradient_dtype(recipe: Recipe) -> torch.dtype:
    return E5M2 if recipe.fp8_format is Format.HYBRID else E4M3


def _per_tensor_plan(recipe: Recipe, forward: Cast, fast_accum: list[bool]) -> Plan:
    gradient = forward._replace(dtype=gradient_dtype(recipe))
    lefts = (forward, gradient, gradient)
    return Plan(*(Gemm(left, forward, True, fast) for left, fast in zip(lefts, fast_accum, strict=True)))


@functools.singledispatch
def _make_plan(recipe: Recipe) -> Plan:
    raise TypeError(f"recipe must be an instance of a class in distfp8.recipe, not {recipe!r}")


@_make_plan.register
def _(recipe: DelayedScaling) -> Plan:
    # A warm start never spans the amax group, because ranks in that group may skip the layer.
    reach = Reach.TP if recipe.reduce_amax else Reach.GATHER
    cast = Cast(E4M3, "delayed", rule=ScaleRule(recipe.margin), reach=reach, warm_start=recipe.warm_start)
    return _per_tensor_plan(recipe, cast, [True, False, False])


@_make_plan.register
def _(recipe: Float8CurrentScaling) -> Plan:
    reach = Reach.GROUP if recipe.reduce_amax else Reach.GATHER
    cast = Cast(E4M3, "current", rule=ScaleRule(power_of_two=recipe.use_power_2_scales), reach=reach)
    gemms = (recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad)
    return _per_tensor_plan(recipe, cast, [not gemm.use_split_accumulator for gemm in gemms])


_cached_plan = functools.lru_cache(maxsize=64)(_make_plan)


def plan_for(recipe: Recipe) -> Plan:
    return _cached_plan(recipe) if isinstance(recipe, Recipe) else _make_plan(recipe)
