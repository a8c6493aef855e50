"""A plan says how each of the six operands of a layer's three GEMMs is quantized."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import distfp8_kernels as kernels
from distfp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    Format,
    MixedScaling,
    MXFP8BlockScaling,
    Recipe,
    Stateful,
)
from distfp8_kernels import PER_TENSOR, PLAIN_RULE, Block, QuantizedMatrix, ScaleRule

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Reach(enum.IntEnum):
    """The ranks over which a cast reduces an amax that it measures itself."""

    GATHER = 0  # TP ranks, and only for an operand that is gathered
    TP = 1
    GROUP = 2  # also the amax_reduction_group


class Cast(NamedTuple):
    """One way to quantize. Slots with equal casts share one launch.

    `block` describes the operand, whose last axis is the one that the GEMM contracts. `rule` and `reach`
    apply when the scale is measured: always for "current", and for "delayed" in a warm start.
    """

    dtype: torch.dtype
    source: Literal["current", "delayed", "static"]
    block: Block = PER_TENSOR
    rule: ScaleRule = PLAIN_RULE
    reach: Reach = Reach.TP
    warm_start: bool = False
    static_scale: float = 1.0

    @property
    def is_symmetric(self) -> bool:
        """Whether the columnwise copy is the transpose of the rowwise one."""
        return self.block.rows == self.block.cols

    @property
    def may_span_tp(self) -> bool:
        return self.source != "static" and self.reach >= Reach.TP and None in self.block

    @property
    def measuring(self) -> "Cast":
        return self._replace(source="current", warm_start=False) if self.source == "delayed" else self

    def block_over_tensor(self, columnwise: bool) -> Block:
        return self.block.transposed() if columnwise else self.block

    def reduces(self, columnwise: bool, split_axis: int | None) -> bool:
        """Whether one block takes in the parts of all ranks, which split the tensor along `split_axis`."""
        return split_axis is not None and self.block_over_tensor(columnwise)[split_axis] is None


class Transform(NamedTuple):
    """A user's function in place of the cast `default`.

    It takes the 2-D tensor and a function that casts as `default` would, or None in high precision.
    """

    function: Callable[[Tensor, Callable[[Tensor], QuantizedMatrix] | None], Tensor | QuantizedMatrix]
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
    def casts(self) -> list[Cast]:
        slots = (slot for uses in self.uses.values() for slot in uses)
        casts = (slot.default if isinstance(slot, Transform) else slot for slot in slots)
        return [cast for cast in casts if cast is not None]

    @functools.cached_property
    def is_delayed(self) -> bool:
        return any(cast.source == "delayed" for cast in self.casts)

    def with_casts(self, change: Callable[[str, Cast], Cast]) -> "Plan":
        """`change` gets each operand's cast, with the name of its tensor."""

        def changed(name: str, slot: Slot) -> Slot:
            return change(name, slot) if isinstance(slot, Cast) else slot

        gemms = {}
        for name, (left, right, _) in GEMM_TENSORS.items():
            gemm = getattr(self, name)
            gemms[name] = replace(gemm, left=changed(left, gemm.left), right=changed(right, gemm.right))
        return Plan(**gemms)

    @functools.cached_property
    def measuring(self) -> "Plan":
        """With each delayed scale taken from the tensor itself, as in a warm start."""
        return self.with_casts(lambda _, cast: cast.measuring)


HIGH_PRECISION = Plan()
# The left operand, the right operand and the result of each GEMM.
GEMM_TENSORS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}


def gradient_dtype(recipe: Recipe) -> torch.dtype:
    return E5M2 if recipe.fp8_format is Format.HYBRID else E4M3


def _fp8_plan(recipe: Recipe, activation: Cast, weight: Cast, gradient: Cast, fast_accum: list[bool]) -> Plan:
    gradient = gradient._replace(dtype=gradient_dtype(recipe))
    pairs = ((activation, weight), (gradient, weight), (gradient, activation))
    return Plan(*(Gemm(*pair, True, fast) for pair, fast in zip(pairs, fast_accum, strict=True)))


_FAST_FPROP = [True, False, False]


def _delayed_cast(recipe: Stateful) -> Cast:
    # A warm start never spans the amax group, because ranks in that group may skip the layer.
    reach = Reach.TP if recipe.reduce_amax else Reach.GATHER
    rule = ScaleRule(recipe.margin, power_of_two=recipe.use_power_2_scales)
    return Cast(E4M3, "delayed", rule=rule, reach=reach, warm_start=recipe.warm_start)


def _current_cast(recipe: Float8CurrentScaling | MixedScaling) -> Cast:
    reach = Reach.GROUP if recipe.reduce_amax else Reach.GATHER
    return Cast(E4M3, "current", rule=ScaleRule(power_of_two=recipe.use_power_2_scales), reach=reach)


@functools.singledispatch
def _make_plan(recipe: Recipe) -> Plan:
    raise TypeError(f"recipe must be an instance of a class in distfp8.recipe, not {recipe!r}")


@_make_plan.register
def _(recipe: DelayedScaling) -> Plan:
    cast = _delayed_cast(recipe)
    return _fp8_plan(recipe, cast, cast, cast, _FAST_FPROP)


@_make_plan.register
def _(recipe: Float8CurrentScaling) -> Plan:
    cast, gemms = _current_cast(recipe), (recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad)
    return _fp8_plan(recipe, cast, cast, cast, [not gemm.use_split_accumulator for gemm in gemms])


@_make_plan.register
def _(recipe: MixedScaling) -> Plan:
    def cast(source: str | float) -> Cast:
        if isinstance(source, str):
            return _delayed_cast(recipe) if source == "delayed" else _current_cast(recipe)
        return Cast(E4M3, "static", static_scale=float(source))

    return _fp8_plan(recipe, cast(recipe.activation), cast(recipe.weight), cast(recipe.gradient), _FAST_FPROP)


@_make_plan.register
def _(recipe: Float8RowwiseScaling) -> Plan:
    rule = ScaleRule(power_of_two=recipe.use_power_2_scales)
    cast = Cast(E4M3, "current", kernels.PER_ROW, rule, Reach.TP if recipe.reduce_amax else Reach.GATHER)
    plan = _fp8_plan(recipe, cast, cast, cast, _FAST_FPROP)
    if not recipe.high_precision_wgrad:
        return plan
    return Plan(plan.fprop, Gemm(plan.dgrad.left, cast._replace(block=PER_TENSOR), True))


@_make_plan.register
def _(recipe: Float8BlockScaling) -> Plan:
    def cast(dim: int) -> Cast:
        block = kernels.BLOCK_1X128 if dim == 1 else kernels.BLOCK_128X128
        return Cast(E4M3, "current", block, ScaleRule(power_of_two=not recipe.use_f32_scales))

    x, weight, gradient = (
        recipe.x_block_scaling_dim,
        recipe.w_block_scaling_dim,
        recipe.grad_block_scaling_dim,
    )
    return _fp8_plan(recipe, cast(x), cast(weight), cast(gradient), [False] * 3)


@_make_plan.register
def _(recipe: MXFP8BlockScaling) -> Plan:
    cast = Cast(E4M3, "current", kernels.BLOCK_1X32, kernels.MX_RULE)
    weight = cast._replace(block=kernels.BLOCK_32X32) if recipe.enable_2d_quantization else cast
    return _fp8_plan(recipe, cast, weight, cast, [False] * 3)


_cached_plan = functools.lru_cache(maxsize=64)(_make_plan)


def plan_for(recipe: Recipe) -> Plan:
    return _cached_plan(recipe) if isinstance(recipe, Recipe) else _make_plan(recipe)
