"""Formats and recipes. A recipe is frozen data that compares by value, and makes each layer's plan."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

import distfp8_kernels as kernels
from distfp8 import te_arguments
from distfp8.quantization.plan import E4M3, E5M2, Cast, Gemm, Plan, Reach, Slot, fp8_plan, slot_for
from distfp8.quantization.quantizers import Quantizer
from distfp8_kernels import PER_TENSOR, ScaleRule

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "DelayedScalingRequest",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "MixedScaling",
    "QuantizerRole",
    "Recipe",
]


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


@dataclass(frozen=True)
class QuantizerRole:
    """What a quantizer is wanted for: the "input", "weight" or "grad_output" of the "linear" layer `name`."""

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


# Whether fprop, dgrad and wgrad may do without the split accumulator.
_FAST_FPROP, _NOTHING_FAST = (True, False, False), (False, False, False)


def _te_only(harmless: Any) -> Any:
    """A field for one of `te_arguments`."""
    return dataclasses.field(default=harmless, repr=False, compare=False, kw_only=True)


class Recipe:
    """The base class of all recipes. One of your own defines `quantizer`."""

    fp8_format: Format = Format.HYBRID

    def __init_subclass__(cls) -> None:
        if cls.quantizer is not Recipe.quantizer and cls.plan is not Recipe.plan:
            raise TypeError(f"{cls.__name__} defines quantizer, so it must subclass Recipe itself")

    def quantizer(self, role: QuantizerRole) -> "Quantizer | DelayedScaling | None":
        """How one tensor of one layer is cast. None keeps it in high precision."""
        raise NotImplementedError

    def plan(self, layer_name: str = "") -> Plan:
        roles = [QuantizerRole("linear", tensor, layer_name) for tensor in ("input", "weight", "grad_output")]
        answers = [self.quantizer(role) for role in roles]
        histories = {answer for answer in answers if isinstance(answer, DelayedScaling)}
        if len(histories) > 1:
            raise ValueError(f"{layer_name}: the delayed tensors of one layer need equal settings")
        activation, weight, gradient = map(_slot, roles, answers)
        fast = all(isinstance(slot, Cast) and slot.block.cols is None for slot in (activation, weight))
        return fp8_plan(activation, weight, gradient, (fast, False, False), next(iter(histories), None))

    @property
    def plans_by_layer(self) -> bool:
        return type(self).plan is Recipe.plan

    def _plan_with(self, activation: Cast, weight: Cast, gradient: Cast, fast_accum: Sequence[bool]) -> Plan:
        history = self if "delayed" in (activation.source, weight.source, gradient.source) else None
        if getattr(self, "stochastic_wgrad", False):
            # Their columnwise copies are wgrad's operands.
            activation, gradient = (
                cast._replace(rule=cast.rule._replace(stochastic=True)) for cast in (activation, gradient)
            )
        return fp8_plan(activation, weight, self._for_gradient(gradient), fast_accum, history)

    def _for_gradient(self, cast: Cast) -> Cast:
        return cast._replace(dtype=E5M2 if self.fp8_format is Format.HYBRID else E4M3)

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return isinstance(self, DelayedScaling | Float8CurrentScaling | MixedScaling)

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return False

    def custom(self) -> bool:
        return isinstance(self, CustomRecipe)

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__}: {field} must be {expected}, not {getattr(self, field)!r}"
            )

    def _check_common(self, *flags: str) -> None:
        te_arguments.check(
            self, {name: value for name, value in vars(self).items() if name in te_arguments.ARGUMENTS}
        )
        self._require(
            "fp8_format", self.fp8_format in (Format.E4M3, Format.HYBRID), "Format.E4M3 or Format.HYBRID"
        )
        for flag in flags:
            self._require(flag, isinstance(getattr(self, flag), bool), "True or False")
        for field in ("fp8_dpa", "fp8_mha"):
            self._require(field, not getattr(self, field, False), "False (FP8 attention is not supported)")

    def _check_gemms(self) -> None:
        for field in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            self._require(field, isinstance(getattr(self, field), MMParams), "an MMParams")


def _slot(role: QuantizerRole, answer: object) -> Slot:
    if isinstance(answer, DelayedScaling):
        cast = _delayed_cast(answer)
        return answer._for_gradient(cast) if role.tensor_type == "grad_output" else cast
    if answer is not None and not isinstance(answer, Quantizer):
        raise TypeError(
            f"{role.name}: the {role.tensor_type} needs a Quantizer, a DelayedScalingRequest or None, "
            f"not {answer!r}"
        )
    return None if answer is None else slot_for(answer)


def _delayed_cast(recipe: "DelayedScaling | MixedScaling") -> Cast:
    # A warm start never spans the amax group, because ranks in that group may skip the layer.
    reach = Reach.TP if recipe.reduce_amax else Reach.GATHER
    rule = ScaleRule(recipe.margin, power_of_two=recipe.use_power_2_scales)
    return Cast(E4M3, "delayed", rule=rule, reach=reach, warm_start=recipe.warm_start)


def _current_cast(recipe: "Float8CurrentScaling | MixedScaling") -> Cast:
    reach = Reach.GROUP if recipe.reduce_amax else Reach.GATHER
    return Cast(E4M3, "current", rule=ScaleRule(power_of_two=recipe.use_power_2_scales), reach=reach)


def _check_history(recipe: "DelayedScaling | MixedScaling") -> None:
    margin, length, pick = recipe.margin, recipe.amax_history_len, recipe.amax_compute_algo
    recipe._require("margin", type(margin) in (int, float) and abs(margin) <= 64, "a number from -64 to 64")
    recipe._require("amax_history_len", type(length) is int and length > 0, "a positive integer")
    known = callable(pick) or pick in ("max", "most_recent")
    recipe._require("amax_compute_algo", known, "'max', 'most_recent' or a function")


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
    use_power_2_scales: bool = False
    stochastic_wgrad: bool = False
    backward_override: None = _te_only(None)
    interval: int = _te_only(1)
    override_linear_precision: tuple[bool, bool, bool] = _te_only((False, False, False))

    def __post_init__(self) -> None:
        self._check_common("reduce_amax", "warm_start", "use_power_2_scales", "stochastic_wgrad")
        _check_history(self)
        compute = self.scaling_factor_compute_algo
        self._require("scaling_factor_compute_algo", compute is None or callable(compute), "a function")

    def plan(self, layer_name: str = "") -> Plan:
        cast = _delayed_cast(self)
        return self._plan_with(cast, cast, cast, _FAST_FPROP)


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
    stochastic_wgrad: bool = False
    backward_override: None = _te_only(None)

    def __post_init__(self) -> None:
        self._check_common("reduce_amax", "use_power_2_scales", "stochastic_wgrad")
        self._check_gemms()

    def plan(self, layer_name: str = "") -> Plan:
        cast, gemms = _current_cast(self), (self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad)
        return self._plan_with(cast, cast, cast, [not gemm.use_split_accumulator for gemm in gemms])


@dataclass(frozen=True)
class MixedScaling(Recipe):
    """One scale a tensor: "delayed", "current", or a number, which the tensor is multiplied by.

    `margin`, the history and `warm_start` are those of `DelayedScaling`, for the delayed tensors.
    """

    activation: Literal["delayed", "current"] | float = "current"
    weight: Literal["delayed", "current"] | float = "current"
    gradient: Literal["delayed", "current"] | float = "current"
    _: KW_ONLY
    fp8_format: Format = Format.HYBRID
    use_power_2_scales: bool = False
    reduce_amax: bool = True
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] | Callable[[Tensor], Tensor] = "max"
    warm_start: bool = False
    stochastic_wgrad: bool = False

    def __post_init__(self) -> None:
        self._check_common("reduce_amax", "warm_start", "use_power_2_scales", "stochastic_wgrad")
        _check_history(self)
        for tensor in ("activation", "weight", "gradient"):
            source = getattr(self, tensor)
            is_scale = type(source) in (int, float) and 2.0**-126 <= source <= 2.0**126
            known = is_scale or (isinstance(source, str) and source in ("delayed", "current"))
            self._require(tensor, known, "'delayed', 'current' or a positive number that fits in float32")
        if "delayed" not in (self.activation, self.weight, self.gradient):
            for field in ("margin", "amax_history_len", "amax_compute_algo", "warm_start"):
                is_default = getattr(self, field) == getattr(MixedScaling, field)
                self._require(field, is_default, "left out, because no tensor is 'delayed'")

    def plan(self, layer_name: str = "") -> Plan:
        def cast(source: str | float) -> Cast:
            if isinstance(source, str):
                return _delayed_cast(self) if source == "delayed" else _current_cast(self)
            return Cast(E4M3, "static", static_scale=float(source))

        return self._plan_with(cast(self.activation), cast(self.weight), cast(self.gradient), _FAST_FPROP)


@dataclass(frozen=True)
class Float8RowwiseScaling(Recipe):
    """One scale for each row or column that a GEMM contracts.

    With `high_precision_wgrad` that GEMM is not in FP8, and dgrad takes the weight with one scale.
    """

    high_precision_wgrad: bool = False
    _: KW_ONLY
    fp8_format: Format = Format.E4M3
    use_power_2_scales: bool = True
    reduce_amax: bool = True
    stochastic_wgrad: bool = False

    def __post_init__(self) -> None:
        self._check_common("high_precision_wgrad", "use_power_2_scales", "reduce_amax", "stochastic_wgrad")
        self._require(
            "stochastic_wgrad",
            not (self.stochastic_wgrad and self.high_precision_wgrad),
            "False, because high_precision_wgrad leaves nothing to round",
        )

    def plan(self, layer_name: str = "") -> Plan:
        rule = ScaleRule(power_of_two=self.use_power_2_scales)
        cast = Cast(E4M3, "current", kernels.PER_ROW, rule, Reach.TP if self.reduce_amax else Reach.GATHER)
        plan = self._plan_with(cast, cast, cast, _FAST_FPROP)
        if not self.high_precision_wgrad:
            return plan
        return Plan(plan.fprop, Gemm(plan.dgrad.left, cast._replace(block=PER_TENSOR), True))


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """One scale for 1x128 values (`block_scaling_dim` 1) or 128x128 (2); a power of two by default."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams()
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    _: KW_ONLY
    stochastic_wgrad: bool = False
    backward_override: None = _te_only(None)

    def __post_init__(self) -> None:
        self._check_common("use_f32_scales", "stochastic_wgrad")
        self._check_gemms()
        for field in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            self._require(field, getattr(self, field).use_split_accumulator, "a split accumulator")
        squares = 0
        for field in ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim"):
            dim = getattr(self, field)
            self._require(field, type(dim) is int and dim in (1, 2), "1 or 2")
            squares += dim == 2
            self._require(
                field, squares < 2, "1, because only one of the three tensors can have square blocks"
            )

    def plan(self, layer_name: str = "") -> Plan:
        def cast(dim: int) -> Cast:
            block = kernels.BLOCK_1X128 if dim == 1 else kernels.BLOCK_128X128
            return Cast(E4M3, "current", block, ScaleRule(power_of_two=not self.use_f32_scales))

        x, weight = cast(self.x_block_scaling_dim), cast(self.w_block_scaling_dim)
        return self._plan_with(x, weight, cast(self.grad_block_scaling_dim), _NOTHING_FAST)


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """One power-of-two scale for 32 values. `enable_2d_quantization` gives the weight 32x32 blocks."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    _: KW_ONLY
    enable_2d_quantization: bool = False
    stochastic_wgrad: bool = False
    backward_override: None = _te_only(None)

    def __post_init__(self) -> None:
        self._check_common("enable_2d_quantization", "stochastic_wgrad")
        self._require("margin", self.margin == 0, "0, because MXFP8 has no margin")

    def plan(self, layer_name: str = "") -> Plan:
        cast = Cast(E4M3, "current", kernels.BLOCK_1X32, kernels.MX_RULE)
        weight = cast._replace(block=kernels.BLOCK_32X32) if self.enable_2d_quantization else cast
        return self._plan_with(cast, weight, cast, _NOTHING_FAST)


@dataclass(frozen=True)
class CustomRecipe(Recipe):
    """`qfactory(role)` says how each tensor of each layer is cast. `fp8_format` does not."""

    qfactory: Callable[[QuantizerRole], Quantizer | DelayedScaling | None]
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: None = _te_only(None)

    def __post_init__(self) -> None:
        self._check_common()
        self._require("qfactory", callable(self.qfactory), "a function of a QuantizerRole")

    def quantizer(self, role: QuantizerRole) -> Quantizer | DelayedScaling | None:
        return self.qfactory(role)


# Transformer Engine's name for the answer of a `qfactory` that wants delayed scales.
DelayedScalingRequest = DelayedScaling


# The recipes that keep amax histories.
Stateful = DelayedScaling | MixedScaling


@functools.lru_cache(maxsize=64)
def shared_plan(recipe: Recipe) -> Plan:
    """For a recipe that is the same in every layer."""
    return recipe.plan()


def checked_recipe(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be an instance of a class in distfp8.recipe, not {recipe!r}")
    if not isinstance(recipe, Hashable):
        raise TypeError(f"{type(recipe).__name__} must be hashable, as a frozen dataclass is")
    if recipe.plans_by_layer and type(recipe).quantizer is Recipe.quantizer:
        raise TypeError(f"{type(recipe).__name__} is no whole recipe: it must define quantizer(role)")
    return recipe


def describe(recipe: Recipe | None) -> str:
    """Like repr, without the addresses of functions, which differ between ranks."""
    if recipe is None:
        return "high precision"
    fields = getattr(recipe, "__dataclass_fields__", {})
    values = {name: getattr(recipe, name) for name, field in fields.items() if field.compare}
    listed = (f"{name}={'<function>' if callable(value) else value}" for name, value in values.items())
    return f"{type(recipe).__name__}({', '.join(listed)})"
